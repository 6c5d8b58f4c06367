"""A matrix as a quantized checkpoint stores it, in one form for every format.

A weight is `level(code) * product(scales) - product(mins)`, which is what its format's own
dequantization gives. Back ends keep it packed, and never quantize it again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from tokenmill.weights.code_blocks import CodeBlocks
from tokenmill.weights.codebook import Codebook

FP4_LEVELS = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
"""The value of each E2M1 code."""


@dataclass(frozen=True, slots=True)
class FactorFormat:
    dtype: torch.dtype
    """A float of 16 or 32 bits, `float8_e4m3fn`, `float8_e8m0fnu`, `uint8` or `int8`."""
    group_size: int | None = None
    """The most columns that share a value. None is the whole row."""
    bits: int | None = None
    """The width of an integer that needs fewer than 8."""
    is_odd: bool = False
    """Whether that integer is always odd. Then `bits` does not count its lowest bit."""

    @property
    def bits_per_weight(self) -> float:
        return (self.bits or 8 * self.dtype.itemsize) / self.group_size if self.group_size else 0.0


@dataclass(frozen=True, slots=True)
class QuantizedFormat:
    """All that a back end needs to choose a layout. It goes by the fields, never by the name."""

    name: str
    bits: int
    """The width of a code: 1 to 8."""
    levels: int | tuple[float, ...] | Literal["fp8"]
    """What a code stands for: the code minus this integer, its entry in this table of at most
    16, or the code's bits read as `float8_e4m3fn`."""
    scales: tuple[FactorFormat, ...]
    mins: tuple[FactorFormat, ...] = ()
    """Each has one or two factors, smallest groups first, and groups nest. A zero point is the
    first of two mins, and the scale is the second."""
    has_fp8_activations: bool = False
    """Whether the checkpoint was made for activations in FP8, which a back end may then use."""
    codebook: Codebook | None = None
    """What the codes are drawn from. A back end may keep its indices in their place."""

    @property
    def bits_per_weight(self) -> float:
        """The size of a weight, with its code and every factor kept in their own bits."""
        return self.bits + sum(each.bits_per_weight for each in (*self.scales, *self.mins))

    @property
    def group_size(self) -> int | None:
        """The size of the smallest group of any factor."""
        sizes = [each.group_size for each in (*self.scales, *self.mins) if each.group_size]
        return min(sizes, default=None)

    def whole_levels(self) -> tuple[list[int], int] | None:
        """A table's levels as signed bytes, and how many of their bits follow the point."""
        assert isinstance(self.levels, tuple)
        for point in range(8):
            scaled = [level * 2**point for level in self.levels]
            if all(level % 1 == 0 and -128 <= level < 128 for level in scaled):
                return [int(level) for level in scaled], point
        return None

    def level_table(self) -> Tensor:
        """Gives the level of each code, in float32."""
        if isinstance(self.levels, tuple):
            return torch.tensor(self.levels, dtype=torch.float32)
        codes = torch.arange(1 << self.bits)
        if isinstance(self.levels, int):
            return (codes - self.levels).float()
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()


