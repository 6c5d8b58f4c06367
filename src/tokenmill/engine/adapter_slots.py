"""Gives LoRA adapters the model's slots, and holds back the sequences whose adapter has none."""

from dataclasses import dataclass, field, replace
from itertools import count
from operator import attrgetter

import numpy as np

from tokenmill.backends.step import NO_SLOT, Batch
from tokenmill.engine.plan import StepPlan
from tokenmill.engine.sequence import Sequence
from tokenmill.models.protocol import Model


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    digest: bytes | None = None
    is_loaded: bool = False
    users: set[Sequence] = field(default_factory=set)
    last_used: int = 0


class AdapterSlots:
    """Stands before the scheduler's queue. A sequence that passes keeps its slot until it ends.

    For each adapter that waits, one slot takes no new sequences, and so runs empty. Slots go to
    adapters in the order in which they began to wait, so none starves, and meanwhile requests for
    the other slots and for the base model pass.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._slots = [_Slot(index) for index in range(model.info.num_adapter_slots)]
        self._slot_of: dict[Sequence, _Slot] = {}
        self._waiting: dict[bytes, dict[Sequence, None]] = {}
        self._closing: list[_Slot] = []
        self._clock = count(1)

    @property
    def num_in_use(self) -> int:
        return sum(bool(slot.users) for slot in self._slots)

    def add(self, sequence: Sequence) -> list[Sequence]:
        """Gives the sequences that may now be scheduled."""
        adapter = sequence.request.adapter
        if adapter is None:
            return [sequence]
        self._waiting.setdefault(adapter.digest, {})[sequence] = None
        return self._assign()

    def remove(self, sequence: Sequence) -> list[Sequence]:
        """Gives the sequences that may now be scheduled."""
        adapter = sequence.request.adapter
        if adapter is None:
            return []
        if slot := self._slot_of.pop(sequence, None):
            slot.users.remove(sequence)
            slot.last_used = next(self._clock)
        elif (others := self._waiting.get(adapter.digest)) is not None:
            others.pop(sequence, None)
            if not others:
                del self._waiting[adapter.digest]
        return self._assign()

    def add_to(self, batch: Batch, plan: StepPlan) -> Batch:
        """Loads the adapters that the step is the first to use. A fault in that is the step's."""
        if not self._slot_of:
            return batch
        slots, scales = [NO_SLOT] * len(plan), [0.0] * len(plan)
        for index, sequence in enumerate(plan.sequences):
            if adapter := sequence.request.adapter:
                slot = self._slot_of[sequence]
                if not slot.is_loaded:
                    self._model.load_adapter(slot.index, adapter.prepared)
                    slot.is_loaded = True
                slots[index], scales[index] = slot.index, adapter.scale
        if max(slots) == NO_SLOT:
            return batch
        return replace(
            batch,
            adapter_slots=np.array(slots, np.int32),
            adapter_scales=np.array(scales, np.float32),
        )

    def _assign(self) -> list[Sequence]:
        ready: list[Sequence] = []
        num_without_slot = 0
        for digest in list(self._waiting):
            slot = next((each for each in self._slots if each.digest == digest), None)
            if slot is None:
                empty = [each for each in self._slots if not each.users]
                if not empty:
                    num_without_slot += 1
                    continue
                slot = min(empty, key=attrgetter("last_used"))
                slot.digest, slot.is_loaded = digest, False
            elif slot in self._closing[:num_without_slot]:
                continue  # It would hold up an adapter that has waited longer.
            if slot in self._closing:
                self._closing.remove(slot)
            for sequence in self._waiting.pop(digest):
                slot.users.add(sequence)
                self._slot_of[sequence] = slot
                ready.append(sequence)
        others = [each for each in self._slots if each not in self._closing]
        others.sort(key=lambda each: len(each.users))
        self._closing = (self._closing + others)[:num_without_slot]
        return ready
