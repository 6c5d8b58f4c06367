"""How a quantized matrix lies on the card: a row of bytes for each output, with nothing rounded.

A row holds its codes, in one or two planes, and then each factor in the type that it came in. A
plane has 1, 2, 4 or 8 bits of each code, and earlier columns take the lower bits.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.weights.alignment import PADDING, align
from tokenmill.weights.quantized import FP4_LEVELS, Factor, QuantizedFormat, QuantizedWeight

WHOLE_ROW = 1 << 30
"""The group of a factor that has one value for each row."""

_PLANES = {1: (1, 0), 2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}
_SECTION_BYTES, _ROW_BYTES = 16, 32
"""Sections align to the widest load, and rows to what the card fetches at once."""


@dataclass(frozen=True, slots=True)
class Section:
    """The bytes of a row that hold one plane or one factor."""

    at: int
    bits: int
    group: int = 1
    """How many columns share a value: a power of two."""
    dtype: str = "uint8"

    def span(self, depth: int) -> slice:
        return slice(self.at, self.at + -(-depth // self.group) * self.bits // 8)


@dataclass(frozen=True, slots=True)
class RowLayout:
    """Where a packed row keeps what. The kernels that read such rows take it as a constant."""

    depth: int
    """The number of columns with any padding, and so a multiple of 16."""
    levels: str
    """`integer`, `fp4`, `fp8`, a `table` of bytes, or a table of `floats`."""
    offset: int
    """The number to subtract from an integer code, or from a level of the table."""
    table: tuple[float, ...]
    """The floats, or two integers of eight bytes and how many of a byte's bits follow the point."""
    planes: tuple[Section, ...]
    scales: tuple[Section, ...]
    mins: tuple[Section, ...]
    has_zero_point: bool
    """Whether the min is also multiplied by the scale."""

    @property
    def code_bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def factors(self) -> tuple[Section, ...]:
        return (*self.scales, *self.mins)

    @property
    def sections(self) -> tuple[Section, ...]:
        return (*self.planes, *self.factors)

    @property
    def row_bytes(self) -> int:
        return _round_up(self.sections[-1].span(self.depth).stop, _ROW_BYTES)

    @property
    def group(self) -> int:
        return min(each.group for each in self.factors)

    def placed(self, depth: int, groups: list[int]) -> Self:
        """The layout with this depth and these groups, with its sections one after another."""
        sections, at = [], 0
        for section, group in zip(self.sections, groups, strict=True):
            sections.append(replace(section, at=at, group=group))
            at = _round_up(sections[-1].span(depth).stop, _SECTION_BYTES)
        first_scale, first_min = len(self.planes), len(self.planes) + len(self.scales)
        planes, scales = tuple(sections[:first_scale]), tuple(sections[first_scale:first_min])
        mins = tuple(sections[first_min:])
        return replace(self, depth=depth, planes=planes, scales=scales, mins=mins)

    def merged(self, other: Self) -> Self:
        """A layout for the rows of both. Shards of shuffled columns are padded differently."""
        pairs = zip(self.sections, other.sections, strict=True)
        return self.placed(max(self.depth, other.depth), [min(a.group, b.group) for a, b in pairs])


def bits_per_weight(stated: QuantizedFormat) -> float:
    factors = (*stated.scales, *stated.mins[: 1 if _has_zero_point(stated) else None])
    grouped = [8 * each.dtype.itemsize / each.group_size for each in factors if each.group_size]
    return sum(_PLANES[stated.bits]) + sum(grouped)


def lay_out(weight: QuantizedWeight) -> tuple[QuantizedWeight, RowLayout, Tensor | None]:
    """The weight with its columns aligned, their layout, and the input that each one multiplies.

    That order is None if the columns are in their own, with any padding at the end.
    """
    stated, width = weight.format, weight.shape[1]
    block = 16 if (stated.group_size or 32) % 32 else 32
    weight, order = align(weight, block)
    if order is not None and order[:width].equal(torch.arange(width)):
        order = None
    factors = _factors_of(weight)
    sections = [
        Section(0, 8 * each.values.itemsize, dtype=str(each.values.dtype).removeprefix("torch."))
        for each in factors
    ]
    planes = tuple(Section(0, bits) for bits in _PLANES[stated.bits] if bits)
    scales, mins = tuple(sections[: len(weight.scales)]), tuple(sections[len(weight.scales) :])
    layout = RowLayout(0, *_levels_of(stated), planes, scales, mins, _has_zero_point(stated))
    groups = [1] * len(planes) + [_group_of(each, block) for each in factors]
    return weight, layout.placed(weight.shape[1], groups), order


