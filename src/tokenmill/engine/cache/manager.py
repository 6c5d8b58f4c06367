"""The KV cache manager: the one object that the scheduler asks for room and for a prefix."""

from collections.abc import Iterator
from dataclasses import replace

from tokenmill.backends.step import PAGE_SIZE, Batch, CacheBudget, pages_for
from tokenmill.engine.cache.pages import PagePool
from tokenmill.engine.cache.sizes import cache_sizes
from tokenmill.engine.cache.states import StateSlots, prompt_snapshot
from tokenmill.engine.cache.windows import WindowPages
from tokenmill.engine.plan import StepPlan, page_table
from tokenmill.engine.sequence import PageKeys, Sequence, SharedPrompt
from tokenmill.models.protocol import KVCacheSpec, Model

_MIN_IDLE_STATES = 4


class KVCacheManager:
    """Opens the model's cache. Every sequence has full pages, and may have a window and a state."""

    def __init__(
        self,
        model: Model,
        num_tokens: int | None,
        *,
        prefix_cache: bool,
        prefix_cache_tokens: int | None = None,
        budget: CacheBudget | None = None,
    ) -> None:
        """Without a `budget`, the cache takes all of the memory that the model offers."""
        info = model.info
        sizes = cache_sizes(info, budget or model.cache_budget(), num_tokens, prefix_cache_tokens)
        model.open_cache(sizes.num_pages, sizes.num_window_pages, sizes.num_states)
        self.context_length = min(info.context_length, num_tokens or sizes.num_pages * PAGE_SIZE)
        self.can_branch = KVCacheSpec.STATE not in info.kv_cache_specs
        """Whether a sequence can go on from an earlier position, as drafts and prefixes need."""
        self.can_rewind = self.can_branch and not sizes.num_states
        """Whether a step that fails leaves what came before it intact."""
        self._prefix_cache = prefix_cache and self.can_branch and sizes.num_idle_pages > 0
        self._forget = model.forget

        max_idle = sizes.num_idle_pages if self._prefix_cache else sizes.num_pages
        self.pool = PagePool(sizes.num_pages, max_idle)
        self.windows: WindowPages | None = None
        if info.window and sizes.num_window_pages:
            self.windows = WindowPages(info.window, PagePool(sizes.num_window_pages, max_idle))
        self.states: StateSlots | None = None
        if sizes.num_states:
            in_proportion = sizes.num_states * max_idle // sizes.num_pages
            slots = PagePool(sizes.num_states, max(_MIN_IDLE_STATES, in_proportion))
            self.states = StateSlots(slots, saves_output=self._prefix_cache)
        self.pools = [self.pool, *(each.pool for each in (self.windows, self.states) if each)]

    @property
    def num_available(self) -> int:
        """How many sequences can each be given one more page."""
        available = self.pool.num_available
        return min(available, self.windows.pool.num_available) if self.windows else available

    def share_prompts(self, sequences: list[Sequence]) -> None:
        """Has those with the same prompt compute it once, with or without the prefix cache."""
        if len(sequences) < 2 or not self.can_branch:
            return
        groups: dict[object, list[Sequence]] = {}
        for sequence in sequences:
            request = sequence.request
            spans = tuple((span.start, span.end, span.digest) for span in request.spans)
            adapter = request.adapter and (request.adapter.digest, request.adapter.scale)
            key = (request.token_ids, spans, adapter, request.prompt_logprobs, request.cache_scope)
            groups.setdefault(key, []).append(sequence)
        for first, *others in groups.values():
            if not others:
                continue
            # Without the prefix cache, a salt keeps the pages from every other request.
            salt = 0 if self._prefix_cache else first.id + 1
            keys, length = PageKeys(first.request.token_ids, first.request, salt), first.length
            num_pages = prompt_snapshot(length) if self.states else (length - 1) // PAGE_SIZE
            shared = SharedPrompt(keys, num_pages, 1 + len(others))
            for sequence in (first, *others):
                sequence.shared_prompt = shared

    def awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether a running sequence is computing pages that this one can then share."""
        shared = sequence.shared_prompt
        return bool(
            shared and shared.leader and shared.leader.num_computed < shared.num_pages * PAGE_SIZE
        )

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return len(self._cached_keys(sequence, len(self._matching_pages(sequence)))) * PAGE_SIZE

    def admit(self, sequence: Sequence, spare_pages: int, ahead_of: Sequence | None = None) -> bool:
        """Takes pages for all its tokens, cached ones first, if that leaves `spare_pages` of each
        kind, and room for the sequence that it overtakes."""
        shared, logprobs = sequence.shared_prompt, sequence.generation.prompt_logprobs
        if shared:
            logprobs += shared.logprobs[len(logprobs) :]
        matching = self._matching_pages(sequence)
        keys = self._cached_keys(sequence, len(matching))
        cached = matching[: len(keys)]
        needed = self._needs(sequence, cached, keys, spare_pages)
        if ahead_of:
            needed = list(map(sum, zip(needed, self._needs(ahead_of, [], [], 1), strict=True)))
        if any(need > pool.num_available for need, pool in zip(needed, self.pools, strict=True)):
            return False

        if shared and len(cached) < shared.num_pages:
            shared.leader, shared.logprobs = sequence, logprobs
        self.pool.hold(cached)
        sequence.pages.extend(cached)
        sequence.num_computed = sequence.num_launched = len(cached) * PAGE_SIZE
        for part in (self.windows, self.states):
            if part:
                part.admit(sequence, keys, len(matching))
        return self._allocate_pages(sequence, sequence.length)

    def make_room(self, sequence: Sequence) -> bool:
        """Takes the least that a running sequence needs for another step, if there is that much."""
        if not self._allocate_pages(sequence, sequence.length):
            return False
        if not self.windows:
            return True
        end = sequence.num_launched + sequence.min_rows
        return self.windows.grow(sequence, end) == end

    def cover(self, sequence: Sequence, end: int) -> int:
        """How far a chunk that wants to reach `end` has room to go."""
        return self.windows.grow(sequence, end, spares_others=True) if self.windows else end

    def reserve_draft(self, sequence: Sequence, num_drafted: int) -> int:
        """Makes room for up to so many more tokens, and for taking each back. Says for how many."""
        length = sequence.length
        if not self._allocate_pages(sequence, length + num_drafted):
            return 0
        ends = range(length, self.cover(sequence, length + num_drafted))
        for end in ends:
            if self.states and not self.states.save(sequence, end):
                return end - length
        return len(ends)

    def add_to(self, batch: Batch, plan: StepPlan) -> Batch:
        """Says where the step's windows and states are. Called once, just before its launch."""
        if self.states:
            reads, writes = self.states.route(plan)
            batch = replace(batch, state_reads=reads, state_writes=writes)
        return self._with_windows(batch, plan.sequences)

    def add_to_draft(self, batch: Batch, sequences: list[Sequence]) -> Batch:
        """The same for a drafter's step, which has a row for each, inside `reserve_draft`."""
        if self.states:
            reads, writes = self.states.route_draft(sequences, batch.positions.tolist())
            batch = replace(batch, state_reads=reads, state_writes=writes)
        return self._with_windows(batch, sequences)

    def commit(self, sequence: Sequence, num_computed: int) -> None:
        """A step has filled the cache up to here."""
        first, end = sequence.num_computed // PAGE_SIZE, num_computed // PAGE_SIZE
        if first < end:
            keys = list(self._keys(sequence, first, end))
            for index, key in enumerate(keys, first):
                self.pool.publish(sequence.pages[index], key)
            if self.windows:
                self.windows.commit(sequence, first, end, keys)
        if self.states:
            self.states.commit(
                sequence,
                num_computed,
                lambda page: next(self._keys(sequence, page, page + 1), None),
            )
        sequence.num_computed = num_computed

    def rewind(self, sequence: Sequence) -> None:
        """Takes back what was launched and not committed. A `STATE` starts again from 0."""
        if not self.can_branch:
            self._forget(sequence.id)
            sequence.num_computed = 0
        sequence.num_launched = sequence.num_computed

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        del sequence.pages[:]
        for part in (self.windows, self.states):
            if part:
                part.free(sequence)
        sequence.num_computed = sequence.num_launched = 0
        self._forget(sequence.id)
        if sequence.shared_prompt and sequence.shared_prompt.leader is sequence:
            sequence.shared_prompt.leader = None

    def finish(self, sequence: Sequence) -> None:
        """The sequence has ended, and holds no pages."""
        if shared := sequence.shared_prompt:
            shared.num_sequences -= 1
            if not shared.num_sequences and not self._prefix_cache:
                for pool in self.pools:
                    pool.discard(self._keys(sequence, 0, shared.num_pages))
            sequence.shared_prompt = None

    def _with_windows(self, batch: Batch, sequences: list[Sequence]) -> Batch:
        if not self.windows:
            return batch
        table = page_table(self.windows.pages_of(sequences), batch.page_table.shape[1])
        return replace(batch, window_page_table=table)

    def _needs(
        self, sequence: Sequence, cached: list[int], keys: list[bytes], spare_pages: int
    ) -> list[int]:
        """What admitting the sequence asks of each of `pools`."""
        num_pages = pages_for(sequence.length) - len(cached) + self.pool.count_idle(cached)
        needs = [num_pages + spare_pages]
        if self.windows:
            needs.append(self.windows.num_needed(sequence, keys) + spare_pages)
        if self.states:
            needs.append(self.states.num_needed(keys))
        return needs

    def _allocate_pages(self, sequence: Sequence, num_tokens: int) -> bool:
        missing = pages_for(num_tokens) - len(sequence.pages)
        if missing > self.pool.num_available:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.allocate())
        return True

    def _matching_pages(self, sequence: Sequence) -> list[int]:
        # A position whose logits are wanted has to be computed.
        reusable = sequence.unscored.start if sequence.unscored else sequence.length - 1
        return self.pool.find(self._keys(sequence, 0, reusable // PAGE_SIZE))

    def _cached_keys(self, sequence: Sequence, num_matching: int) -> list[bytes]:
        """The keys of the longest prefix from which every kind of layer can go on."""
        keys = list(self._keys(sequence, 0, num_matching))
        ends = self.windows.resumable(keys) if self.windows else range(1, len(keys) + 1)
        for end in reversed(ends):
            if not self.states or keys[end - 1] in self.states.pool:
                return keys[:end]
        return []

    def _keys(self, sequence: Sequence, first: int, end: int) -> Iterator[bytes]:
        """The keys of pages `first:end`, as far as those may be shared."""
        keys, shared = sequence.page_keys, sequence.shared_prompt
        if not self._prefix_cache:
            keys, end = (shared.page_keys, min(end, shared.num_pages)) if shared else (keys, 0)
        return map(keys.__getitem__, range(first, end))
