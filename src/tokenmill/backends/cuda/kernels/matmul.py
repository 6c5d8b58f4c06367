"""Our own matrix product: for quantized weights, and for results that do not depend on the batch.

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
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.dequantize import dequantize

_ROW_TILES_TOGETHER = 8
"""Programs that start together then share both their inputs and their weights in L2."""
_FEWEST_OUTPUTS = 64
_SPLIT_MULTIPLE = 256
"""A split's depth is a multiple of this, and so of every tile's depth."""
_SHORTEST_SPLIT = 512
_OUTPUTS_ADDED = 512


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    outputs: int
    depth: int
    num_warps: int
    num_stages: int

    def count(self, num_rows: int, width: int) -> int:
        return -(-num_rows // self.rows) * -(-width // self.outputs)

    @property
    def settings(self) -> dict[str, int]:
        return {
            "BLOCK_ROWS": self.rows,
            "BLOCK_OUTPUTS": self.outputs,
            "BLOCK_DEPTH": self.depth,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "enable_fp_fusion": False,
        }


def _split_depth(card: Card, width: int, depth: int) -> int:
    """Splits give each multiprocessor up to two programs of the smallest tile, to run at once."""
    wanted = 2 * card.num_multiprocessors // -(-width // _FEWEST_OUTPUTS)
    num_splits = max(1, min(wanted, depth // _SHORTEST_SPLIT))
    return -(-depth // (num_splits * _SPLIT_MULTIPLE)) * _SPLIT_MULTIPLE


def _fills(card: Card, num_programs: int) -> bool:
    return num_programs >= 0.9 * card.num_multiprocessors


def tile_for(card: Card, num_rows: int, batch_invariant: bool) -> Tile:
    """Under 64 rows Hopper multiplies with another instruction, which `batch_invariant` bars."""
    is_roomy = card.has_large_shared_memory
    if card.capability < 80:
        return Tile(16, _FEWEST_OUTPUTS, 32, 4, 1)
    if num_rows <= 16 and not (batch_invariant and card.has_warpgroups):
        return Tile(16, _FEWEST_OUTPUTS, 128, 4, 5 if is_roomy else 3)
    if num_rows <= 64:
        return Tile(64, _FEWEST_OUTPUTS, 128 if is_roomy else 64, 4, 3)
    return Tile(128, 128, 64, 8, 4 if is_roomy else 3)


def _filling_tile(
    card: Card, num_rows: int, weight: DeviceWeight, num_splits: int, batch_invariant: bool
) -> Tile:
    tile, wide = tile_for(card, num_rows, batch_invariant), Tile(128, 256, 64, 8, 3)
    if tile.outputs == _FEWEST_OUTPUTS:
        return tile
    if not _fills(card, tile.count(num_rows, weight.width) * num_splits):
        return tile_for(card, 64, batch_invariant)
    # The wide tile leaves no registers for a second sum, or for widening weights. It takes long,
    # so it needs two waves to even out.
    is_plain = num_splits == 1 and weight.values.is_floating_point()
    may_be_wide = card.has_large_shared_memory and is_plain
    return wide if may_be_wide and _fills(card, wide.count(num_rows, weight.width) // 2) else tile


def matmul(
    device: Device,
    out: Tensor,
    x: Tensor,
    weight: DeviceWeight,
    row_shifts: Tensor | None,
    batch_invariant: bool,
    tile: Tile | None = None,
) -> None:
    """`x @ weight.T + bias + row_shifts`, summed in float32. `out` may be some columns of a tensor.

    The columns of `x` are in the weight's order. Only a sweep of tiles gives a `tile`.
    """
    card, (num_rows, depth), width = device.card, x.shape, weight.width
    split_depth = _split_depth(card, width, depth)
    num_splits = -(-depth // split_depth)
    tile = tile or _filling_tile(card, num_rows, weight, num_splits, batch_invariant)
    at_once = 2 if tile.outputs == _FEWEST_OUTPUTS else 1
    is_shared = num_splits > 1 and not _fills(card, tile.count(num_rows, width) // at_once)
    row_tiles = -(-num_rows // tile.rows)
    together = min(row_tiles, _ROW_TILES_TOGETHER)
    finish = (weight.scales, weight.bias, row_shifts)

    def multiply(
        target: Tensor, finish: tuple[Tensor | None, ...], parts: int, adds_splits: bool
    ) -> None:
        device.launch(
            _matmul,
            (together, -(-width // tile.outputs), -(-row_tiles // together) * parts),
            *(target, x, weight.values, *finish),
            *(target.stride(-2), num_rows, width, depth, split_depth, parts),
            LAYOUT=weight.layout,
            ADDS_SPLITS=adds_splits,
            **tile.settings,
        )

    if not is_shared:
        multiply(out, finish, 1, batch_invariant and num_splits > 1)
        return
    sums = device.empty(num_splits, num_rows, width, dtype=torch.float32)
    multiply(sums, (None, None, None), num_splits, False)
    device.launch(
        _add_splits,
        (num_rows, -(-width // _OUTPUTS_ADDED)),
        *(out, sums, *finish, out.stride(0), width),
        NUM_SPLITS=num_splits,
        BLOCK_OUTPUTS=_OUTPUTS_ADDED,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["num_rows", "num_parts"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    row_shifts: tl.tensor,
    stride: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    split_depth: tl.tensor,
    num_parts: tl.tensor,
    LAYOUT: tl.constexpr,
    ADDS_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """`out` is `[num_parts, num_rows, width]`. A part is one split, unless there is only one part.

    The weights are the right operand. Once widened, a left one would go from registers into
    a pipelined `wgmma`, which has given wrong sums (triton-lang/triton#9433).
    """
    part, row_group = tl.program_id(2) % num_parts, tl.program_id(2) // num_parts
    first_row = (row_group * tl.num_programs(0) + tl.program_id(0)) * BLOCK_ROWS
    if first_row >= num_rows:
        return
    start = part * split_depth
    length = tl.where(num_parts == 1, depth, tl.minimum(split_depth, depth - start))
    rows = (first_row + tl.arange(0, BLOCK_ROWS))[:, None]
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    inputs = tl.arange(0, BLOCK_DEPTH)
    x_cells = x + rows.to(tl.int64) * depth + (start + inputs)[None, :]
    weight_rows = rows_of(weight, tl.minimum(outputs, width - 1), depth, LAYOUT)

    total = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    running = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    split_end = split_depth
    # One loop over all splits, so that the pipeline of loads never runs dry.
    for done in range(0, length, BLOCK_DEPTH):
        inside = inputs < length - done
        left = tl.load(x_cells + done, (rows < num_rows) & inside[None, :], 0.0)
        running = add_product(running, left, weight_rows, start + done, inside, LAYOUT)
        if ADDS_SPLITS:  # noqa: SIM102
            if done + BLOCK_DEPTH == split_end:
                total += running
                # Set to a constant, it would be read outside this branch, with a product in flight.
                running -= running
                split_end += split_depth
    if ADDS_SPLITS:
        running += total
    cells = out + (part * num_rows + rows).to(tl.int64) * stride + outputs[None, :]
    _finish(cells, running, scales, bias, row_shifts, rows, outputs[None, :], num_rows, width)


@triton.jit
def rows_of(
    weight: tl.tensor, indices: tl.tensor, depth: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    return weight + indices.to(tl.int64) * (depth if LAYOUT is None else LAYOUT.row_bytes)


@triton.jit
def add_product(
    total: tl.tensor,
    left: tl.tensor,
    weight_rows: tl.tensor,
    first_column: tl.tensor,
    inside: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Multiplies by one tile of weights, of any format. `left` is zero where not `inside`."""
    BLOCK_DEPTH: tl.constexpr = left.shape[1]
    if LAYOUT is None:
        columns = first_column + tl.arange(0, BLOCK_DEPTH)
        right = tl.load(weight_rows[None, :] + columns[:, None], inside[:, None], 0.0)
    else:
        right = tl.trans(dequantize(weight_rows, first_column, LAYOUT, BLOCK_DEPTH, left.dtype))
    return tl.dot(left, right.to(left.dtype), total)


@triton.jit
def _add_splits(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    row_shifts: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    row, num_rows = tl.program_id(0), tl.num_programs(0)
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    total = tl.full([BLOCK_OUTPUTS], 0.0, tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        total += tl.load(sums + (split * num_rows + row) * width + outputs, outputs < width, 0.0)
    cells = out + row * stride + outputs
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
