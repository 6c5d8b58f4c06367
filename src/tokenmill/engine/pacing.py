"""How much work one step may hold, and how much of each prompt that is."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.plan import Chunk
from tokenmill.engine.sequence import Sequence
from tokenmill.models.protocol import ModelInfo

_MIXED_STEP_SECONDS = 0.12
"""How long a step with both decodes and prefills should take: readers feel it as a gap."""
_PREFILL_STEP_SECONDS = 0.25
"""How long a step of prefills alone may take. Cancels, time limits and newcomers wait for it."""
_EFFICIENT_STEP = 8
"""Under this many times `free_rows`, a step spends much of its time on reading the weights."""
_LONGEST_STEP_SECONDS = 2.0
"""On a slow machine, a step of prefills alone may take up to this to be efficient."""
_FIRST_PREFILL_TOKENS = 128


@dataclass(slots=True)
class Budget:
    """What is left of one step. Work is in tokens at position 0; a later token attends to more."""

    rows: int
    logit_rows: int
    work: float
    attention_break_even: int
    min_prefill_tokens: int
    work_spent: float = 0.0

    def affordable(self, position: int) -> int:
        """How many prefill tokens from `position` on fit."""
        work = self.work - self.work_spent
        if work <= 0:
            return 0
        # Solves n * (1 + (position + n / 2) / attention_break_even) = work.
        reach = self.attention_break_even + position
        tokens = math.sqrt(reach * reach + 2 * work * self.attention_break_even) - reach
        return min(self.rows, max(int(tokens), self.min_prefill_tokens))

    def spend(self, position: int, rows: int, logit_rows: int) -> None:
        self.rows -= rows
        self.logit_rows -= logit_rows
        self.work_spent += rows * (1 + (position + rows / 2) / self.attention_break_even)

    def spend_on_decodes(self, positions: list[int]) -> None:
        """However long the decodes take, prefills get at least as much of the step."""
        count = len(positions)
        self.rows -= count
        self.logit_rows -= count
        self.work_spent += count + (sum(positions) + count / 2) / self.attention_break_even
        self.work = max(self.work, 2 * self.work_spent, 1.0)

    @contextmanager
    def halved(self) -> Iterator[None]:
        """Keeps half of what is left for later, even if the smallest chunk overdraws the other."""
        rows, logit_rows = -(-self.rows // 2), -(-self.logit_rows // 2)
        work = (self.work - self.work_spent) / 2
        self.rows -= rows
        self.logit_rows -= logit_rows
        self.work -= work
        yield
        self.rows += rows
        self.logit_rows += logit_rows
        self.work = max(self.work, self.work_spent) + work


class Chunker:
    """Cuts the prefills of one step to its budget."""

    def __init__(self, cache: KVCacheManager, budget: Budget) -> None:
        self.budget = budget
        self.chunks: dict[Sequence, Chunk] = {}
        self._cache = cache

    def extend(self, sequence: Sequence) -> bool:
        """Prefills as much more of the sequence as fits. True if that is all of it."""
        budget, launched = self.budget, sequence.num_launched
        chunk = self.chunks.get(sequence) or Chunk(sequence, launched, launched, 0)
        start, unscored, had_samples = chunk.end, sequence.unscored, chunk.num_samples
        first_logit = max(start, unscored.start) if unscored else sequence.length - 1
        last = sequence.length - bool(sequence.awaited_mask)
        most = min(last, start + budget.rows, first_logit + budget.logit_rows)
        end = self._fit(sequence, start, min(most, start + budget.affordable(start)), most)
        if end > start:
            chunk.end = end
            chunk.scored = range(max(chunk.start, unscored.start), min(end, unscored.stop))
            chunk.num_outputs = int(end == sequence.length < sequence.max_length)
            budget.spend(start, end - start, chunk.num_samples - had_samples)
            self.chunks[sequence] = chunk
        return chunk.end == last

    def _fit(self, sequence: Sequence, start: int, end: int, most: int) -> int:
        """A span that cannot be cut may overdraw the step's time, but not its rows or pages."""
        spans = sequence.span_map
        if not spans:
            return self._cache.cover(sequence, end)
        end = self._cache.cover(sequence, spans.cut(start, end, most))
        return spans.cut(start, end, end)


class Pacer:
    """Sizes steps by their measured time, and shrinks them after memory has run out."""

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._max_rows = info.limits.max_tokens
        self._seconds_per_work: float | None = None
        self._seconds_per_decode_work = 0.0
        """Far into a context this is the higher: each decode reads all of its keys and values."""

    def budget(self, has_decodes: bool) -> Budget:
        work = float(_FIRST_PREFILL_TOKENS)
        if self._seconds_per_work:
            efficient = _EFFICIENT_STEP * self._info.limits.free_rows * self._seconds_per_work
            seconds = min(max(_PREFILL_STEP_SECONDS, efficient), _LONGEST_STEP_SECONDS)
            work = (_MIXED_STEP_SECONDS if has_decodes else seconds) / self._seconds_per_work
        limits, break_even = self._info.limits, max(1, self._info.attention_break_even)
        return Budget(
            self._max_rows, limits.max_logit_rows, work, break_even, limits.min_prefill_tokens
        )

    def record(self, work: float, has_prefills: bool, seconds: float) -> None:
        limits = self._info.limits
        self._max_rows = min(self._max_rows + self._max_rows // 16 + 1, limits.max_tokens)
        # A small step takes as long as reading the weights does.
        measured = seconds / max(work, limits.free_rows)
        if has_prefills:
            self._seconds_per_work = (measured + (self._seconds_per_work or measured)) / 2
        elif work:
            self._seconds_per_decode_work = (measured + self._seconds_per_decode_work) / 2

    def decode_share(self, num_groups: int) -> float:
        """The work that each group's decodes may take of a step. Prefills get the other half."""
        rate = max(self._seconds_per_decode_work, self._seconds_per_work or 0.0) or math.inf
        return max(self._info.limits.free_rows, _MIXED_STEP_SECONDS / 2 / num_groups / rate)

    def seconds_for(self, position: int, num_tokens: int) -> float:
        """How long a prefill would take. 0 until one has been timed."""
        budget = self.budget(has_decodes=False)
        budget.spend(position, num_tokens, 0)
        return budget.work_spent * (self._seconds_per_work or 0.0)

    def shrink_below(self, rows: int) -> None:
        self._max_rows = max(1, rows // 2)
