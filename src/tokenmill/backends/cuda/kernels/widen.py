"""Widens quantized weights into scratch memory, for steps with enough rows to repay that."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.dequantize import dequantize
from tokenmill.backends.cuda.kernels.products import rows_of

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(256)


def widen(device: Device, weight: DeviceWeight, rows: slice, depth: int) -> Tensor:
    values, scales = weight.values[rows], None if weight.scales is None else weight.scales[rows]
    out = device.empty(len(values), depth)
    grid = (-(-depth // _COLUMNS.value), -(-len(out) // _ROWS.value))
    device.launch(_widen, grid, out, values, scales, len(out), depth, LAYOUT=weight.layout)
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _widen(
    out: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    num_rows: tl.tensor,
    depth: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    rows, first_column = tl.program_id(1) * _ROWS + tl.arange(0, _ROWS), tl.program_id(0) * _COLUMNS
    columns, readable = (
        first_column + tl.arange(0, _COLUMNS)[None, :],
        tl.minimum(rows, num_rows - 1),
    )
    source = rows_of(weight, readable, depth, LAYOUT)
    if LAYOUT is None:
        codes = tl.load(source[:, None] + columns, columns < depth, 0)
        weights = codes.to(tl.float32) * tl.load(scales + readable)[:, None]
    else:
        weights = dequantize(source, first_column, LAYOUT, _COLUMNS, out.dtype.element_ty)
    rows = rows[:, None]
    tl.store(out + rows * depth + columns, weights, (rows < num_rows) & (columns < depth))
