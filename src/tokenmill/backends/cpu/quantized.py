"""Packs a quantized weight's own codes and scales. The structures mirror the kernels' own."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int32, c_int64, c_uint8, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.runtime import Runtime, require
from tokenmill.backends.protocol import Layout
from tokenmill.weights.alignment import align
from tokenmill.weights.code_blocks import CodeBlocks, Plane
from tokenmill.weights.codebook import Codebook
from tokenmill.weights.quantized import FactorFormat, QuantizedFormat, QuantizedWeight

_CELL, _BLOCK, _CHUNK = 8, 32, 256
_NUM_FACTORS = 4
_MAX_NARROW_LEVEL = 95
"""As in kernels/codes.h."""
_MAX_GROWTH = 1.3
"""Plain codes are quicker to read than a codebook's indices, and may take this much more room."""


class _Factor(ctypes.Structure):
    _fields_ = abi.fields((c_int32, "type shift offset"))


class Codes(ctypes.Structure):
    _fields_ = abi.fields(
        (c_int32, "bits width max_level is_split has_table factor_bytes"),
        (c_float, "zero unit"),
        (_Factor * _NUM_FACTORS, "factors"),
        (c_uint8 * (4 * abi.MAX_LANES), "table"),
        (c_void_p, "order entries"),
        (c_int32, "kind cell_bits num_lookups index_bits has_signs"),
    )


class _FactorSource(ctypes.Structure):
    _fields_ = abi.fields((c_void_p, "values"), (c_int64, "row_bytes"), (c_void_p, "groups"))


class _Source(ctypes.Structure):
    _fields_ = abi.fields(
        (c_void_p, "codes"),
        (c_int64, "row_bytes"),
        (c_int32, "block_codes block_bytes flip"),
        (c_int32 * len(Plane._fields) * 2, "planes"),
        (_FactorSource * _NUM_FACTORS, "factors"),
    )


@dataclass(frozen=True, slots=True)
class _FactorType:
    number: int
    dtype: torch.dtype
    bits: int


_UINT4 = _FactorType(1, torch.uint8, 4)
_ODD4 = _FactorType(2, torch.uint8, 4)
_BF16 = _FactorType(7, torch.bfloat16, 16)
# Each holds every value of the stored type.
_FACTOR_TYPES = {
    torch.uint8: _FactorType(3, torch.uint8, 8),
    torch.int8: _FactorType(4, torch.int8, 8),
    torch.float8_e4m3fn: _FactorType(5, torch.float8_e4m3fn, 8),
    torch.float16: _FactorType(6, torch.float16, 16),
    torch.bfloat16: _BF16,
    torch.float8_e8m0fnu: _BF16,
    torch.float32: _FactorType(8, torch.float32, 32),
}


def quantized_layout(stated: QuantizedFormat) -> Layout:
    """Of a weight whose groups are whole, and whose width is a multiple of 256."""
    code_bits = _cell_bits(stated, _kept_codebook(stated)) / _CELL
    return Layout(stated.name, code_bits + _factor_bits(stated))


def takes_floats(stated: QuantizedFormat) -> bool:
    """Whether the levels are no small integers, so that the activations must stay floats."""
    return stated.levels == "fp8" or (
        isinstance(stated.levels, tuple) and not stated.whole_levels()
    )


def pack_codes(
    runtime: Runtime, matrix: ctypes.Structure, halves: Sequence[QuantizedWeight]
) -> None:
    """`halves` are a gate and its up, which must match, or else one weight."""
    stated, codes = halves[0].format, matrix.codes
    _describe_levels(stated, codes)
    book = _kept_codebook(stated) if all(half.blocks for half in halves) else None
    codes.cell_bits = _cell_bits(stated, book)
    if book:
        # Short lists must leave half of a word's bits free, and two lookups have no long indices.
        assert book.index_bits > 9 or (book.has_signs and stated.bits * book.entry_size <= 24)
        assert book.entry_size == _CELL or book.index_bits == 8
        codes.entries, codes.has_signs = _entry_words(book).ctypes.data, book.has_signs
        codes.num_lookups, codes.index_bits = _CELL // book.entry_size, book.index_bits
    elif stated.codebook:
        halves = [replace(half, stored=half.codes, blocks=None) for half in halves]
    # Wide levels have only loops with one scale to a block.
    is_narrow = codes.max_level <= _MAX_NARROW_LEVEL
    codes.is_split = is_narrow and (stated.group_size or _BLOCK) % _BLOCK != 0
    group = _BLOCK >> codes.is_split
    aligned = [(half, None) if half.blocks else align(half, group, _BLOCK) for half in halves]
    weights, order = [weight for weight, _ in aligned], aligned[0][1]
    codes.width = weights[0].shape[1]
    if order is not None:
        order = order.int()
        codes.order = ctypes.memmove(runtime.allocate(order.nbytes), order.data_ptr(), order.nbytes)

    sources = (_Source * len(weights))()
    # The sources point into these.
    held = [_with_dense_rows(weight.stored) for weight in weights]
    for source, weight, tensor in zip(sources, weights, held, strict=True):
        source.codes, source.row_bytes = tensor.data_ptr(), tensor.stride(0)
        if isinstance(blocks := weight.blocks, CodeBlocks):
            source.block_codes, source.block_bytes = blocks.num_codes, blocks.num_bytes
            source.flip, source.planes = blocks.flip, blocks.planes
    for which, (kept, shift, offset, groups, values) in _place_factors(weights, group, codes):
        codes.factors[which] = _Factor(kept.number, shift, offset)
        held += [groups, *values]
        for source, tensor in zip(sources, values, strict=True):
            row_bytes = tensor.stride(0) * tensor.itemsize
            source.factors[which] = _FactorSource(tensor.data_ptr(), row_bytes, groups.data_ptr())
    pack = runtime.function("pack_codes", c_bool, c_void_p, c_void_p)
    require(pack(ctypes.byref(matrix), sources))


