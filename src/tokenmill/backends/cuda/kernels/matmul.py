# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Our own matrix product: for int8 weights, and for results that do not depend on the batch."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.card import Card
from tokenmill.backends.cuda.device import Device

_ROW_TILES_TOGETHER = 8
"""Programs that start together then share both their inputs and their weights in L2."""


@dataclass(frozen=True, slots=True)
class _Tile:
    outputs: int
    rows: int
    depth: int
    num_warps: int
    num_stages: int


def _tile(card: Card, num_rows: int, batch_invariant: bool) -> _Tile:
    """When `batch_invariant`, one compiled kernel serves any number of rows."""
    if card.capability < 80:
        return _Tile(64, 16, 32, 4, 1)
    if batch_invariant or 16 < num_rows <= 128:
        return _Tile(64, 64, 128 if card.has_large_shared_memory else 64, 4, 3)
    if num_rows <= 16:
        return _Tile(64, 16, 256, 4, 4 if card.has_large_shared_memory else 3)
    return _Tile(128, 128, 64, 8, 3)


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
    """`x @ weight.T * scales + bias + row_shifts`, summed in float32 and in one order."""
    (num_rows, depth), width = x.shape, len(weight)
    out = device.empty(num_rows, width, dtype=dtype)
    tile = _tile(device.card, num_rows, batch_invariant)
    row_tiles = triton.cdiv(num_rows, tile.rows)
    together = min(row_tiles, _ROW_TILES_TOGETHER)
    device.launch(
        _matmul,
        (together, triton.cdiv(width, tile.outputs), triton.cdiv(row_tiles, together)),
        *(out, x, weight, scales, bias, row_shifts, num_rows, width, depth),
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK_ROWS=tile.rows,
        BLOCK_DEPTH=tile.depth,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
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
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """The weights are the left operand: Hopper's instructions want 64 rows there but only 8
    columns on the right, and take the left one from registers, where int8 is widened."""
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_ROWS
    if first_row >= num_rows:
        return
    rows = (first_row + tl.arange(0, BLOCK_ROWS))[None, :]
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[:, None]
    inputs = tl.arange(0, BLOCK_DEPTH)
    weight_cells = weight + outputs.to(tl.int64) * depth + inputs[None, :]
    x_cells = x + rows.to(tl.int64) * depth + inputs[:, None]

    total = tl.full([BLOCK_OUTPUTS, BLOCK_ROWS], 0.0, tl.float32)
    for done in range(0, depth, BLOCK_DEPTH):
        inside = inputs < depth - done
        left = tl.load(weight_cells + done, (outputs < width) & inside[None, :], 0.0)
        right = tl.load(x_cells + done, (rows < num_rows) & inside[:, None], 0.0)
        total = tl.dot(left.to(right.dtype), right, total)
    if scales is not None:
        total *= tl.load(scales + outputs, outputs < width, 0.0)
    if bias is not None:
        total += tl.load(bias + outputs, outputs < width, 0.0).to(tl.float32)
    if row_shifts is not None:
        total += tl.load(row_shifts + rows, rows < num_rows, 0.0)
    cells = out + rows.to(tl.int64) * width + outputs
    tl.store(cells, total, (rows < num_rows) & (outputs < width))
