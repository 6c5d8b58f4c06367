# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Our own matrix product: for int8 weights, and for results that do not depend on the batch.

A matrix too narrow to fill the card is split along its depth, at places that depend on the matrix
and the card alone. Each split is summed from nothing, and splits are added in ascending order. With
few rows each split has its own program and `_add_splits` adds them; with many, one program does.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.card import Card
from tokenmill.backends.cuda.device import Device

_ROW_TILES_TOGETHER = 8
"""Programs that start together then share both their inputs and their weights in L2."""
_FEWEST_OUTPUTS = 64
_SPLIT_MULTIPLE = 256
"""A multiple of every tile's depth."""
_SHORTEST_SPLIT = 512
_OUTPUTS_ADDED = 512


@dataclass(frozen=True, slots=True)
class _Tile:
    rows: int
    outputs: int
    depth: int
    num_warps: int
    num_stages: int

    def count(self, num_rows: int, width: int) -> int:
        return -(-num_rows // self.rows) * -(-width // self.outputs)


def _split_depth(card: Card, width: int, depth: int) -> int:
    """For up to two programs of the smallest tile on each multiprocessor, which run at once."""
    wanted = 2 * card.num_multiprocessors // -(-width // _FEWEST_OUTPUTS)
    num_splits = max(1, min(wanted, depth // _SHORTEST_SPLIT))
    return -(-depth // (num_splits * _SPLIT_MULTIPLE)) * _SPLIT_MULTIPLE


def _fills(card: Card, num_programs: int) -> bool:
    return num_programs >= 0.9 * card.num_multiprocessors


def _tile(
    card: Card, num_rows: int, width: int, num_splits: int, batch_invariant: bool, is_int8: bool
) -> _Tile:
    """Under 64 rows Hopper multiplies with another instruction, which `batch_invariant` bars."""
    is_roomy = card.has_large_shared_memory
    if card.capability < 80:
        return _Tile(16, _FEWEST_OUTPUTS, 32, 4, 1)
    if num_rows <= 16 and not (batch_invariant and card.has_warpgroups):
        return _Tile(16, _FEWEST_OUTPUTS, 128, 4, 5 if is_roomy else 3)
    large, wide = _Tile(128, 128, 64, 8, 4 if is_roomy else 3), _Tile(128, 256, 64, 8, 3)
    if num_rows <= 64 or not _fills(card, large.count(num_rows, width) * num_splits):
        return _Tile(64, _FEWEST_OUTPUTS, 128 if is_roomy else 64, 4, 3)
    # The wide tile leaves no registers for a second sum, or for widening int8. It takes long, so
    # it needs two waves to even out.
    may_be_wide = is_roomy and num_splits == 1 and not is_int8
    return wide if may_be_wide and _fills(card, wide.count(num_rows, width) // 2) else large


def matmul(
    device: Device,
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    row_shifts: Tensor | None,
    dtype: torch.dtype,
    batch_invariant: bool,
) -> Tensor:
    """`x @ weight.T * scales + bias + row_shifts`, summed in float32."""
    card, (num_rows, depth), width = device.card, x.shape, len(weight)
    out = device.empty(num_rows, width, dtype=dtype)
    split_depth = _split_depth(card, width, depth)
    num_splits = -(-depth // split_depth)
    tile = _tile(card, num_rows, width, num_splits, batch_invariant, scales is not None)
    at_once = 2 if tile.outputs == _FEWEST_OUTPUTS else 1
    is_shared = num_splits > 1 and not _fills(card, tile.count(num_rows, width) // at_once)
    row_tiles = -(-num_rows // tile.rows)
    together = min(row_tiles, _ROW_TILES_TOGETHER)

    def multiply(
        target: Tensor, finish: tuple[Tensor | None, ...], parts: int, adds_splits: bool
    ) -> None:
        device.launch(
            _matmul,
            (together, -(-width // tile.outputs), -(-row_tiles // together) * parts),
            *(target, x, weight, *finish, num_rows, width, depth, split_depth, parts),
            ADDS_SPLITS=adds_splits,
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_DEPTH=tile.depth,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            enable_fp_fusion=False,
        )

    if not is_shared:
        multiply(out, (scales, bias, row_shifts), 1, batch_invariant and num_splits > 1)
        return out
    sums = device.empty(num_splits, num_rows, width, dtype=torch.float32)
    multiply(sums, (None, None, None), num_splits, False)
    device.launch(
        _add_splits,
        (num_rows, -(-width // _OUTPUTS_ADDED)),
        *(out, sums, scales, bias, row_shifts, width),
        NUM_SPLITS=num_splits,
        BLOCK_OUTPUTS=_OUTPUTS_ADDED,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "num_parts"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    row_shifts: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    split_depth: tl.tensor,
    num_parts: tl.tensor,
    ADDS_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """`out` is `[num_parts, num_rows, width]`. A part is one split, unless there is only one part.

    The weights are the right operand. Widened from int8, a left one would go from registers into
    a pipelined `wgmma`, which has given wrong sums (triton-lang/triton#9433).
    """
    part, row_group = tl.program_id(2) % num_parts, tl.program_id(2) // num_parts
    first_row = (row_group * tl.num_programs(0) + tl.program_id(0)) * BLOCK_ROWS
    if first_row >= num_rows:
        return
    start = part * split_depth
    length = tl.where(num_parts == 1, depth, tl.minimum(split_depth, depth - start))
    rows = (first_row + tl.arange(0, BLOCK_ROWS))[:, None]
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    inputs = tl.arange(0, BLOCK_DEPTH)
    x_cells = x + rows.to(tl.int64) * depth + (start + inputs)[None, :]
    weight_cells = weight + outputs.to(tl.int64) * depth + (start + inputs)[:, None]

    total = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    running = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    split_end = split_depth
    # One loop over all splits, so that the pipeline of loads never runs dry.
    for done in range(0, length, BLOCK_DEPTH):
        inside = inputs < length - done
        left = tl.load(x_cells + done, (rows < num_rows) & inside[None, :], 0.0)
        right = tl.load(weight_cells + done, (outputs < width) & inside[:, None], 0.0)
        running = tl.dot(left, right.to(left.dtype), running)
        if ADDS_SPLITS:  # noqa: SIM102
            if done + BLOCK_DEPTH == split_end:
                total += running
                # Set to a constant, it would be read outside this branch, with a product in flight.
                running -= running
                split_end += split_depth
    if ADDS_SPLITS:
        running += total
    cells = out + (part * num_rows + rows).to(tl.int64) * width + outputs
    _finish(cells, running, scales, bias, row_shifts, rows, outputs, num_rows, width)


@triton.jit
def _add_splits(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    row_shifts: tl.tensor,
    width: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    row, num_rows = tl.program_id(0), tl.num_programs(0)
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    total = tl.full([BLOCK_OUTPUTS], 0.0, tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        total += tl.load(sums + (split * num_rows + row) * width + outputs, outputs < width, 0.0)
    cells = out + row * width + outputs
    _finish(cells, total, scales, bias, row_shifts, row, outputs, num_rows, width)


@triton.jit
def _finish(
    cells: tl.tensor,
    total: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    row_shifts: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
) -> None:
    if scales is not None:
        total *= tl.load(scales + outputs, outputs < width, 0.0)
    if bias is not None:
        total += tl.load(bias + outputs, outputs < width, 0.0).to(tl.float32)
    if row_shifts is not None:
        total += tl.load(row_shifts + rows, rows < num_rows, 0.0)
    tl.store(cells, total, (rows < num_rows) & (outputs < width))
