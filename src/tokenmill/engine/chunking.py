"""Cuts the prefills of one step to its budget."""

from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.pacing import Budget
from tokenmill.engine.plan import Chunk
from tokenmill.engine.sequence import Sequence


class Chunker:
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
