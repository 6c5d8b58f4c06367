"""A linear layer, experts, the head and the embedding, with slots for LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.experts import RoutedExperts
from tokenmill.backends.cuda.kernels.experts import route
from tokenmill.backends.cuda.kernels.grouping import group
from tokenmill.backends.cuda.kernels.lora import BLOCK_OUTPUTS, HEADER, RANK_MULTIPLE, add_adapters
from tokenmill.backends.cuda.kernels.rowwise import downcast
from tokenmill.backends.cuda.layers import Dense, Head, TokenEmbedding
from tokenmill.backends.cuda.records import Groups, Step
from tokenmill.backends.specs import LoraFactors, LoraSpec

Base = TypeVar("Base", bound=Dense | Head | TokenEmbedding | RoutedExperts)


@dataclass(frozen=True, eq=False)
class Slots(Generic[Base]):
    """Slots have room for the largest rank from the start, so no adapter can fill the card."""

    device: Device
    base: Base
    spec: LoraSpec
    depth: int
    slots: Tensor
    """`[slot, expert, numbers]`. Any other layer is one expert."""
    blocks: Tensor
    no_adapter: Tensor

    @classmethod
    def around(cls, base: Base, spec: LoraSpec, depth: int) -> Self:
        device, count = base.device, len(base.spec.router) if isinstance(base, RoutedExperts) else 1
        size = _slot_size(base, spec, depth, _padded(spec.max_rank))
        blocks = [
            (part, first, end)
            for part, (start, end) in enumerate(pairwise(accumulate(spec.widths, initial=0)))
            for first in range(start, end, BLOCK_OUTPUTS.value)
        ]
        slots = device.empty(spec.num_slots, count, size).zero_()
        table = device.upload(torch.tensor(blocks), torch.int32)
        return cls(device, base, spec, depth, slots, table, device.pinned(count).zero_()[:, None])

    def prepare(self, parts: Sequence[LoraFactors | None]) -> Tensor:
        """Gives the start of a slot, in pinned memory. Smaller ranks are filled up with zeros."""
        widths, depth, count = self.spec.widths, self.depth, self.slots.shape[1]
        rank = _padded(max((len(part.a) for part in parts if part), default=0))
        assert rank <= _padded(self.spec.max_rank)
        size = _slot_size(self.base, self.spec, depth, rank)
        words = self.device.pinned(count * size // 2).zero_().view(count, -1)
        words[:, 0], words[:, 1] = rank, any(part and part.gains is not None for part in parts)
        numbers = words.view(self.slots.dtype)[:, HEADER.value :]
        sizes = len(widths) * rank * depth, sum(widths) * rank, sum(widths), sum(widths)
        a, b, gains, shifts, _ = numbers.tensor_split(list(accumulate(sizes)), dim=1)
        a, b = a.view(count, len(widths), rank, depth), b.view(count, sum(widths), rank)
        outputs = [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]
        places = product(range(count), enumerate(outputs))
        for part, (expert, (nth, own)) in zip(parts, places, strict=True):
            if part:
                a[expert, nth, : len(part.a)], b[expert, own, : len(part.a)] = part.a, part.b
            if part and part.gains is not None and part.shifts is not None:
                gains[expert, own], shifts[expert, own] = part.gains, part.shifts
        return words

    def load(self, slot: int, prepared: Tensor | None) -> None:
        """The copy waits on the steps' own stream, behind any step in flight."""
        words = self.no_adapter if prepared is None else prepared
        with self.device.active():
            self.device.copy(self.slots[slot].view(torch.int32)[:, : words.shape[1]], words)

    def add(
        self, out: Tensor, x: Tensor | None, step: Step, groups: Groups | None = None
    ) -> Tensor:
        """Rows are grouped by adapter alone, unless `groups` are given."""
        if step.has_adapters:
            if groups is None:
                groups = step.by_adapter or group(self.device, step.tags[:, :1], len(self.slots))
                step.by_adapter = groups
            shape, max_rank = (self.spec.widths, self.depth), _padded(self.spec.max_rank)
            slots = self.slots.flatten(0, 1)
            add_adapters(self.device, out, x, slots, shape, max_rank, self.blocks, step, groups)
        return out


class LoraDense(Slots[Dense | Head]):
    def __call__(self, x: Tensor, step: Step) -> Tensor:
        device, base, x = self.device, self.base, downcast(self.device, x)
        return base.activate(device, self.add(base.project(device, x), x, step))


class LoraTokenEmbedding(Slots[TokenEmbedding]):
    def __call__(self, step: Step) -> Tensor:
        return self.add(replace(self.base, device=self.device)(step), None, step)

    def prepare(self, parts: Sequence[LoraFactors | None]) -> Tensor:
        return super().prepare([e and e._replace(b=e.b * self.base.scale) for e in parts])


@dataclass(frozen=True, eq=False)
class LoraRoutedExperts:
    device: Device
    base: RoutedExperts
    router: LoraDense
    into: Slots[RoutedExperts]
    down: Slots[RoutedExperts]

    @classmethod
    def around(cls, base: RoutedExperts, router: LoraSpec, spec: LoraSpec) -> Self:
        *into, width = spec.widths
        return cls(
            base.device,
            base,
            LoraDense.around(base.router, router, base.router.matrix.depth),
            Slots.around(base, replace(spec, widths=tuple(into)), width),
            Slots.around(base, replace(spec, widths=(width,)), into[0]),
        )

    def __call__(self, x: Tensor, routed: Tensor, step: Step) -> Tensor:
        device, spec = self.device, self.into.spec
        base, logits = (
            replace(self.base, device=device),
            replace(self.router, device=device)(routed, step),
        )
        choices, weights = route(device, base.spec, logits, step.tags)
        if not (step.has_adapters and spec.max_rank):
            return base.mix(x, choices, weights)
        groups = group(device, choices, len(base.spec.router), step.tags, spec.num_slots)
        both = (replace(each, device=device) for each in (self.into, self.down))
        return base.mix(
            x, choices, weights, [partial(e.add, step=step, groups=groups) for e in both]
        )

    def prepare(self, parts: Sequence[LoraFactors | None]) -> tuple[Tensor, Tensor]:
        into, num_into = list(parts), len(self.into.spec.widths)
        downs = slice(num_into, None, num_into + 1)
        del into[downs]
        return self.into.prepare(into), self.down.prepare(parts[downs])

    def load(self, slot: int, prepared: tuple[Tensor, Tensor] | None) -> None:
        for slots, words in zip((self.into, self.down), prepared or (None, None), strict=True):
            slots.load(slot, words)


def _padded(size: int) -> int:
    return int(size + -size % RANK_MULTIPLE.value)


def _slot_size(base: object, spec: LoraSpec, depth: int, rank: int) -> int:
    width = sum(spec.widths)
    terms = 0 if isinstance(base, RoutedExperts) else _padded(2 * width)
    return int(HEADER.value + rank * (len(spec.widths) * depth + width) + terms)
