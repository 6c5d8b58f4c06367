"""Our own matrix product: for quantized weights, and for results that do not depend on the batch.

A matrix too narrow to fill the card is split along its depth, at places that depend on the matrix
and the card alone. Each split is summed from nothing, and splits are added in ascending order. With
few rows each split has its own program and `_add_splits` adds them; with many, one program does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.card import Card
from tokenmill.backends.cuda.choices import Candidate
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.products import (
    add_product,
    inputs_for,
    restore,
    rows_of,
    settings_of,
)

_ROW_TILES_TOGETHER = 8
"""Programs that start together then share both their inputs and their weights in L2."""
_WARPS_AT_ONCE = 8
"""A multiprocessor needs about this many to be busy."""
_SMALL_TILE = 64
_SPLIT_MULTIPLE = 256
"""A split's depth is a multiple of this, and so of the depth of every batch-invariant tile."""
_SHORTEST_SPLIT = 512
_OUTPUTS_ADDED = 512


def _split_depth(card: Card, width: int, depth: int, tile: Candidate) -> int:
    """Splits give each multiprocessor its fill of small tiles. All that are batch-invariant get
    the same splits."""
    at_once = max(2, _WARPS_AT_ONCE // tile.num_warps)
    wanted = at_once * card.num_multiprocessors // -(-width // _SMALL_TILE)
    num_splits = max(1, min(wanted, depth // _SHORTEST_SPLIT))
    multiple = max(_SPLIT_MULTIPLE, tile.depth)
    return -(-depth // (num_splits * multiple)) * multiple


def _waves(card: Card, tile: Candidate, num_rows: int, width: int) -> float:
    """Of which nine tenths count as one."""
    num_tiles = -(-num_rows // tile.rows) * -(-width // tile.outputs)
    return num_tiles / (0.9 * card.num_multiprocessors)


def is_worth_its_size(card: Card, tile: Candidate, num_rows: int, width: int, depth: int) -> bool:
    """Whether a large tile would keep the card busy."""
    if tile.outputs <= _SMALL_TILE:
        return True
    num_splits = -(-depth // _split_depth(card, width, depth, tile))
    waves = _waves(card, tile, num_rows, width)
    if tile.rows * tile.outputs <= 128 * 128:
        return waves * num_splits >= 1
    # It leaves no registers for a second sum. It takes long, so it needs two waves to even out.
    return num_splits == 1 and waves >= 2


def matmul(
    device: Device,
    out: Tensor,
    x: Tensor,
    weight: DeviceWeight,
    row_shifts: Tensor | None,
    batch_invariant: bool,
    tile: Candidate,
) -> None:
    """`x @ weight.T + bias + row_shifts`, summed in float32. `out` may be some columns of a tensor.

    The columns of `x` are in the weight's order.
    """
    card, (num_rows, depth), width = device.card, x.shape, weight.width
    split_depth = _split_depth(card, width, depth, tile)
    num_splits = -(-depth // split_depth)
    at_once = max(1, _WARPS_AT_ONCE // tile.num_warps)
    is_shared = num_splits > 1 and _waves(card, tile, num_rows, width) < at_once
    row_tiles = -(-num_rows // tile.rows)
    together = min(row_tiles, _ROW_TILES_TOGETHER)
    inputs, finish = inputs_for(device, tile, x), (weight.scales, weight.bias, row_shifts)

    def multiply(
        target: Tensor, finish: tuple[Tensor | None, ...], parts: int, adds_splits: bool
    ) -> None:
        device.launch(
            _matmul,
            (together, -(-width // tile.outputs), -(-row_tiles // together) * parts),
            *(target, *inputs, weight.values, *finish),
            *(target.stride(-2), num_rows, width, depth, split_depth, parts),
            ADDS_SPLITS=adds_splits,
            **settings_of(tile, weight),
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
    x_scales: tl.tensor,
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
    ADDS_SPLITS: tl.constexpr,
    LAYOUT: tl.constexpr,
    METHOD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """`out` is `[num_parts, num_rows, width]`. Several parts are a split each."""
    part, row_group = tl.program_id(2) % num_parts, tl.program_id(2) // num_parts
    first_row = (row_group * tl.num_programs(0) + tl.program_id(0)) * BLOCK_ROWS
    if first_row >= num_rows:
        return
    start = part * split_depth
    length = tl.where(num_parts == 1, depth, tl.minimum(split_depth, depth - start))
    rows = (first_row + tl.arange(0, BLOCK_ROWS))[:, None]
    live = rows < num_rows
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    weight_rows = rows_of(weight, tl.minimum(outputs, width - 1), depth, LAYOUT)

    total = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    running = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    split_end = split_depth
    # One loop over all splits, so that the pipeline of loads never runs dry.
    for done in range(0, length, BLOCK_DEPTH):
        running = add_product(
            running,
            x,
            x_scales,
            rows,
            live,
            depth,
            weight_rows,
            start + done,
            LAYOUT,
            METHOD,
            BLOCK_DEPTH,
        )
        if ADDS_SPLITS:  # noqa: SIM102
            if done + BLOCK_DEPTH == split_end:
                total += running
                # Set to a constant, it would be read outside this branch, with a product in flight.
                running -= running
                split_end += split_depth
    if ADDS_SPLITS:
        running += total
    running = restore(running, LAYOUT, METHOD)
    cells = out + (part * num_rows + rows).to(tl.int64) * stride + outputs[None, :]
    _finish(cells, running, scales, bias, row_shifts, rows, outputs[None, :], num_rows, width)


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