def pack(weight: QuantizedWeight, layout: RowLayout, rows: Tensor) -> None:
    """Fills `rows`, on whose device the work is done. The first two are results of `lay_out`."""
    rows.zero_()
    codes = weight.codes.contiguous().to(rows.device)
    for plane in layout.planes:
        target = rows[:, plane.span(layout.depth)]
        for nth, shift in enumerate(range(0, 8, plane.bits)):
            target |= (codes[:, nth :: 8 // plane.bits] & ((1 << plane.bits) - 1)) << shift
        codes = codes >> (plane.bits % 8)
    for section, factor in zip(layout.factors, _factors_of(weight), strict=True):
        # As integers, which torch can index whatever the type.
        words = factor.values.view(getattr(torch, f"int{section.bits}"))
        words = words.index_select(1, factor.groups[:: section.group].to(words.device))
        rows[:, section.span(layout.depth)] = words.flatten().view(torch.uint8).view(len(rows), -1)


def refit(rows: Tensor, old: RowLayout, new: RowLayout, target: Tensor) -> None:
    """Copies rows into a layout that is `merged` from theirs."""
    target.zero_()
    for before, after in zip(old.sections, new.sections, strict=True):
        values = rows[:, before.span(old.depth)]
        if after.group < before.group:
            nths = torch.arange(0, old.depth, after.group, device=rows.device) // before.group
            values = values.unflatten(1, (-1, before.bits // 8))[:, nths].flatten(1)
        target[:, after.at : after.at + values.shape[1]] = values


def unpack(rows: Tensor, layout: RowLayout, order: Tensor | None, width: int) -> Tensor:
    """The float32 weights, in the inputs' own order. Without our kernels, for checking them."""
    columns = torch.arange(layout.depth, device=rows.device)

    def product(sections: tuple[Section, ...]) -> Tensor | float:
        result: Tensor | float = 1.0
        for each in sections:
            values = rows[:, each.span(layout.depth)].view(getattr(torch, each.dtype))
            result = result * values.float()[:, columns // each.group]
        return result

    codes, done = torch.zeros((), dtype=torch.int32, device=rows.device), 0
    for plane in layout.planes:
        places = (columns * plane.bits).int()
        bits = rows[:, plane.at + places // 8].int() >> places % 8
        codes, done = codes | (bits & ((1 << plane.bits) - 1)) << done, done + plane.bits
    scale = product(layout.scales)
    weights = _level_table(layout).to(rows.device)[codes] * scale
    if layout.mins:
        weights -= product(layout.mins) * (scale if layout.has_zero_point else 1.0)
    if order is None:
        return weights[:, :width]
    return weights[:, order.where(order != PADDING, width).argsort()[:width]]


def padded_order(order: Tensor | None, width: int, depth: int) -> Tensor:
    order = torch.arange(width) if order is None else order
    return functional.pad(order, (0, depth - len(order)), value=PADDING)


def _has_zero_point(stated: QuantizedFormat) -> bool:
    return len(stated.mins) == 2 and stated.mins[1:] == stated.scales


def _factors_of(weight: QuantizedWeight) -> tuple[Factor, ...]:
    return (*weight.scales, *weight.mins[: 1 if _has_zero_point(weight.format) else None])


def _group_of(factor: Factor, block: int) -> int:
    """The largest power of two that divides every column at which a new group begins."""
    starts = (factor.groups[::block].diff().nonzero()[:, 0] + 1) * block
    return int((starts & -starts).min()) if len(starts) else WHOLE_ROW


def _levels_of(stated: QuantizedFormat) -> tuple[str, int, tuple[float, ...]]:
    levels = stated.levels
    if isinstance(levels, int):
        return "integer", levels, ()
    if levels == "fp8" or levels == FP4_LEVELS:
        return f"fp{stated.bits}", 0, ()
    if not (whole := stated.whole_levels()):
        return "floats", 0, tuple(map(float, levels))
    table, point = bytes(each + 128 for each in whole[0]), whole[1]
    halves = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
    return "table", 128 >> point, (*halves, point)


def _level_table(layout: RowLayout) -> Tensor:
    codes = torch.arange(256, dtype=torch.uint8)
    if layout.levels == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if layout.levels == "fp4":
        return torch.tensor(FP4_LEVELS)
    if layout.levels == "floats":
        return torch.tensor(layout.table)
    if layout.levels == "table":
        codes = torch.tensor(layout.table[:2]).view(torch.uint8) / 2 ** layout.table[2]
    return codes.float() - layout.offset


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
