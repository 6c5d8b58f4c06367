"""Decides which tokens each step computes."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count, filterfalse
from operator import attrgetter

from tokenmill.backends.step import PAGE_SIZE, pages_for
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.pacing import Budget, Chunker, Pacer
from tokenmill.engine.plan import Chunk, StepPlan
from tokenmill.engine.request_queue import LARGE_GROUP, RequestQueue
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.speculator import Proposer, Speculator
from tokenmill.models.protocol import ModelInfo

_SHORT_PROMPT_TOKENS = 256
_LONG_PROMPT_TOKENS = 512
_SEQUENCES_PER_SHORT = 8
"""One sequence in this many is always open to short prompts, whatever the long ones hold."""

_ARRIVAL = attrgetter("arrival")


@dataclass(slots=True)
class EngineStats:
    """The engine's gauges, and its counts since it started."""

    num_waiting: int = 0
    num_running: int = 0
    num_pages: int = 0
    num_pages_in_use: int = 0
    """Held by requests. Pages that only the prefix cache keeps are given up on demand."""
    num_window_pages_in_use: int = 0
    num_states_in_use: int = 0
    num_adapter_slots_in_use: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of `prompt_tokens` that came from the prefix cache."""
    output_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """Decodes come first in a step. Of the rest, up to half goes to prompts that are much shorter
    than the oldest, and all else is first come, first served. The running sequence that arrived
    first is never preempted. So short requests start at once, and none starves.

    A group that holds much of the engine gives places, pages and rows to those that hold less.
    """

    def __init__(self, info: ModelInfo, cache: KVCacheManager, proposer: Proposer | None) -> None:
        self.cache = cache
        self.pacer = Pacer(info)
        self.stats = EngineStats(num_pages=cache.pool.num_pages)
        self.waiting = RequestQueue(lambda each: each.length - cache.num_cached_tokens(each))
        self.running: dict[Sequence, None] = {}
        self._group_sizes: Counter[Hashable] = Counter()
        """How many sequences of each group run."""
        self._alone: dict[Sequence, int] = {}
        """Each runs alone until that many of its positions are computed: it is suspected of a
        fault, or its image finds no room beside others."""
        self._max_running = min(info.limits.max_sequences, info.limits.max_logit_rows)
        self._speculator = (
            Speculator(proposer, info.limits, cache) if proposer and cache.can_branch else None
        )
        self._short: set[Sequence] = set()
        """Those that `_admit_short` let in. With them, more may run than one step holds."""
        self._max_short = max(1, self._max_running // _SEQUENCES_PER_SHORT)
        self._watermark = min(pages_for(_SHORT_PROMPT_TOKENS), cache.pool.num_pages // 16)
        """Pages that other prompts leave, so that a short one seldom has to preempt."""
        self._must_preempt = False
        self._turns = count(1)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        self._alone.pop(sequence, None)
        if self._speculator:
            self._speculator.forget(sequence)
        if sequence in self.running:
            self._evict(sequence)
        self.cache.finish(sequence)

    def plan(self, is_ahead: bool) -> StepPlan:
        """`is_ahead`: the last step's tokens are not read yet, which `can_plan_ahead` allowed."""
        if alone := self._next_alone():
            return self._plan_alone(alone)
        decodes, prefills = self._runnable(is_ahead)
        budget = self.pacer.budget(has_decodes=bool(decodes))
        if not decodes and self._is_short_among_others(prefills):
            budget.work /= 2  # It has waited for one step, and its first token waits for this one.
        if 1 < len(self._group_sizes) < len(decodes):
            decodes = self._share_rows(decodes, budget)
        del decodes[budget.rows :]
        budget.spend_on_decodes([each.num_launched for each in decodes])
        chunks: list[Chunk] = []
        if prefills or self.waiting:
            chunker = Chunker(self.cache, budget)
            with budget.halved():
                self._prefill_shortest(chunker, prefills)
            self._prefill_oldest(chunker, prefills)
            chunks = list(chunker.chunks.values())
        plan = StepPlan(decodes, chunks, budget.work_spent, bool(chunks))
        if not plan and not is_ahead and self._next_alone():
            return self.plan(is_ahead)
        if self._speculator and not chunks and not is_ahead:
            self._speculator.add_drafts(plan, budget)
        return plan

    def can_plan_ahead(self, last: StepPlan) -> bool:
        """Whether the next step can be planned well without the tokens of `last`."""
        # A sequence cannot be preempted while a step of it is running.
        may_preempt = self._must_preempt or self.cache.num_available < len(self.running)
        if self._alone or may_preempt or any(chunk.draft for chunk in last.chunks):
            return False
        if last.has_prefills or not self._speculator:
            return True
        return not self._speculator.expects_drafts([s for s in last.decodes if not s.is_finished])

    def confirm(self, sequence: Sequence, num_computed: int) -> None:
        """A step has filled the cache up to here."""
        self.cache.commit(sequence, num_computed)
        if self._alone and num_computed >= self._alone.get(sequence, 0):
            self._alone.pop(sequence, None)

    def record(self, plan: StepPlan, seconds: float) -> None:
        """A step has taken this long, and its tokens have been applied."""
        self.pacer.record(plan.work, plan.has_prefills, seconds)
        if self._speculator and not plan.has_prefills and plan.work:
            self._speculator.record(plan, seconds)

    def count_draft(self, chunk: Chunk, num_accepted: int) -> None:
        assert self._speculator
        self._speculator.proposer.observe(chunk.sequence, num_accepted)
        self.stats.drafted_tokens += len(chunk.draft)
        self.stats.accepted_tokens += num_accepted

    def rewind(self, sequence: Sequence, *, suspect: bool) -> None:
        """Takes back what was launched and not confirmed. A suspect next runs alone."""
        sequence.awaited_sample = None
        if suspect:
            self._alone[sequence] = (
                sequence.num_computed + 1 if self.cache.can_rewind else sequence.length
            )
        self.cache.rewind(sequence)
        if self.cache.states and sequence in self.running:
            self._preempt(sequence)  # The step may have changed its state in place.

    def _next_alone(self) -> Sequence | None:
        return next((each for each in self._alone if each.can_be_sampled), None)

    def _plan_alone(self, sequence: Sequence) -> StepPlan:
        while not (
            (sequence in self.running or self._admit(sequence, spare_pages=0))
            and self.cache.make_room(sequence)
        ):
            self._preempt(max(self.running.keys() - {sequence}, key=_ARRIVAL))
        chunker = Chunker(self.cache, self.pacer.budget(has_decodes=False))
        chunker.budget.rows = max(chunker.budget.rows, sequence.min_rows)
        chunker.extend(sequence)
        return StepPlan([], list(chunker.chunks.values()))

    def _runnable(self, is_ahead: bool) -> tuple[list[Sequence], list[Sequence]]:
        """The decodes and the prefills among the running sequences: at most one step's worth."""
        decodes, prefills = [], []
        for sequence in self.running:
            start = sequence.num_launched
            length = len(sequence.tokens) + (sequence.awaited_sample is not None)
            if start == length - 1 and start >= sequence.num_prompt_tokens:
                if length < sequence.max_length and (
                    not sequence.matcher or sequence.can_be_sampled
                ):
                    decodes.append(sequence)
            elif start < length:
                prefills.append(sequence)

        preemptions = self.stats.preemptions
        for sequence in [each for each in decodes if not each.num_launched % PAGE_SIZE]:
            self._make_room(sequence, may_preempt=True)
        self._must_preempt = False
        for sequence in prefills:
            self._make_room(sequence, may_preempt=not is_ahead)
        prefills += self._admit_beside_hog(may_preempt=not is_ahead)
        prefills += self._admit_short(may_preempt=not is_ahead)
        excess = len(decodes) + len(prefills) - self._max_running
        if excess <= 0 and self.stats.preemptions == preemptions:
            return decodes, prefills

        decodes = [each for each in decodes if each in self.running]
        prefills = [each for each in prefills if each in self.running]
        left_out = self._left_out(decodes, prefills)
        return [s for s in decodes if s not in left_out], [s for s in prefills if s not in left_out]

    def _left_out(self, decodes: list[Sequence], prefills: list[Sequence]) -> set[Sequence]:
        """Sequences take turns to miss a step. A first token is spared that where possible."""
        excess = max(0, len(decodes) + len(prefills) - self._max_running)
        among = decodes if len(decodes) > excess else decodes + prefills
        left_out = sorted(among, key=attrgetter("last_left_out"))[:excess]
        for sequence in left_out:
            sequence.last_left_out = next(self._turns)
        return set(left_out)

    def _make_room(self, sequence: Sequence, may_preempt: bool) -> None:
        """Gives a sequence the room to go on, preempting the youngest if need be."""
        while sequence in self.running and not self.cache.make_room(sequence):
            if not may_preempt:
                self._must_preempt = True
                return
            self._preempt(self._youngest_of_hog() or max(self.running, key=_ARRIVAL))

    def _youngest_of_hog(self) -> Sequence | None:
        """A hog is a large group, or one with several sequences and most of those that run."""
        if len(self._group_sizes) == len(self.running):
            return None
        [(hog, size)] = self._group_sizes.most_common(1)
        if size <= min(LARGE_GROUP, len(self.running) // 2):
            return None
        return max((each for each in self.running if each.group == hog), key=_ARRIVAL)

    def _admit_beside_hog(self, may_preempt: bool) -> list[Sequence]:
        """Lets in those whose groups run fewer sequences than a hog, at its cost if need be."""
        admitted: list[Sequence] = []
        sizes = self._group_sizes
        while self.waiting and (youngest := self._youngest_of_hog()):
            poorer = (s for s in self.waiting if sizes[s.group] + 1 < sizes[youngest.group])
            if not (sequence := next(filterfalse(self.cache.awaits_prefix, poorer), None)):
                break
            if self._admit_in_turn(sequence, sequence):
                admitted.append(sequence)
            elif may_preempt:
                self._preempt(youngest)
            else:
                self._must_preempt = True
                break
            self.waiting.send_back(youngest.group)
        return admitted

    def _share_rows(self, decodes: list[Sequence], budget: Budget) -> list[Sequence]:
        """Keeps a step short for the others: a group's sequences take turns in its share of it."""
        share, reach = self.pacer.decode_share(len(self._group_sizes)), budget.attention_break_even
        most_work = 1 + max(each.num_launched for each in decodes) / reach
        if max(self._group_sizes.values()) * most_work <= share:
            return decodes
        spent = dict.fromkeys(self._group_sizes, 0.0)
        kept = []
        for sequence in sorted(decodes, key=attrgetter("last_left_out"), reverse=True):
            if spent[sequence.group] < share:
                spent[sequence.group] += 1 + sequence.num_launched / reach
                kept.append(sequence)
                sequence.last_left_out = -next(self._turns)  # It is the next to be left out.
        return kept

    def _admit_short(self, may_preempt: bool) -> list[Sequence]:
        """Lets short prompts in beside long ones, even if those hold every place or every page."""
        admitted: list[Sequence] = []
        while self.waiting and len(self._short) < self._max_short:
            sequence = self._shortest_waiting(_SHORT_PROMPT_TOKENS + 1)
            if not sequence:
                break
            long = max(filter(self._is_long, self.running), key=_ARRIVAL, default=None)
            head = next(iter(self.waiting))
            # A long prompt that waits for an older sequence loses little to a short one.
            if not long and not (self._is_long(head) and self._runs_older_than(head)):
                break
            if self._admit(sequence, spare_pages=len(self.running)):
                self._short.add(sequence)
                admitted.append(sequence)
                continue
            if not (long and self._runs_older_than(long)) or sequence.length > _SHORT_PROMPT_TOKENS:
                break
            if not may_preempt:
                self._must_preempt = True
                break
            self._preempt(long)
        return admitted

    def _is_short_among_others(self, prefills: list[Sequence]) -> bool:
        if any(each.num_prompt_tokens <= _SHORT_PROMPT_TOKENS for each in prefills) or (
            self._shortest_waiting(_SHORT_PROMPT_TOKENS + 1)
        ):
            return len(self._group_sizes.keys() | self.waiting.groups) > 1
        return False

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.num_prompt_tokens > _LONG_PROMPT_TOKENS and sequence not in self._short

    def _runs_older_than(self, sequence: Sequence) -> bool:
        return any(each.arrival < sequence.arrival for each in self.running)

    def _shortest_waiting(self, below: int, but: Sequence | None = None) -> Sequence | None:
        for size, sequence in self.waiting.shortest_first():
            if size >= below:
                break
            if sequence is not but and not self.cache.awaits_prefix(sequence):
                return sequence
        return None

    def _prefill_shortest(self, chunker: Chunker, prefills: list[Sequence]) -> None:
        """Prompts of like length do not overtake each other: each would only end later."""
        head = next(iter(self.waiting), None)
        oldest = min([*prefills, head] if head else prefills, key=_ARRIVAL)
        limit = oldest.num_prompt_tokens // 2
        queue = [each for each in prefills if each is not oldest and each.num_pending < limit]
        queue.sort(key=attrgetter("num_pending"), reverse=True)
        while chunker.budget.affordable(0):
            newcomer = self._shortest_waiting(queue[-1].num_pending if queue else limit, oldest)
            if newcomer and self._admit_in_turn(newcomer, next(iter(self.waiting))):
                prefills.append(newcomer)
                queue.append(newcomer)
            if not queue or not chunker.extend(queue.pop()):
                break

    def _prefill_oldest(self, chunker: Chunker, prefills: list[Sequence]) -> None:
        """Admits a prompt only when there is time for it: by then its prefix may be cached."""
        queue = sorted(prefills, key=_ARRIVAL, reverse=True)
        while chunker.budget.affordable(0):
            head = next(filterfalse(self.cache.awaits_prefix, self.waiting), None)
            is_next = head and not (queue and queue[-1].arrival < head.arrival)
            if head and is_next and self._admit_in_turn(head, head):
                queue.append(head)
                prefills.append(head)
            if not queue or not chunker.extend(queue.pop()):
                break
        oldest = min(prefills, key=_ARRIVAL, default=None)
        if oldest and oldest not in chunker.chunks and oldest.min_rows > 1:
            self._alone[oldest] = oldest.num_launched + 1

    def _admit_in_turn(self, sequence: Sequence, head: Sequence) -> bool:
        """Leaves each running sequence a page, and room for the queue's `head` if it overtakes."""
        overtakes = sequence is not head
        # A preempted head may hide an older sequence, for which no room would be left.
        if len(self.running) + overtakes >= self._max_running or (overtakes and head.has_started):
            return False
        spare = len(self.running) + self._watermark if self.running or overtakes else 0
        return self._admit(sequence, spare, head if overtakes else None)

    def _admit(
        self, sequence: Sequence, spare_pages: int, ahead_of: Sequence | None = None
    ) -> bool:
        if not self.cache.admit(sequence, spare_pages, ahead_of):
            return False
        self.waiting.discard(sequence)
        self.running[sequence] = None
        self._group_sizes[sequence.group] += 1
        if not sequence.has_started:
            sequence.has_started = True
            sequence.generation.num_cached_tokens = sequence.num_computed
            self.stats.prompt_tokens += sequence.num_prompt_tokens
            self.stats.cached_tokens += sequence.num_computed
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting.prepend(sequence)
        self.stats.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._group_sizes[sequence.group] -= 1
        if not self._group_sizes[sequence.group]:
            del self._group_sizes[sequence.group]
        self._short.discard(sequence)
        self.cache.free(sequence)
