"""The slots of the recurrent layers: one for each running sequence, and snapshots."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.step import NO_SLOT, PAGE_SIZE, Ints
from tokenmill.engine.cache.pages import PagePool
from tokenmill.engine.plan import StepPlan
from tokenmill.engine.sequence import Sequence

_REWRITTEN_TOKENS = 16
"""The next turn may lack this much of a prompt's end, such as the opening of the thinking."""
_QUESTION_TOKENS = 256
"""Another question about the same long text parts from it within about this much of its end."""
_MIN_SAVED_PAGES = 3
"""A snapshot that would save fewer is not worth a slot."""


def prompt_snapshot(num_prompt_tokens: int) -> int:
    """After how many pages a prompt's state is saved."""
    return max(0, num_prompt_tokens - _REWRITTEN_TOKENS) // PAGE_SIZE


@dataclass(slots=True)
class _States:
    slot: int
    """The sequence's own. It has the latest state, unless `saved` does."""
    saved: dict[int, int]
    """From a number of tokens to the slot that has, or will get, the state after them."""
    wanted: set[int]
    """Where in the prompt to take snapshots."""
    output_key: bytes | None = None
    """Names the output's latest snapshot, which the next one replaces."""


class StateSlots:
    """A state is of use only at the exact length at which it was saved.

    So snapshots are taken where a later prompt is likely to go on: shortly before the prompt's end,
    at the output's last full page, and where the prompt parted from an earlier one. Each has the
    key of the page that it ends, and is taken only if a slot is to be had.
    """

    def __init__(self, pool: PagePool, *, saves_output: bool) -> None:
        self.pool = pool
        self._saves_output = saves_output
        self._held: dict[Sequence, _States] = {}

    def num_needed(self, cached_keys: list[bytes]) -> int:
        """How many of the pool's available slots `admit` takes."""
        return 1 + self.pool.count_idle(self.pool.find(cached_keys[-1:]))

    def admit(self, sequence: Sequence, cached_keys: list[bytes], num_matched: int) -> None:
        snapshot, num_cached = self.pool.find(cached_keys[-1:]), len(cached_keys)
        self.pool.hold(snapshot)
        saved = {num_cached * PAGE_SIZE: snapshot[0]} if snapshot else {}
        ends = set()
        if self._saves_output or sequence.shared_prompt:
            ends.add(prompt_snapshot(sequence.num_prompt_tokens))
        if num_matched - num_cached >= _MIN_SAVED_PAGES:
            ends.add(num_matched)
        text = (sequence.num_prompt_tokens - _QUESTION_TOKENS) // PAGE_SIZE
        if self._saves_output and (text - num_cached) * PAGE_SIZE >= 2 * _QUESTION_TOKENS:
            ends.add(text)
        wanted = {each * PAGE_SIZE for each in ends}
        self._held[sequence] = _States(self.pool.allocate(), saved, wanted)

    def save(self, sequence: Sequence, num_tokens: int) -> bool:
        """Has the state after `num_tokens` written to a slot of its own, if there is one."""
        saved = self._held[sequence].saved
        if num_tokens not in saved and self.pool.num_available:
            saved[num_tokens] = self.pool.allocate()
        return num_tokens in saved

    def route(self, plan: StepPlan) -> tuple[Ints, Ints]:
        """The step's `state_reads` and `state_writes`."""
        reads: list[int] = []
        writes: list[int] = []
        for sequence in plan.decodes:
            held, start = self._held[sequence], sequence.num_launched
            if held.saved or not (start + 1) % PAGE_SIZE:
                self._route(sequence, start, start + 1, reads, writes)
            else:
                reads.append(held.slot)
                writes.append(held.slot)
        for chunk in plan.chunks:
            self._route(chunk.sequence, chunk.start, chunk.start + chunk.num_rows, reads, writes)
        return np.array(reads, np.int32), np.array(writes, np.int32)

    def route_draft(self, sequences: list[Sequence], positions: list[int]) -> tuple[Ints, Ints]:
        """A drafter writes only to the slots that were saved for verifying its draft."""
        rows = list(zip(map(self._held.__getitem__, sequences), positions, strict=True))
        reads = [held.saved.get(position, held.slot) for held, position in rows]
        writes = [held.saved[position + 1] for held, position in rows]
        return np.array(reads, np.int32), np.array(writes, np.int32)

    def commit(
        self, sequence: Sequence, num_computed: int, key_at: Callable[[int], bytes | None]
    ) -> None:
        """Publishes the new snapshots, and gives up the states that have been passed."""
        held, replaced = self._held[sequence], []
        for end, slot in held.saved.items():
            is_new = sequence.num_computed < end <= num_computed and not end % PAGE_SIZE
            if is_new and (key := key_at(end // PAGE_SIZE - 1)):
                self.pool.publish(slot, key)
                if end >= sequence.num_prompt_tokens:
                    replaced += [held.output_key] if held.output_key else []
                    held.output_key = key
        self.pool.release([held.saved.pop(end) for end in list(held.saved) if end < num_computed])
        self.pool.discard(replaced)

    def free(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.pool.release([held.slot, *held.saved.values()])

    def _route(
        self, sequence: Sequence, start: int, end: int, reads: list[int], writes: list[int]
    ) -> None:
        held = self._held[sequence]
        saved, passed = held.saved, min(start - 1, sequence.num_computed)
        # Those beyond the end are a rejected draft's. A step that still reads one of the others
        # precedes any that writes to it again.
        self.pool.release([saved.pop(each) for each in list(saved) if not passed < each <= end])
        for each in held.wanted:
            if start < each <= end:
                self.save(sequence, each)
        if self._saves_output and end >= sequence.num_prompt_tokens and not end % PAGE_SIZE:
            self.save(sequence, end)

        reads.append(saved.get(start, held.slot if start else NO_SLOT))
        own = [NO_SLOT] * (end - start - 1) + [held.slot]
        for each, slot in saved.items():
            if start < each <= end:
                own[each - start - 1] = slot
        writes += own
