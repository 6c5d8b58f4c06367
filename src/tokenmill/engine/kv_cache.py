"""The KV cache manager: the one object that the scheduler asks for room and for a prefix."""

from collections.abc import Iterator

from tokenmill.backends.step import PAGE_SIZE, pages_for
from tokenmill.engine.pages import PagePool
from tokenmill.engine.prefix import PageKeys
from tokenmill.engine.sequence import Sequence, SharedPrompt
from tokenmill.errors import SetupError
from tokenmill.models.protocol import KVCacheSpec, Model

_MIN_IDLE_TOKENS = 4096
_WEIGHTS_PER_IDLE_NUMBER = 5


class KVCacheManager:
    """Opens the model's cache. Its layers share one page table, so a window keeps every page."""

    def __init__(self, model: Model, num_tokens: int | None, *, prefix_cache: bool) -> None:
        info, num_pages = model.info, _pool_size(model, num_tokens)
        model.open_cache(num_pages)
        self.context_length = min(info.context_length, num_tokens or num_pages * PAGE_SIZE)
        self.can_rewind = KVCacheSpec.STATE not in info.kv_cache_specs
        """Whether a sequence can go on from an earlier position, as drafts and prefixes need."""
        self._prefix_cache = prefix_cache and self.can_rewind
        self._forget = model.forget

        # Unasked, the prefix cache should not fill the host's memory with old prompts.
        caps_idle_pages = info.limits.has_lazy_pages and num_tokens is None
        in_proportion = info.weights_in_kv_tokens // _WEIGHTS_PER_IDLE_NUMBER
        idle_tokens = min(self.context_length, max(_MIN_IDLE_TOKENS, in_proportion))
        self.pool = PagePool(num_pages, pages_for(idle_tokens) if caps_idle_pages else None)

    def share_prompts(self, sequences: list[Sequence]) -> None:
        """Has those with the same prompt compute it once, with or without the prefix cache."""
        if len(sequences) < 2 or not self.can_rewind:
            return
        groups: dict[object, list[Sequence]] = {}
        for sequence in sequences:
            request = sequence.request
            spans = tuple((span.start, span.end, span.digest) for span in request.spans)
            key = (request.token_ids, spans, request.prompt_logprobs)
            groups.setdefault(key, []).append(sequence)
        for first, *others in groups.values():
            if not others:
                continue
            # Without the prefix cache, a salt keeps the pages from every other request.
            salt = 0 if self._prefix_cache else first.id + 1
            keys = PageKeys(first.request.token_ids, first.request.spans, salt)
            shared = SharedPrompt(keys, (first.length - 1) // PAGE_SIZE, 1 + len(others))
            for sequence in (first, *others):
                sequence.shared_prompt = shared

    def awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether a running sequence is computing pages that this one can then share."""
        shared = sequence.shared_prompt
        return bool(
            shared and shared.leader and shared.leader.num_computed < shared.num_pages * PAGE_SIZE
        )

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return len(self._cached_pages(sequence)) * PAGE_SIZE

    def admit(self, sequence: Sequence, spare_pages: int) -> bool:
        """Takes pages for all its tokens, cached ones first, if that leaves `spare_pages`."""
        shared, logprobs = sequence.shared_prompt, sequence.generation.prompt_logprobs
        if shared:
            logprobs += shared.logprobs[len(logprobs) :]
        cached = self._cached_pages(sequence)
        needed = pages_for(sequence.length) - len(cached) + self.pool.count_idle(cached)
        if needed + spare_pages > self.pool.num_available:
            return False
        if shared and len(cached) < shared.num_pages:
            shared.leader, shared.logprobs = sequence, logprobs
        self.pool.hold(cached)
        sequence.pages.extend(cached)
        sequence.num_computed = sequence.num_launched = len(cached) * PAGE_SIZE
        return self.allocate_slots(sequence, sequence.length)

    def allocate_slots(self, sequence: Sequence, num_tokens: int) -> bool:
        """Makes room for the sequence's first `num_tokens`, if the pool has it."""
        missing = pages_for(num_tokens) - len(sequence.pages)
        if missing > self.pool.num_available:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.allocate())
        return True

    def commit(self, sequence: Sequence, num_computed: int) -> None:
        """A step has filled the cache up to here."""
        first, end = sequence.num_computed // PAGE_SIZE, num_computed // PAGE_SIZE
        if first < end:
            for index, key in enumerate(self._keys(sequence, first, end), first):
                self.pool.publish(sequence.pages[index], key)
        sequence.num_computed = num_computed

    def rewind(self, sequence: Sequence) -> None:
        """Takes back what was launched and not committed. A state starts again from position 0."""
        if not self.can_rewind:
            self._forget(sequence.id)
            sequence.num_computed = 0
        sequence.num_launched = sequence.num_computed

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        del sequence.pages[:]
        sequence.num_computed = sequence.num_launched = 0
        self._forget(sequence.id)
        if sequence.shared_prompt and sequence.shared_prompt.leader is sequence:
            sequence.shared_prompt.leader = None

    def finish(self, sequence: Sequence) -> None:
        """The sequence has ended, and holds no pages."""
        if shared := sequence.shared_prompt:
            shared.num_sequences -= 1
            if not shared.num_sequences and not self._prefix_cache:
                self.pool.discard(self._keys(sequence, 0, shared.num_pages))
            sequence.shared_prompt = None

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        # A position whose logits are wanted has to be computed.
        reusable = sequence.unscored.start if sequence.unscored else sequence.length - 1
        return self.pool.find(self._keys(sequence, 0, reusable // PAGE_SIZE))

    def _keys(self, sequence: Sequence, first: int, end: int) -> Iterator[bytes]:
        """The keys of pages `first:end`, as far as those may be shared."""
        keys, shared = sequence.page_keys, sequence.shared_prompt
        if not self._prefix_cache:
            keys, end = (shared.page_keys, min(end, shared.num_pages)) if shared else (keys, 0)
        return map(keys.__getitem__, range(first, end))


def _pool_size(model: Model, wanted_tokens: int | None) -> int:
    affordable = (
        model.affordable_pages()
        if hasattr(model, "affordable_pages")
        else model.cache_budget().num_pages
    )
    if wanted_tokens is None:
        if affordable < 1:
            raise SetupError(
                "No memory is left for the KV cache once the model is loaded. "
                "Set TOKENMILL_QUANTIZE=int8, or use a smaller model or more memory."
            )
        info = model.info
        return min(affordable, info.limits.max_sequences * pages_for(info.context_length))
    if pages_for(wanted_tokens) > affordable:
        raise SetupError(
            f"TOKENMILL_KV_CACHE_TOKENS is {wanted_tokens}, but the memory that is free for the "
            f"cache holds {affordable * PAGE_SIZE} tokens. Lower it, or leave it unset."
        )
    return pages_for(wanted_tokens)
