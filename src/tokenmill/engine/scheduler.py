"""Decides which tokens each step computes, and who holds which pages."""

from collections import OrderedDict
from collections.abc import Callable

from tokenmill.backends.step import PAGE_SIZE, pages_for
from tokenmill.engine.pacing import Budget, Pacer
from tokenmill.engine.pages import PagePool
from tokenmill.engine.plan import Chunk, StepPlan
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.stats import EngineStats
from tokenmill.models.protocol import ModelInfo


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so none starves."""

    def __init__(
        self,
        info: ModelInfo,
        pool: PagePool,
        forget: Callable[[int], None],
        *,
        prefix_cache: bool,
        speculation: bool,
    ) -> None:
        self.pool = pool
        self.pacer = Pacer(info)
        self.stats = EngineStats(num_pages=pool.num_pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._suspects: dict[Sequence, int] = {}
        """Each runs alone until that many of its positions are computed."""
        self._limits = info.limits
        self._max_running = min(info.limits.max_sequences, info.limits.max_logit_rows)
        self._is_paged = info.paged
        self._forget = forget
        self._prefix_cache = prefix_cache and info.paged
        self._speculation = speculation and info.paged
        self._shortest_first = False

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self._suspects.pop(sequence, None)
        if sequence in self.running:
            self._evict(sequence)

    def plan(self) -> StepPlan:
        if self._suspects:
            return self._plan_suspect()
        streams = self._streams_with_room(list(self.running))
        budget = self.pacer.budget(has_streams=bool(streams))
        chunks = [self._stream_chunk(sequence, budget) for sequence in streams[: budget.rows]]
        budget.keep_prompts_moving()
        prompts = self._prompt_chunks(self._prompts(budget), budget)
        if not prompts and self._should_draft(streams):
            self._add_drafts(chunks, budget)
        return StepPlan(chunks + prompts, budget.work_spent, bool(prompts))

    def can_plan_ahead(self) -> bool:
        """Whether the next step can be planned well without the running step's tokens."""
        if self._suspects or self.pool.num_available < len(self.running):
            return False
        streams = [each for each in self.running if each.awaited_draw is not None]
        return not (any(each.needs_last_token for each in streams) or self._should_draft(streams))

    def confirm(self, sequence: Sequence, num_computed: int) -> None:
        """A step has filled the cache up to here."""
        if self._prefix_cache:
            for index in range(sequence.num_computed // PAGE_SIZE, num_computed // PAGE_SIZE):
                self.pool.publish(sequence.pages[index], sequence.page_keys[index])
        sequence.num_computed = num_computed
        if self._suspects and num_computed >= self._suspects.get(sequence, 0):
            self._suspects.pop(sequence, None)

    def rewind(self, sequence: Sequence, *, suspect: bool) -> None:
        """Takes back what was launched and not confirmed. A suspect next runs alone."""
        sequence.awaited_draw = None
        if suspect:
            self._suspects[sequence] = (
                sequence.num_computed + 1 if self._is_paged else sequence.length
            )
        if not self._is_paged:
            self._forget(sequence.id)
            sequence.num_computed = 0
        sequence.num_launched = sequence.num_computed

    def _plan_suspect(self) -> StepPlan:
        budget = self.pacer.budget(has_streams=False)
        return StepPlan(self._prompt_chunks([next(iter(self._suspects))], budget))

    def _streams_with_room(self, sequences: list[Sequence]) -> list[Sequence]:
        """Gives each stream the page for its next token, preempting the youngest if need be."""
        streams = []
        for sequence in sequences:
            if not sequence.is_streaming or sequence.length >= sequence.max_length:
                continue
            while sequence in self.running and not self._grow(sequence, sequence.length):
                self._preempt(next(reversed(self.running)))
            if sequence in self.running:
                streams.append(sequence)
        return streams

    def _stream_chunk(self, sequence: Sequence, budget: Budget) -> Chunk:
        start = sequence.num_launched
        budget.spend(start, 1, 1)
        return Chunk(sequence, start, start + 1, num_outputs=1)

    def _prompts(self, budget: Budget) -> list[Sequence]:
        """Sequences with tokens to catch up on, newcomers included, in the order to serve them."""
        prompts = [each for each in self.running if each.num_pending and not each.is_streaming]
        room = budget.affordable(0) - sum(each.num_pending for each in prompts)
        while self.waiting and len(self.running) < self._max_running:
            newcomer = next(iter(self.waiting))
            # Entering late is better: by then its prefix may be cached. But a short prompt
            # should not sit out the whole of a long one.
            overtakes = bool(prompts) and 2 * newcomer.num_pending < prompts[0].num_pending
            if not (room > 0 or overtakes) or not self._admit(newcomer):
                break
            prompts.append(newcomer)
            room -= newcomer.num_pending
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            prompts.sort(key=lambda each: each.num_pending)
        return prompts

    def _prompt_chunks(self, prompts: list[Sequence], budget: Budget) -> list[Chunk]:
        chunks = []
        for sequence in prompts:
            start, unscored = sequence.num_launched, sequence.unscored
            end = min(sequence.length, start + budget.affordable(start))
            first_logit = max(start, unscored.start) if unscored else sequence.length - 1
            end = min(end, first_logit + budget.logit_rows)
            if end <= start:
                break
            scored = range(first_logit, min(end, unscored.stop))
            chunk = Chunk(sequence, start, end, scored, num_outputs=int(end == sequence.length))
            budget.spend(start, end - start, chunk.num_draws)
            chunks.append(chunk)
        return chunks

    def _should_draft(self, streams: list[Sequence]) -> bool:
        if not self._speculation or not 0 < len(streams) < self._limits.free_rows:
            return False
        if not self._limits.runs_ahead:
            return True
        # A step with drafts cannot overlap the next, and every stream pays for that.
        guesses = sum(len(each.drafter.propose(4)) for each in streams if not each.matcher)
        return guesses >= len(streams)

    def _add_drafts(self, chunks: list[Chunk], budget: Budget) -> None:
        """Fills only the rows that cost next to nothing, so a large batch drafts none."""
        spare = min(self._limits.free_rows - len(chunks), budget.rows, budget.logit_rows)
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            share = -(-spare // (len(chunks) - index))
            limit = min(share, sequence.max_length - sequence.length - 1)
            if limit <= 0 or sequence.matcher or sequence.awaited_draw is not None:
                continue
            draft = sequence.drafter.propose(limit)
            if draft and self._grow(sequence, sequence.length + len(draft)):
                chunk.draft = draft
                chunk.num_outputs += len(draft)
                spare -= len(draft)

    def _admit(self, sequence: Sequence) -> bool:
        """Takes pages for all its tokens at once, and leaves each running sequence one."""
        cached = self._cached_pages(sequence)
        needed = pages_for(sequence.length) - len(cached) + self.pool.count_idle(cached)
        if needed + len(self.running) > self.pool.num_available:
            return False
        del self.waiting[sequence]
        self.running[sequence] = None
        self.pool.hold(cached)
        sequence.pages.extend(cached)
        self._grow(sequence, sequence.length)
        sequence.num_computed = sequence.num_launched = len(cached) * PAGE_SIZE
        if not sequence.has_started:
            sequence.has_started = True
            sequence.generation.num_cached_tokens = sequence.num_computed
            self.stats.prompt_tokens += sequence.num_prompt_tokens
            self.stats.cached_tokens += sequence.num_computed
        return True

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        if not self._prefix_cache:
            return []
        # A position whose logits are wanted has to be computed.
        reusable = sequence.unscored.start if sequence.unscored else sequence.length - 1
        return self.pool.find(sequence.page_keys[index] for index in range(reusable // PAGE_SIZE))

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        missing = pages_for(num_tokens) - len(sequence.pages)
        if missing <= 0:
            return True
        if missing > self.pool.num_available:
            return False
        sequence.pages.extend(self.pool.allocate() for _ in range(missing))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.stats.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pool.release(sequence.pages)
        del sequence.pages[:]
        sequence.num_computed = sequence.num_launched = 0
        self._forget(sequence.id)
