"""Decides which tokens each step computes."""

from collections import OrderedDict
from itertools import filterfalse

from tokenmill.engine.kv_cache import KVCacheManager
from tokenmill.engine.pacing import Budget, Pacer
from tokenmill.engine.plan import Chunk, StepPlan
from tokenmill.engine.proposer import Proposer
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.stats import EngineStats
from tokenmill.models.protocol import ModelInfo


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so none starves."""

    def __init__(self, info: ModelInfo, cache: KVCacheManager, proposer: Proposer | None) -> None:
        self.cache = cache
        self.pacer = Pacer(info)
        self.stats = EngineStats(num_pages=cache.pool.num_pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._suspects: dict[Sequence, int] = {}
        """Each runs alone until that many of its positions are computed."""
        self._limits = info.limits
        self._max_running = min(info.limits.max_sequences, info.limits.max_logit_rows)
        self._proposer = proposer if cache.can_rewind else None
        self._shortest_first = False

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self._suspects.pop(sequence, None)
        if self._proposer:
            self._proposer.forget(sequence)
        if sequence in self.running:
            self._evict(sequence)
        self.cache.finish(sequence)

    def plan(self) -> StepPlan:
        if self._suspects:
            return self._plan_suspect()
        decodes = self._decodes_with_room(list(self.running))
        budget = self.pacer.budget(has_decodes=bool(decodes))
        chunks = [self._decode_chunk(sequence, budget) for sequence in decodes[: budget.rows]]
        budget.keep_prefills_moving()
        prefills = self._prefill_chunks(self._prefills(budget), budget)
        if not prefills and self._should_draft(decodes):
            self._add_drafts(chunks, budget)
        return StepPlan(chunks + prefills, budget.work_spent, bool(prefills))

    def can_plan_ahead(self) -> bool:
        """Whether the next step can be planned well without the running step's tokens."""
        if self._suspects or self.cache.pool.num_available < len(self.running):
            return False
        decodes = [each for each in self.running if each.awaited_sample is not None]
        return not (any(each.needs_last_token for each in decodes) or self._should_draft(decodes))

    def confirm(self, sequence: Sequence, num_computed: int) -> None:
        """A step has filled the cache up to here."""
        self.cache.commit(sequence, num_computed)
        if self._suspects and num_computed >= self._suspects.get(sequence, 0):
            self._suspects.pop(sequence, None)

    def count_draft(self, chunk: Chunk, num_accepted: int) -> None:
        assert self._proposer
        self._proposer.observe(chunk.sequence, num_accepted)
        self.stats.drafted_tokens += len(chunk.draft)
        self.stats.accepted_tokens += num_accepted

    def rewind(self, sequence: Sequence, *, suspect: bool) -> None:
        """Takes back what was launched and not confirmed. A suspect next runs alone."""
        sequence.awaited_sample = None
        if suspect:
            self._suspects[sequence] = (
                sequence.num_computed + 1 if self.cache.can_rewind else sequence.length
            )
        self.cache.rewind(sequence)

    def _plan_suspect(self) -> StepPlan:
        budget = self.pacer.budget(has_decodes=False)
        return StepPlan(self._prefill_chunks([next(iter(self._suspects))], budget))

    def _decodes_with_room(self, sequences: list[Sequence]) -> list[Sequence]:
        """Gives each decode the slot for its next token, preempting the youngest if need be."""
        decodes, allocate = [], self.cache.allocate_slots
        for sequence in sequences:
            if not sequence.is_decoding or sequence.length >= sequence.max_length:
                continue
            while sequence in self.running and not allocate(sequence, sequence.length):
                self._preempt(next(reversed(self.running)))
            if sequence in self.running:
                decodes.append(sequence)
        return decodes

    def _decode_chunk(self, sequence: Sequence, budget: Budget) -> Chunk:
        start = sequence.num_launched
        budget.spend(start, 1, 1)
        return Chunk(sequence, start, start + 1, num_outputs=1)

    def _prefills(self, budget: Budget) -> list[Sequence]:
        """Sequences with tokens to prefill, newcomers included, in the order to serve them."""
        prefills = [each for each in self.running if each.num_pending and not each.is_decoding]
        room = budget.affordable(0) - sum(each.num_pending for each in prefills)
        while len(self.running) < self._max_running:
            newcomer = next(filterfalse(self.cache.awaits_prefix, self.waiting), None)
            if newcomer is None:
                break
            # Entering late is better: by then its prefix may be cached. But a short prompt
            # should not sit out the whole of a long one.
            overtakes = bool(prefills) and 2 * newcomer.num_pending < prefills[0].num_pending
            if not (room > 0 or overtakes) or not self._admit(newcomer):
                break
            prefills.append(newcomer)
            room -= newcomer.num_pending
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            prefills.sort(key=lambda each: each.num_pending)
        return prefills

    def _prefill_chunks(self, prefills: list[Sequence], budget: Budget) -> list[Chunk]:
        chunks = []
        for sequence in prefills:
            start, unscored = sequence.num_launched, sequence.unscored
            end = min(sequence.length, start + budget.affordable(start))
            first_logit = max(start, unscored.start) if unscored else sequence.length - 1
            end = min(end, first_logit + budget.logit_rows)
            if end <= start:
                break
            scored = range(first_logit, min(end, unscored.stop))
            num_outputs = int(end == sequence.length < sequence.max_length)
            chunk = Chunk(sequence, start, end, scored, num_outputs=num_outputs)
            budget.spend(start, end - start, chunk.num_samples)
            chunks.append(chunk)
        return chunks

    def _should_draft(self, decodes: list[Sequence]) -> bool:
        if not self._proposer or not 0 < len(decodes) < self._limits.free_rows:
            return False
        if not self._limits.runs_ahead:
            return True
        # A step with drafts cannot overlap the next, and every sequence pays for that.
        drafts = self._proposer.propose([each for each in decodes if not each.matcher], 4)
        return sum(map(len, drafts)) >= len(decodes)

    def _add_drafts(self, chunks: list[Chunk], budget: Budget) -> None:
        """Fills only the rows that cost next to nothing, so a large batch drafts none."""
        assert self._proposer
        spare = min(self._limits.free_rows - len(chunks), budget.rows, budget.logit_rows)
        drafts = self._proposer.propose([chunk.sequence for chunk in chunks], spare)
        for index, (chunk, draft) in enumerate(zip(chunks, drafts, strict=True)):
            sequence = chunk.sequence
            share = -(-spare // (len(chunks) - index))
            del draft[min(share, sequence.max_length - sequence.length - 1) :]
            if not draft or sequence.matcher or sequence.awaited_sample is not None:
                continue
            if self.cache.allocate_slots(sequence, sequence.length + len(draft)):
                chunk.draft = draft
                chunk.num_outputs += len(draft)
                spare -= len(draft)

    def _admit(self, sequence: Sequence) -> bool:
        if not self.cache.admit(sequence, spare_pages=len(self.running)):
            return False
        del self.waiting[sequence]
        self.running[sequence] = None
        if not sequence.has_started:
            sequence.has_started = True
            sequence.generation.num_cached_tokens = sequence.num_computed
            self.stats.prompt_tokens += sequence.num_prompt_tokens
            self.stats.cached_tokens += sequence.num_computed
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.stats.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.cache.free(sequence)
