"""`QUANTIZE=int4`: rounds floats at load, with no calibration data.

Each group of 32 keeps zero and its largest weight exactly. Those are the weights that meet huge
activations, so this costs less perplexity than the fit with the least squared error does. A table
of tokens is more sensitive than the other matrices, and gets 6 bits.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.weights.quantized import Factor, FactorFormat, QuantizedFormat, QuantizedWeight

_GROUP = 32
_SCALE = FactorFormat(torch.float16, _GROUP)
_MATRIX = QuantizedFormat("int4", 4, 0, (_SCALE,), (FactorFormat(torch.uint8, _GROUP, 4), _SCALE))
_TABLE = QuantizedFormat("int6", 6, 32, (_SCALE,))
SYMMETRIC_INT8 = QuantizedFormat("int8", 8, 128, (_SCALE,))

# Each pass over this many weights finds them in the processor's cache.
_WEIGHTS_AT_ONCE = 1 << 20
_LEAST_FP16 = 2.0**-24


def int4_format(is_table: bool) -> QuantizedFormat:
    return _TABLE if is_table else _MATRIX


def quantize_int4(
    values: Tensor, is_table: bool, pause: Callable[[], None] = lambda: None
) -> QuantizedWeight:
    return round_to(values, int4_format(is_table), pause)


def round_to(
    values: Tensor, stated: QuantizedFormat, pause: Callable[[], None] = lambda: None
) -> QuantizedWeight:
    """Rounds a matrix of `[out, in]`, of any width. Calls `pause` every few milliseconds."""
    width = values.shape[1]
    codes = torch.empty(values.shape, dtype=torch.uint8)
    step = max(1, _WEIGHTS_AT_ONCE // width)
    chunks = []
    for rows, out in zip(values.split(step), codes.split(step), strict=True):
        pause()
        chunks.append(_quantize(rows, out, stated))
    scales, zeros = (
        Factor.regular(torch.cat(parts), width, _GROUP) for parts in zip(*chunks, strict=True)
    )
    return QuantizedWeight(codes, stated, (scales,), (zeros, scales) if stated.mins else ())


def _quantize(rows: Tensor, codes: Tensor, stated: QuantizedFormat) -> tuple[Tensor, Tensor]:
    """Fills `codes`, and gives each group's scale and the code of its zero."""
    width, top = rows.shape[1], (1 << stated.bits) - 1
    x = rows.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    x = (pad(x, (0, -width % _GROUP)) if width % _GROUP else x).unflatten(1, (-1, _GROUP))
    below, above = x.amin(2).neg_().clamp_(min=0), x.amax(2).clamp_(min=0)
    if stated.mins:
        zeros = (top * below / (below + above)).nan_to_num_(top).round_()
        scales = torch.where(above > below, above / (top - zeros), below / zeros)
    else:
        # The scale's sign puts the largest weight on the side that has one level more.
        zeros = torch.full_like(below, (top + 1) / 2)
        scales = torch.where(above > below, -above, below) / zeros
    scales = scales.abs().clamp_(min=_LEAST_FP16).copysign_(scales).half()
    # Conversion drops the fraction, so a half is added first.
    x.div_(scales.float()[..., None]).add_(zeros[..., None] + 0.5).clamp_(0, top)
    codes.copy_(x.int().flatten(1)[:, :width])
    return scales, zeros.byte()