@dataclass(frozen=True, slots=True, eq=False)
class Factor:
    values: Tensor
    """`[out, groups]`, in the type of its `FactorFormat`. It need not be contiguous."""
    groups: Tensor
    """Int64 `[in]`: each column's group. In order, unless GPTQ's `desc_act` has shuffled them."""

    @classmethod
    def regular(cls, values: Tensor, width: int, group_size: int | None) -> Self:
        """Makes a factor for groups of consecutive columns, of which the last may be short."""
        return cls(values, torch.arange(width) // (group_size or max(width, 1)))

    def columns(self, index: slice | Tensor) -> "Factor":
        groups = self.groups[index]
        first, last = (int(groups.min()), int(groups.max())) if len(groups) else (0, -1)
        return Factor(self.values[:, first : last + 1], groups - first)


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedWeight:
    """Always `[out, in]`. It may take a byte for each weight, so hold few at a time."""

    stored: Tensor
    """Uint8: one code to a byte, or rows of `blocks`. It need not be contiguous."""
    format: QuantizedFormat
    scales: tuple[Factor, ...]
    mins: tuple[Factor, ...] = ()
    blocks: CodeBlocks | Codebook | None = None

    def __post_init__(self) -> None:
        formats = (*self.format.scales, *self.format.mins)
        for factor, stated in zip((*self.scales, *self.mins), formats, strict=True):
            assert factor.values.dtype == stated.dtype, (factor.values.dtype, stated)
            assert (len(factor.values), len(factor.groups)) == self.shape

    @property
    def shape(self) -> torch.Size:
        height, width = self.stored.shape
        if self.blocks:
            width = width // self.blocks.num_bytes * self.blocks.num_codes
        return torch.Size((height, width))

    @property
    def codes(self) -> Tensor:
        """One to a byte. Blocks are unpacked each time."""
        return self.blocks.unpack(self.stored) if self.blocks else self.stored

    def rows(self, span: range | Tensor) -> Self:
        """A range, which may have a step, copies nothing. A tensor of indices does."""
        index = as_index(span)
        return self._with(lambda e: Factor(e.values[index], e.groups), stored=self.stored[index])

    def columns(self, span: range | Tensor) -> Self:
        """The first and last groups may be left short. Whole blocks stay as they are."""
        index = as_index(span)
        if self.blocks:
            size, columns = self.blocks.num_codes, torch.arange(self.shape[1])[index]
            nths = columns[::size] // size
            if columns.equal((size * nths[:, None] + torch.arange(size)).flatten()):
                stored = self.stored.unflatten(1, (-1, self.blocks.num_bytes))[:, nths].flatten(1)
                return self._with(lambda e: e.columns(index), stored=stored)
        return self._with(lambda e: e.columns(index), stored=self.codes[:, index], blocks=None)

    def dequantize(self) -> Tensor:
        """Gives float32. Take `rows` first to keep the result small."""
        levels = self.format.levels
        if isinstance(levels, int):
            result = self.codes.float().sub_(levels)
        else:
            result = self.format.level_table().to(self.stored.device)[self.codes.int()]
        result.mul_(_product(self.scales))
        return result.sub_(_product(self.mins)) if self.mins else result

    def matches(self, other: Self) -> bool:
        """Whether the rows of both can be one matrix."""
        pairs = zip((*self.scales, *self.mins), (*other.scales, *other.mins), strict=False)
        return self.format == other.format and all(a.groups.equal(b.groups) for a, b in pairs)

    def _with(self, change: Callable[[Factor], Factor], **others: Any) -> Self:
        scales, mins = tuple(map(change, self.scales)), tuple(map(change, self.mins))
        return replace(self, scales=scales, mins=mins, **others)


def join_quantized(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    blocks = parts[0].blocks if len({part.blocks for part in parts}) == 1 else None
    join = _join_on_one_thread if blocks else torch.cat

    def stack(factors: Sequence[Factor]) -> Factor:
        return Factor(join([each.values for each in factors]), factors[0].groups)

    return QuantizedWeight(
        join([part.stored if blocks else part.codes for part in parts]),
        parts[0].format,
        tuple(map(stack, zip(*(part.scales for part in parts), strict=True))),
        tuple(map(stack, zip(*(part.mins for part in parts), strict=True))),
        blocks,
    )


def _join_on_one_thread(parts: list[Tensor]) -> Tensor:
    """torch's threads would go on spinning, on the cores that pack the result."""
    joined = np.concatenate([each.view(torch.uint8).numpy() for each in parts])
    return torch.from_numpy(joined).view(parts[0].dtype)


def as_index(span: range | Tensor) -> slice | Tensor:
    return slice(span.start, span.stop, span.step) if isinstance(span, range) else span


def _product(factors: Sequence[Factor]) -> Tensor:
    """A factor with one group is left as a column, which broadcasts."""
    grids = ((factor.values.float(), factor.groups) for factor in factors)
    return reduce(mul, (v.index_select(1, groups) if v.shape[1] > 1 else v for v, groups in grids))
