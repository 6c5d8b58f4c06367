"""Unpacks GGUF's blocks into codes, scales and mins, without changing a value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import float16, int8, uint8

from tokenmill.weights.quantized import (
    FP4_LEVELS,
    Factor,
    FactorFormat,
    QuantizedFormat,
    QuantizedWeight,
)

Bytes = NDArray[Any]
"""An array of uint8, a type which numpy's annotations lose in a shift."""

_BYTES_AT_ONCE = 1 << 18
"""Each pass over this many bytes finds them in the processor's cache."""
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_PER_32, _PER_256 = FactorFormat(float16, 32), FactorFormat(float16, 256)


@dataclass(frozen=True, slots=True)
class _BlockType:
    format: QuantizedFormat
    sizes: tuple[int, ...]
    """The bytes of each field of a block."""
    unpack: Callable[..., tuple[Bytes, ...]]
    """From the fields, each `[blocks, size]`, to the bytes of the codes, scales and mins."""


def unpack(rows: Bytes, type_name: str, width: int) -> QuantizedWeight:
    """`rows` is `[out, bytes of a row]`."""
    block_type = _TYPES[type_name]
    format_ = block_type.format
    factor_formats = (*format_.scales, *format_.mins)
    codes = torch.empty(len(rows), width, dtype=uint8)
    values = [
        torch.empty(len(rows), width // (each.group_size or width), dtype=each.dtype)
        for each in factor_formats
    ]
    targets = [tensor.view(uint8).numpy() for tensor in (codes, *values)]
    # A field is copied as one item, since numpy is slow on short rows of bytes.
    layout = np.dtype([("", f"V{size}") for size in block_type.sizes])
    step = max(1, _BYTES_AT_ONCE // rows.shape[1])
    for first in range(0, len(rows), step):
        blocks = rows[first : first + step].reshape(-1).view(layout)
        fields = [blocks[name].copy()[:, None].view(np.uint8) for name in layout.names or ()]
        for target, result in zip(targets, block_type.unpack(*fields), strict=True):
            target[first : first + step] = result.reshape(-1, target.shape[1])
    factors = tuple(
        Factor.regular(each, width, stated.group_size)
        for each, stated in zip(values, factor_formats, strict=True)
    )
    num_scales = len(format_.scales)
    return QuantizedWeight(codes, format_, factors[:num_scales], factors[num_scales:])


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """A byte for each number. `run` bytes give their lowest `bits` first, then the next, and on."""
    packed = np.ascontiguousarray(packed)
    result = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        numbers = (packed >> index * bits) & ((1 << bits) - 1)
        result[:, index] = numbers.reshape(-1).view(result.dtype)
    return result.view(np.uint8).reshape(len(packed), -1)


def _five_bits(high: Bytes, low: Bytes) -> Bytes:
    top = np.unpackbits(high.reshape(-1), bitorder="little").reshape(len(high), -1)
    codes: Bytes = _spread(low, 4, 16) | top << 4
    return codes


def _negated(halves: Bytes) -> Bytes:
    """Q4_1 and Q5_1 add their min."""
    return (halves.view(np.uint16) ^ 0x8000).view(np.uint8)


def _q2_k(small: Bytes, codes: Bytes, scale: Bytes, min_: Bytes) -> tuple[Bytes, ...]:
    return _spread(codes, 2, 32), small & 15, scale, small >> 4, min_


def _q3_k(high: Bytes, low: Bytes, small: Bytes, scale: Bytes) -> tuple[Bytes, ...]:
    small_scales = _spread(small[:, :8], 4, 8) | _spread(small[:, 8:], 2, 4) << 4
    return _spread(low, 2, 32) | _spread(high, 1, 32) << 2, small_scales - 32, scale


def _with_six_bit_factors(
    codes: Bytes, scale: Bytes, min_: Bytes, small: Bytes
) -> tuple[Bytes, ...]:
    """Four scales and four mins have a byte each, whose top bits help out the other four."""
    scales, mins, rest = small.view(np.uint32).T
    six, four, two = 0x3F3F3F3F, 0x0F0F0F0F, 0x30303030
    scales = np.stack([scales & six, rest & four | scales >> 2 & two], 1).view(np.uint8)
    mins = np.stack([mins & six, rest >> 4 & four | mins >> 2 & two], 1).view(np.uint8)
    return codes, scales, scale, mins, min_


def _q4_k(scale: Bytes, min_: Bytes, small: Bytes, codes: Bytes) -> tuple[Bytes, ...]:
    return _with_six_bit_factors(_spread(codes, 4, 32), scale, min_, small)


def _q5_k(scale: Bytes, min_: Bytes, small: Bytes, high: Bytes, low: Bytes) -> tuple[Bytes, ...]:
    codes = _spread(low, 4, 32) | _spread(high, 1, 32) << 4
    return _with_six_bit_factors(codes, scale, min_, small)


def _q6_k(low: Bytes, high: Bytes, small: Bytes, scale: Bytes) -> tuple[Bytes, ...]:
    return _spread(low, 4, 64) | _spread(high, 2, 32) << 4, small, scale


def _iq4_xs(scale: Bytes, high: Bytes, low: Bytes, codes: Bytes) -> tuple[Bytes, ...]:
    small_scales = _spread(low, 4, 1) | _spread(high, 2, 1) << 4
    return _spread(codes, 4, 16), small_scales - 32, scale


def _nibbles(scale: Bytes, codes: Bytes) -> tuple[Bytes, ...]:
    return _spread(codes, 4, 16), scale


def _k_with_mins(name: str, bits: int, group_size: int, factor_bits: int) -> QuantizedFormat:
    factors = (FactorFormat(uint8, group_size, factor_bits), _PER_256)
    return QuantizedFormat(name, bits, 0, factors, factors)


_TYPES = {
    format_.name: _BlockType(format_, sizes, function)
    for format_, sizes, function in (
        (QuantizedFormat("Q8_0", 8, 128, (_PER_32,)), (2, 32), lambda d, codes: (codes ^ 128, d)),
        (QuantizedFormat("Q4_0", 4, 8, (_PER_32,)), (2, 16), _nibbles),
        (
            QuantizedFormat("Q4_1", 4, 0, (_PER_32,), (_PER_32,)),
            (2, 2, 16),
            lambda d, min_, codes: (_spread(codes, 4, 16), d, _negated(min_)),
        ),
        (
            QuantizedFormat("Q5_0", 5, 16, (_PER_32,)),
            (2, 4, 16),
            lambda d, high, low: (_five_bits(high, low), d),
        ),
        (
            QuantizedFormat("Q5_1", 5, 0, (_PER_32,), (_PER_32,)),
            (2, 2, 4, 16),
            lambda d, min_, high, low: (_five_bits(high, low), d, _negated(min_)),
        ),
        (_k_with_mins("Q2_K", 2, 16, 4), (16, 64, 2, 2), _q2_k),
        (
            QuantizedFormat("Q3_K", 3, 4, (FactorFormat(int8, 16, 6), _PER_256)),
            (32, 64, 12, 2),
            _q3_k,
        ),
        (_k_with_mins("Q4_K", 4, 32, 6), (2, 2, 12, 128), _q4_k),
        (_k_with_mins("Q5_K", 5, 32, 6), (2, 2, 12, 32, 128), _q5_k),
        (
            QuantizedFormat("Q6_K", 6, 32, (FactorFormat(int8, 16), _PER_256)),
            (128, 64, 16, 2),
            _q6_k,
        ),
        (QuantizedFormat("IQ4_NL", 4, _IQ4_LEVELS, (_PER_32,)), (2, 16), _nibbles),
        (
            QuantizedFormat("IQ4_XS", 4, _IQ4_LEVELS, (FactorFormat(int8, 32, 6), _PER_256)),
            (2, 2, 4, 128),
            _iq4_xs,
        ),
        (
            QuantizedFormat("MXFP4", 4, FP4_LEVELS, (FactorFormat(torch.float8_e8m0fnu, 32),)),
            (1, 16),
            _nibbles,
        ),
    )
}

FORMATS = {name: each.format for name, each in _TYPES.items()}
"""The format of each type that stays packed."""
