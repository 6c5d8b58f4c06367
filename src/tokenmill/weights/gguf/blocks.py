"""Reads GGUF's blocks as codes, scales and mins, without changing a value."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import starmap

import numpy as np
import torch
from torch import float16, int8, uint8

from tokenmill.weights.code_blocks import Bytes, CodeBlocks, Field, Plane, field_of, spread
from tokenmill.weights.codebook import Codebook
from tokenmill.weights.gguf.grids import GRID_TYPES, Parts
from tokenmill.weights.gguf.header import tensor_types
from tokenmill.weights.quantized import (
    FP4_LEVELS,
    Factor,
    FactorFormat,
    QuantizedFormat,
    QuantizedWeight,
)

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_PER_32, _PER_256 = FactorFormat(float16, 32), FactorFormat(float16, 256)


@dataclass(frozen=True, slots=True)
class _BlockType:
    format: QuantizedFormat
    blocks: CodeBlocks | Codebook | None
    fields: Callable[[Field], tuple[Bytes, ...]]
    """Gives the bytes of the scales and mins, and then of the codes unless those stay in place."""


def unpack(rows: Bytes, type_name: str, width: int, scale: float = 1.0) -> QuantizedWeight:
    """`rows` is `[out, bytes of a row]`. Only NVFP4 has a `scale`, which is for all of them."""
    kind = _TYPES[type_name]
    format_ = kind.format
    block_bytes = next(e.block_bytes for e in tensor_types().values() if e.name == type_name)
    fields = kind.fields(partial(field_of, rows.reshape(-1, block_bytes)))
    values = (torch.from_numpy(each.reshape(len(rows), -1)) for each in fields)
    factors = tuple(
        Factor.regular(
            next(values).view(each.dtype) if each.group_size else torch.full((len(rows), 1), scale),
            width,
            each.group_size,
        )
        for each in (*format_.scales, *format_.mins)
    )
    scales, mins = factors[: len(format_.scales)], factors[len(format_.scales) :]
    return QuantizedWeight(next(values, torch.from_numpy(rows)), format_, scales, mins, kind.blocks)


def _scale(field: Field) -> tuple[Bytes, ...]:
    return (field(0, 2),)


def _scale_and_added_min(field: Field) -> tuple[Bytes, ...]:
    return field(0, 2), (field(2, 2).view(np.uint16) ^ 0x8000).view(np.uint8)


def _q2_k(field: Field) -> tuple[Bytes, ...]:
    small = field(0, 16)
    return small & 15, field(80, 2), small >> 4, field(82, 2)


def _q3_k(field: Field) -> tuple[Bytes, ...]:
    return (spread(field(96, 8), 4, 8) | spread(field(104, 4), 2, 4) << 4) - 32, field(108, 2)


def _six_bit_factors(field: Field) -> tuple[Bytes, ...]:
    """Four scales and four mins have a byte each, whose top bits help out the other four."""
    head = field(0, 16)
    _, scales, mins, rest = head.view(np.uint32).T.copy()
    six, four, two = 0x3F3F3F3F, 0x0F0F0F0F, 0x30303030
    scales = np.stack([scales & six, rest & four | scales >> 2 & two], 1).view(np.uint8)
    mins = np.stack([mins & six, rest >> 4 & four | mins >> 2 & two], 1).view(np.uint8)
    return scales, field_of(head, 0, 2), mins, field_of(head, 2, 2)


def _iq4_xs(field: Field) -> tuple[Bytes, ...]:
    return (spread(field(4, 4), 4, 1) | spread(field(2, 2), 2, 1) << 4) - 32, field(0, 2)


def _tq1_0(field: Field) -> tuple[Bytes, ...]:
    """A byte is a fraction, whose first digits in base 3 are codes."""
    scale = field(52, 2)
    codes, at = np.empty((len(scale), 256), np.uint8), 0
    for start, run, count in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        fractions = field(start, run)
        for _ in range(count):
            digits = (fractions > 85).view(np.uint8) + (fractions > 170)
            codes[:, at : at + run].view(f"V{run}")[...] = digits.view(f"V{run}")
            fractions *= 3
            at += run
    return scale, codes


def _nvfp4(field: Field) -> tuple[Bytes, ...]:
    """The scales have no sign, and what would be NaN is zero."""
    scales = field(0, 4) & 127
    return (scales * (scales != 127),)


def _from_grid(format_: QuantizedFormat, read: Callable[[Field], Parts]) -> _BlockType:
    def fields(field: Field) -> tuple[Bytes, ...]:
        indices, signs, *scales = read(field)
        assert format_.codebook
        return *scales, format_.codebook.pack(indices, signs)

    return _BlockType(format_, format_.codebook, fields)


def _k_with_mins(name: str, bits: int, group_size: int, factor_bits: int) -> QuantizedFormat:
    factors = (FactorFormat(uint8, group_size, factor_bits), _PER_256)
    return QuantizedFormat(name, bits, 0, factors, factors)


_TYPES = {
    each.format.name: each
    for each in (
        _BlockType(
            QuantizedFormat("Q8_0", 8, 128, (_PER_32,)),
            CodeBlocks(32, 34, (Plane(2, 8, 32),), flip=128),
            _scale,
        ),
        _BlockType(
            QuantizedFormat("Q4_0", 4, 8, (_PER_32,)),
            CodeBlocks(32, 18, (Plane(2, 4, 16),)),
            _scale,
        ),
        _BlockType(
            QuantizedFormat("Q4_1", 4, 0, (_PER_32,), (_PER_32,)),
            CodeBlocks(32, 20, (Plane(4, 4, 16),)),
            _scale_and_added_min,
        ),
        _BlockType(
            QuantizedFormat("Q5_0", 5, 16, (_PER_32,)),
            CodeBlocks(32, 22, (Plane(6, 4, 16), Plane(2, 1, 1))),
            _scale,
        ),
        _BlockType(
            QuantizedFormat("Q5_1", 5, 0, (_PER_32,), (_PER_32,)),
            CodeBlocks(32, 24, (Plane(8, 4, 16), Plane(4, 1, 1))),
            _scale_and_added_min,
        ),
        _BlockType(_k_with_mins("Q2_K", 2, 16, 4), CodeBlocks(256, 84, (Plane(16, 2, 32),)), _q2_k),
        _BlockType(
            QuantizedFormat("Q3_K", 3, 4, (FactorFormat(int8, 16, 6), _PER_256)),
            CodeBlocks(256, 110, (Plane(32, 2, 32), Plane(0, 1, 32))),
            _q3_k,
        ),
        _BlockType(
            _k_with_mins("Q4_K", 4, 32, 6),
            CodeBlocks(256, 144, (Plane(16, 4, 32),)),
            _six_bit_factors,
        ),
        _BlockType(
            _k_with_mins("Q5_K", 5, 32, 6),
            CodeBlocks(256, 176, (Plane(48, 4, 32), Plane(16, 1, 32))),
            _six_bit_factors,
        ),
        _BlockType(
            QuantizedFormat("Q6_K", 6, 32, (FactorFormat(int8, 16), _PER_256)),
            CodeBlocks(256, 210, (Plane(0, 4, 64), Plane(128, 2, 32))),
            lambda field: (field(192, 16), field(208, 2)),
        ),
        _BlockType(
            QuantizedFormat("IQ4_NL", 4, _IQ4_LEVELS, (_PER_32,)),
            CodeBlocks(32, 18, (Plane(2, 4, 16),)),
            _scale,
        ),
        _BlockType(
            QuantizedFormat("IQ4_XS", 4, _IQ4_LEVELS, (FactorFormat(int8, 32, 6), _PER_256)),
            CodeBlocks(256, 136, (Plane(8, 4, 16),)),
            _iq4_xs,
        ),
        _BlockType(
            QuantizedFormat("MXFP4", 4, FP4_LEVELS, (FactorFormat(torch.float8_e8m0fnu, 32),)),
            CodeBlocks(32, 17, (Plane(1, 4, 16),)),
            lambda field: (field(0, 1),),
        ),
        _BlockType(
            QuantizedFormat(
                "NVFP4",
                4,
                FP4_LEVELS,
                (FactorFormat(torch.float8_e4m3fn, 16), FactorFormat(torch.float32)),
            ),
            CodeBlocks(64, 36, (Plane(4, 4, 8),)),
            _nvfp4,
        ),
        _BlockType(
            QuantizedFormat("Q1_0", 1, (-1, 1), (FactorFormat(float16, 128),)),
            CodeBlocks(128, 18, (Plane(2, 1, 1),)),
            _scale,
        ),
        _BlockType(
            QuantizedFormat("Q2_0", 2, 1, (FactorFormat(float16, 64),)),
            CodeBlocks(64, 18, (Plane(2, 2, 1),)),
            _scale,
        ),
        _BlockType(QuantizedFormat("TQ1_0", 2, 1, (_PER_256,)), None, _tq1_0),
        _BlockType(
            QuantizedFormat("TQ2_0", 2, 1, (_PER_256,)),
            CodeBlocks(256, 66, (Plane(0, 2, 32),)),
            lambda field: (field(64, 2),),
        ),
        *starmap(_from_grid, GRID_TYPES.items()),
    )
}

FORMATS = {name: each.format for name, each in _TYPES.items()}
"""The format of each type but the floats."""
