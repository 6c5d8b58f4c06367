"""The types IQ1 to IQ3, whose weights come 4 or 8 at a time from a grid of the `gguf` package.

A grid holds few values, so each weight is still a short code with a table of levels.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import float16, int8, uint8

from tokenmill.weights.code_blocks import Bytes, Field, spread
from tokenmill.weights.codebook import Codebook
from tokenmill.weights.quantized import FactorFormat, QuantizedFormat

Parts = tuple[NDArray[Any], Bytes | None, Bytes, Bytes]
"""Indices, signs, small scales, and the bytes of each block's own scale."""

_DELTA = 1 / 8
"""IQ1 adds this to some entries, and takes it from the others."""


def _grid(name: str) -> NDArray[Any]:
    import gguf  # Slow to import, and a model in safetensors has no use for it.

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return np.asarray(kind.grid[0, 0])


@cache
def _entries(name: str) -> Bytes:
    """A value's code is its place among the levels. IQ1's highest index bit is its delta's sign."""
    grid = _grid(name)
    if name == "IQ1_S":
        # A whole group shares that sign, so it is moved to the scale, which leaves three levels.
        grid = np.concatenate([grid, -grid])
    elif name == "IQ1_M":
        grid = np.concatenate([grid + _DELTA, grid - _DELTA])
    places: Bytes = np.unique(grid).searchsorted(grid).astype(np.uint8)
    return places if name.startswith("IQ1") else 2 * places


def _with_parity(sevens: Bytes) -> Bytes:
    """The eighth sign makes the number of minuses even."""
    return np.asarray(sevens | np.bitwise_count(sevens) << 7)


def _signs_and_scales(words: NDArray[Any]) -> tuple[Bytes, Bytes]:
    """A word holds four times seven signs, and then a scale."""
    sevens = _widen_fields(words, 7, 8).view(np.uint8)
    return _with_parity(sevens), 2 * (words >> 28).astype(np.uint8) + 1


def _widen_fields(words: NDArray[Any], bits: int, wider: int) -> NDArray[Any]:
    """Moves each word's first four fields of `bits` apart."""
    result: NDArray[Any] = words & (1 << bits) - 1
    for nth in range(1, 4):
        result |= (words & (1 << bits) - 1 << nth * bits) << nth * (wider - bits)
    return result


def _indices(low: Bytes, high: Bytes) -> NDArray[Any]:
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _iq1_s(field: Field) -> Parts:
    words = field(34, 16).view(np.uint16).astype(np.uint32)
    is_negative = words >> 15
    high = (_widen_fields(words, 3, 8) | is_negative * 0x08080808).view(np.uint8)
    scales = (words >> 11 & 14 | 1).astype(np.int8) * (1 - 2 * is_negative.astype(np.int8))
    return _indices(field(2, 32), high), None, scales, field(0, 2)


def _iq1_m(field: Field) -> Parts:
    """Each of four words holds four small scales, and then a quarter of the block's."""
    words = field(48, 8).view(np.uint16)
    small = _widen_fields(words.astype(np.uint32), 3, 8).view(np.uint8)
    both = words.view(np.uint64)
    scale = both >> 12 & 0xF | both >> 24 & 0xF0 | both >> 36 & 0xF00 | both >> 48 & 0xF000
    indices = _indices(field(0, 32), spread(field(32, 16), 4, 1))
    return indices, None, 2 * small + 1, scale.astype(np.uint16)


def _iq2_xxs(field: Field) -> Parts:
    words = field(2, 64).view(np.uint64)
    indices = words.astype(np.uint32).view(np.uint8)
    return indices, *_signs_and_scales((words >> 32).astype(np.uint32)), field(0, 2)


def _iq2_xs(field: Field) -> Parts:
    words = field(2, 64).view(np.uint16)
    signs = _with_parity((words >> 9).astype(np.uint8))
    return words & 511, signs, 2 * spread(field(66, 8), 4, 1) + 1, field(0, 2)


def _iq2_s(field: Field) -> Parts:
    indices = _indices(field(2, 32), spread(field(66, 8), 2, 1))
    return indices, field(34, 32), 2 * spread(field(74, 8), 4, 1) + 1, field(0, 2)


def _iq3_xxs(field: Field) -> Parts:
    return field(2, 64), *_signs_and_scales(field(66, 32).view(np.uint32)), field(0, 2)


def _iq3_s(field: Field) -> Parts:
    indices = _indices(field(2, 64), spread(field(66, 8), 1, 1))
    return indices, field(74, 32), 2 * spread(field(106, 4), 4, 1) + 1, field(0, 2)


def _format(
    name: str, levels: tuple[float, ...], entry_size: int, index_bits: int, small: FactorFormat
) -> QuantizedFormat:
    """Codes that no entry has stand for zero."""
    bits = (len(levels) - 1).bit_length()
    levels += (0.0,) * ((1 << bits) - len(levels))
    book = Codebook(partial(_entries, name), entry_size, index_bits, not name.startswith("IQ1"))
    return QuantizedFormat(name, bits, levels, (small, FactorFormat(float16, 256)), codebook=book)


def _signed(unit: float, *sizes: int) -> tuple[float, ...]:
    return tuple(sign * size * unit for size in sizes for sign in (1, -1))


_PER_16, _PER_32 = (FactorFormat(uint8, size, 4, is_odd=True) for size in (16, 32))
_IQ1_S = tuple(value + _DELTA for value in (-1, 0, 1))
_IQ1_M = tuple(value + delta for value in (-1, 0, 1) for delta in (-_DELTA, _DELTA))
_IQ2 = _signed(1 / 8, 8, 25, 43)

GRID_TYPES: dict[QuantizedFormat, Callable[[Field], Parts]] = {
    _format("IQ1_S", _IQ1_S, 8, 12, FactorFormat(int8, 32, 4, is_odd=True)): _iq1_s,
    _format("IQ1_M", _IQ1_M, 8, 12, FactorFormat(uint8, 16, 3, is_odd=True)): _iq1_m,
    _format("IQ2_XXS", _IQ2, 8, 8, _PER_32): _iq2_xxs,
    _format("IQ2_XS", _IQ2, 8, 9, _PER_16): _iq2_xs,
    _format("IQ2_S", _IQ2, 8, 10, _PER_16): _iq2_s,
    _format("IQ3_XXS", _signed(1 / 4, *range(4, 53, 8), 62), 4, 8, _PER_32): _iq3_xxs,
    _format("IQ3_S", _signed(1, *range(1, 16, 2)), 4, 9, _PER_32): _iq3_s,
}
