"""A linear layer with slots for LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.grouping import group
from tokenmill.backends.cuda.kernels.lora import BLOCK_OUTPUTS, HEADER, RANK_MULTIPLE, add_adapters
from tokenmill.backends.cuda.kernels.rowwise import downcast
from tokenmill.backends.cuda.layers import Dense
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import LoraFactors, LoraSpec


@dataclass(frozen=True, slots=True, eq=False)
class LoraDense:
    """Slots have room for the largest rank from the start, so no adapter can fill the card."""

    device: Device
    base: Dense
    spec: LoraSpec
    slots: Tensor
    blocks: Tensor
    no_adapter: Tensor

    @classmethod
    def around(cls, base: Dense, spec: LoraSpec) -> Self:
        device = base.device
        size = _slot_size(spec, base.matrix.depth, _padded(spec.max_rank))
        blocks = [
            (part, first, end)
            for part, (start, end) in enumerate(pairwise(accumulate(spec.widths, initial=0)))
            for first in range(start, end, BLOCK_OUTPUTS.value)
        ]
        slots = device.empty(spec.num_slots, size).zero_()
        table = device.upload(torch.tensor(blocks), torch.int32)
        return cls(device, base, spec, slots, table, device.pinned(1).zero_())

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        device, spec = self.device, self.spec
        x = downcast(device, x)
        out = self.base.matrix.multiply(device, x, x.dtype)
        if step.has_adapters:
            if step.by_adapter is None:
                step.by_adapter = group(device, step.tags[:, :1], spec.num_slots)
            factors = (self.slots, spec.widths, _padded(spec.max_rank), self.blocks)
            add_adapters(device, out, x, *factors, step.by_adapter, step.tags)
        return self.base.activate(device, out)

    def prepare(self, parts: Sequence[LoraFactors | None]) -> Tensor:
        """Gives the start of a slot, in pinned memory. Smaller ranks are filled up with zeros."""
        spec, depth = self.spec, self.base.matrix.depth
        rank = _padded(max((len(part[0]) for part in parts if part), default=0))
        assert rank <= _padded(spec.max_rank)
        words = self.device.pinned(_slot_size(spec, depth, rank) // 2).zero_()
        words[0] = rank
        numbers = words.view(self.slots.dtype)[HEADER.value :]
        all_a, all_b = numbers.tensor_split([len(parts) * rank * depth])
        targets = zip(
            all_a.view(len(parts), rank, depth),
            all_b.view(sum(spec.widths), rank).split(list(spec.widths)),
            strict=True,
        )
        for part, (a, b) in zip(parts, targets, strict=True):
            if part:
                a[: len(part[0])], b[:, : len(part[0])] = part
        return words

    def load(self, slot: int, prepared: Tensor | None) -> None:
        """The copy waits on the steps' own stream, behind any step in flight."""
        words = self.no_adapter if prepared is None else prepared
        with self.device.active():
            self.device.copy(self.slots[slot].view(torch.int32)[: len(words)], words)


def _padded(rank: int) -> int:
    return int(rank + -rank % RANK_MULTIPLE.value)


def _slot_size(spec: LoraSpec, depth: int, rank: int) -> int:
    return int(HEADER.value + rank * (len(spec.widths) * depth + sum(spec.widths)))
