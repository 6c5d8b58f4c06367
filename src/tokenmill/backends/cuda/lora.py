"""A linear layer, the head and the embedding, with slots for LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.lora import BLOCK_OUTPUTS, HEADER, RANK_MULTIPLE, add_adapters
from tokenmill.backends.cuda.kernels.rowwise import downcast
from tokenmill.backends.cuda.layers import Dense, Head, TokenEmbedding
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import LoraFactors, LoraSpec

Base = TypeVar("Base", bound=Dense | Head | TokenEmbedding)


@dataclass(frozen=True, eq=False)
class Slots(Generic[Base]):
    """Slots have room for the largest rank from the start, so no adapter can fill the card."""

    device: Device
    base: Base
    spec: LoraSpec
    depth: int
    slots: Tensor
    blocks: Tensor
    no_adapter: Tensor

    @classmethod
    def around(cls, base: Base, spec: LoraSpec, depth: int) -> Self:
        device = base.device
        size = _slot_size(spec, depth, _padded(spec.max_rank))
        blocks = [
            (part, first, end)
            for part, (start, end) in enumerate(pairwise(accumulate(spec.widths, initial=0)))
            for first in range(start, end, BLOCK_OUTPUTS.value)
        ]
        slots = device.empty(spec.num_slots, size).zero_()
        table = device.upload(torch.tensor(blocks), torch.int32)
        return cls(device, base, spec, depth, slots, table, device.pinned(1).zero_())

    def prepare(self, parts: Sequence[LoraFactors | None]) -> Tensor:
        """Gives the start of a slot, in pinned memory. Smaller ranks are filled up with zeros."""
        widths, depth = list(self.spec.widths), self.depth
        rank = _padded(max((len(part.a) for part in parts if part), default=0))
        assert rank <= _padded(self.spec.max_rank)
        words = self.device.pinned(_slot_size(self.spec, depth, rank) // 2).zero_()
        words[0], words[1] = rank, any(part and part.gains is not None for part in parts)
        numbers = words.view(self.slots.dtype)[HEADER.value :]
        sizes = len(parts) * rank * depth, sum(widths) * rank, sum(widths), sum(widths)
        all_a, all_b, gains, shifts, _ = numbers.tensor_split(list(accumulate(sizes)))
        targets = zip(
            all_a.view(len(parts), rank, depth),
            *(each.split(widths) for each in (all_b.view(sum(widths), rank), gains, shifts)),
            strict=True,
        )
        for part, (a, b, gains, shifts) in zip(parts, targets, strict=True):
            if part:
                a[: len(part.a)], b[:, : len(part.a)] = part.a, part.b
            if part and part.gains is not None:
                gains[:], shifts[:] = part.gains, part.shifts
        return words

    def load(self, slot: int, prepared: Tensor | None) -> None:
        """The copy waits on the steps' own stream, behind any step in flight."""
        words = self.no_adapter if prepared is None else prepared
        with self.device.active():
            self.device.copy(self.slots[slot].view(torch.int32)[: len(words)], words)

    def _add(self, out: Tensor, x: Tensor | None, step: Step) -> Tensor:
        if step.has_adapters:
            shape, max_rank = (self.spec.widths, self.depth), _padded(self.spec.max_rank)
            add_adapters(self.device, out, x, self.slots, shape, max_rank, self.blocks, step)
        return out


class LoraDense(Slots[Dense | Head]):
    def __call__(self, x: Tensor, step: Step) -> Tensor:
        device, base, x = self.device, self.base, downcast(self.device, x)
        return base.activate(device, self._add(base.project(device, x), x, step))


class LoraTokenEmbedding(Slots[TokenEmbedding]):
    def __call__(self, step: Step) -> Tensor:
        return self._add(replace(self.base, device=self.device)(step), None, step)

    def prepare(self, parts: Sequence[LoraFactors | None]) -> Tensor:
        return super().prepare([e and e._replace(b=e.b * self.base.scale) for e in parts])


def _padded(size: int) -> int:
    return int(size + -size % RANK_MULTIPLE.value)


def _slot_size(spec: LoraSpec, depth: int, rank: int) -> int:
    width = sum(spec.widths)
    return int(HEADER.value + rank * (len(spec.widths) * depth + width) + _padded(2 * width))
