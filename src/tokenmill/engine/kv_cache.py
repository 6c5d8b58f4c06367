"""The KV cache manager: the one object that the scheduler asks for room and for a prefix."""

from tokenmill.backends.step import PAGE_SIZE, pages_for
from tokenmill.engine.pages import PagePool
from tokenmill.engine.sequence import Sequence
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

    def admit(self, sequence: Sequence, spare_pages: int) -> bool:
        """Takes pages for all its tokens, cached ones first, if that leaves `spare_pages`."""
        cached = self._cached_pages(sequence)
        needed = pages_for(sequence.length) - len(cached) + self.pool.count_idle(cached)
        if needed + spare_pages > self.pool.num_available:
            return False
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
        if self._prefix_cache:
            for index in range(sequence.num_computed // PAGE_SIZE, num_computed // PAGE_SIZE):
                self.pool.publish(sequence.pages[index], sequence.page_keys[index])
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

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        if not self._prefix_cache:
            return []
        # A position whose logits are wanted has to be computed.
        reusable = sequence.unscored.start if sequence.unscored else sequence.length - 1
        return self.pool.find(sequence.page_keys[index] for index in range(reusable // PAGE_SIZE))


def _pool_size(model: Model, wanted_tokens: int | None) -> int:
    affordable = model.affordable_pages()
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