_Placed = tuple[_FactorType, int, int, Tensor, list[Tensor]]
"""A factor's type, shift and offset, the group of each value kept, and each half's values."""


def _place_factors(
    weights: Sequence[QuantizedWeight], group: int, codes: Codes
) -> list[tuple[int, _Placed]]:
    """Scales are factors 0 and 1, and mins 2 and 3. Sets `codes.factor_bytes`."""
    placed: dict[int, _Placed] = {}
    num_bytes = 0
    for factor in codes.factors:
        factor.shift = (_CHUNK // group).bit_length() - 1
    for first, name in ((0, "scales"), (2, "mins")):
        for at, stated in enumerate(getattr(weights[0].format, name)):
            factors, kept = [getattr(weight, name)[at] for weight in weights], _type_of(stated)
            shift, groups = _runs(factors[0].groups, group)
            values = [_with_dense_rows(each.values.to(kept.dtype)) for each in factors]
            # Zero points are multiplied by the scales, which need not be kept twice.
            scale = placed.get(0)
            if first + at == 3 and scale and scale[0] == kept:
                pairs = zip([groups, *values], [scale[3], *scale[4]], strict=True)
                if all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in pairs):
                    placed[3] = scale
                    continue
            placed[first + at] = (kept, shift, num_bytes, groups, values)
            num_bytes += _chunk_bytes(kept, group << shift)
    codes.factor_bytes = num_bytes
    return list(placed.items())


def _chunk_bytes(kept: _FactorType, group_size: int) -> int:
    """For each output. An even number keeps the vectors aligned."""
    return abi.round_up(_CHUNK // group_size * kept.bits, 16) // 8


def _runs(groups: Tensor, group: int) -> tuple[int, Tensor]:
    """Whose value each run of `group << shift` columns has, for the largest shift that will do."""
    runs = groups[::group].numpy()
    runs = runs[[*range(len(runs))] + [-1] * (-len(runs) % (_CHUNK // group))]
    shift = 0
    while group << shift < _CHUNK and (runs[::2] == runs[1::2]).all():
        runs, shift = runs[::2], shift + 1
    return shift, torch.from_numpy(runs.copy())


def _describe_levels(stated: QuantizedFormat, codes: Codes) -> None:
    """The kernels multiply integers from 0 up: a level is `(integer - zero) * unit`."""
    codes.bits, codes.max_level, codes.unit = _kept_bits(stated), (1 << stated.bits) - 1, 1.0
    if isinstance(stated.levels, int):
        codes.zero = stated.levels
    elif stated.levels == "fp8":
        codes.unit = 256.0
    elif whole := stated.whole_levels():
        levels, point = whole
        table = [level - min(levels) for level in levels]
        codes.zero, codes.unit = -min(levels), 0.5**point
        codes.has_table, codes.max_level = True, max(table)
        codes.table[:] = table * (len(codes.table) // len(table))
    else:
        codes.has_table, codes.max_level = True, 255
        codes.table[: 4 << stated.bits] = stated.level_table().numpy().tobytes()


def _kept_codebook(stated: QuantizedFormat) -> Codebook | None:
    if not (book := stated.codebook):
        return None
    factors = stated.bits_per_weight - stated.bits
    in_file = book.index_bits / book.entry_size + book.has_signs + factors
    return book if stated.bits + _factor_bits(stated) > _MAX_GROWTH * in_file else None


def _factor_bits(stated: QuantizedFormat) -> float:
    has_zero_points = len(stated.mins) > len(stated.scales)
    factors = (*stated.scales, *(stated.mins[:1] if has_zero_points else stated.mins))
    sizes = [math.gcd(each.group_size or _CHUNK, _CHUNK) for each in factors]
    return 8 * sum(map(_chunk_bytes, map(_type_of, factors), sizes)) / _CHUNK


def _cell_bits(stated: QuantizedFormat, book: Codebook | None) -> int:
    """The bits that eight codes are kept in."""
    if not book:
        return _CELL * _kept_bits(stated)
    return _CELL // book.entry_size * abi.round_up(book.index_bits, 4) + _CELL * book.has_signs


@cache
def _entry_words(book: Codebook) -> NDArray[Any]:
    """As kernels/codebook.h reads them. All matrices share these, so that they stay cached."""
    fours: NDArray[Any] = book.entries().view(np.uint32)
    if book.entry_size == _CELL:
        tables, turn = [fours[:, 0] | fours[:, 1] << 4], 2
    else:
        tables, turn = [fours[:, 0], fours[:, 0] << 4], 4
    first, second = np.split(tables[0], 2)
    return np.concatenate([*tables, first | second << turn | second >> 32 - turn])


def _kept_bits(stated: QuantizedFormat) -> int:
    if stated.levels != "fp8" and takes_floats(stated):
        return 4
    return 8 if stated.bits == 7 else stated.bits


def _type_of(stated: FactorFormat) -> _FactorType:
    if stated.dtype == torch.uint8 and (stated.bits or 8) <= 4:
        return _ODD4 if stated.is_odd else _UINT4
    return _FACTOR_TYPES[stated.dtype]


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.new_empty(tensor.shape).copy_(tensor)
