"""Keeps a row for each position in the pages of the cache, and reads the one before a row's."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import ROW, pointer_in
from tokenmill.backends.cuda.records import Step

_BLOCK = tl.constexpr(1024)


def keep(device: Device, cell: Tensor, x: Tensor, step: Step) -> None:
    grid = len(x), triton.cdiv(x.shape[1], _BLOCK.value)
    device.launch(_move, grid, x, cell, step.rows, KEEPS=True, WIDTH=x.shape[1])


def previous(device: Device, cell: Tensor, width: int, step: Step) -> Tensor:
    out = device.empty(len(step.rows), width)
    grid = len(out), triton.cdiv(width, _BLOCK.value)
    device.launch(_move, grid, out, cell, step.rows, KEEPS=False, WIDTH=width)
    return out


@triton.jit
def _move(
    x: tl.tensor, cell: tl.tensor, rows: tl.tensor, KEEPS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    slot = tl.load(rows + row * ROW.words + (ROW.slot if KEEPS else ROW.previous_slot))
    own, kept = x + row * WIDTH + columns, pointer_in(cell, x) + slot.to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    if KEEPS:
        tl.store(kept, tl.load(own, inside, 0.0), inside & (slot >= 0))
    else:
        tl.store(own, tl.load(kept, inside & (slot >= 0), 0.0), inside)
