"""`QUANTIZE=int4`: rounds floats at load, with no calibration data.

Matrices get the form of llama.cpp's Q4_K, which is as small as Q4_0 and closer to the floats.
A table of tokens is much more sensitive, and gets 6 bits.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.weights.quantized import Factor, FactorFormat, QuantizedFormat, QuantizedWeight

_GROUP, _SUPERBLOCK = 32, 256
_TWO_LEVELS = (FactorFormat(torch.uint8, _GROUP, 6), FactorFormat(torch.float16, _SUPERBLOCK))
_MATRIX = QuantizedFormat("int4", 4, 0, _TWO_LEVELS, _TWO_LEVELS)
_TABLE = QuantizedFormat("int6", 6, 0, _TWO_LEVELS, _TWO_LEVELS)

# Each pass over this many weights finds them in the processor's cache.
_PIECE = 1 << 20
# A group's levels stop this many steps short of its least and greatest weights. Those two lose
# less by it than the other 30 gain.
_INSET = 0.15
_LEAST_FP16 = 2.0**-24


def int4_format(is_table: bool) -> QuantizedFormat:
    return _TABLE if is_table else _MATRIX


def quantize_int4(values: Tensor, is_table: bool) -> QuantizedWeight:
    """For a matrix of `[out, in]`, of any width."""
    stated, width = int4_format(is_table), values.shape[1]
    codes = torch.empty(values.shape, dtype=torch.uint8)
    step = max(1, _PIECE // width)
    pieces = [
        _quantize(rows, out, (1 << stated.bits) - 1)
        for rows, out in zip(values.split(step), codes.split(step), strict=True)
    ]
    factors = tuple(
        Factor.regular(torch.cat(parts), width, each.group_size)
        for parts, each in zip(zip(*pieces, strict=True), 2 * _TWO_LEVELS, strict=True)
    )
    return QuantizedWeight(codes, stated, factors[:2], factors[2:])


def _quantize(rows: Tensor, codes: Tensor, top: int) -> tuple[Tensor, ...]:
    """Fills `codes`, and gives both factors of the scales and both of the mins."""
    width = rows.shape[1]
    x = rows.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    x = (pad(x, (0, -width % _GROUP)) if width % _GROUP else x).unflatten(1, (-1, _GROUP))
    low, high = x.amin(2).clamp_(max=0), x.amax(2)
    *scale_factors, scales = _two_levels((high - low) / (top + 2 * _INSET), least=1)
    # The levels are centred on the group, whichever way its scale was rounded.
    *min_factors, mins = _two_levels(((top * scales - high - low) / 2).clamp_(min=0), least=0)
    # Conversion drops the fraction, so half a step is added first.
    x.add_((mins + scales / 2)[..., None]).mul_(scales.reciprocal_()[..., None]).clamp_(0, top)
    codes.copy_(x.int().flatten(1)[:, :width])
    return *scale_factors, *min_factors


def _two_levels(values: Tensor, least: int) -> tuple[Tensor, Tensor, Tensor]:
    """6-bit integers, an fp16 factor for each superblock of them, and their product."""
    count, per_superblock = values.shape[1], _SUPERBLOCK // _GROUP
    values = pad(values, (0, -count % per_superblock)).unflatten(1, (-1, per_superblock))
    coarse = (values.amax(2, keepdim=True) / 63).clamp_(min=_LEAST_FP16).half()
    fine = (values / coarse).round_().clamp_(least, 63)
    return fine.flatten(1)[:, :count].byte(), coarse[..., 0], (fine * coarse).flatten(1)[:, :count]
