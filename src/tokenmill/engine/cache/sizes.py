"""Divides the cache's memory among full pages, window pages and recurrent states."""

from dataclasses import dataclass, replace

from tokenmill.backends.step import PAGE_SIZE, CacheBudget, pages_for
from tokenmill.errors import SetupError
from tokenmill.models.protocol import ModelInfo

_MIN_STATES = 2
"""One for a sequence to write, and a snapshot for it to start from."""
_STATES_PER_SEQUENCE = 4
_MIN_IDLE_TOKENS = 65_536
_PAGES_PER_WINDOW_PAGE = 8
"""Where every layer has a window, a full page costs nothing and only counts tokens."""


@dataclass(frozen=True, slots=True)
class CacheSizes:
    num_pages: int
    num_window_pages: int | None
    """None where windows keep every page, under the numbers of the full ones."""
    num_states: int
    num_idle_pages: int
    """The most that the prefix cache keeps."""


def pages_in_window(window: int) -> int:
    """The most pages that a window touches."""
    return pages_for(window - 1) + 1


def cache_sizes(
    info: ModelInfo, budget: CacheBudget, num_tokens: int | None, num_idle_tokens: int | None
) -> CacheSizes:
    """`num_tokens` and `num_idle_tokens` are the operator's settings. Raises `SetupError`."""
    wanted = None if num_tokens is None else pages_for(num_tokens)
    num_states = _num_states(info, budget, wanted)
    num_bytes = max(0, budget.num_bytes - num_states * budget.state_bytes)
    affordable, num_window_pages = _divide(info, budget, num_bytes, wanted)
    if wanted is None and affordable < 1:
        raise SetupError(
            "No memory is left for the KV cache once the model is loaded. "
            "Set TOKENMILL_QUANTIZE=int8, or use a smaller model or more memory."
        )
    if wanted is not None and wanted > affordable:
        raise SetupError(
            f"TOKENMILL_KV_CACHE_TOKENS is {num_tokens}, but the memory that is free for the "
            f"cache holds {affordable * PAGE_SIZE} tokens. Lower it, or leave it unset."
        )
    num_pages = wanted or min(affordable, _most_pages(info))

    num_idle = num_pages
    if num_idle_tokens is not None:
        num_idle = num_idle_tokens // PAGE_SIZE
    elif info.limits.has_lazy_pages and wanted is None:
        # Unasked, old prompts should leave most of the host's memory alone.
        num_idle = max(affordable // 2, pages_for(_MIN_IDLE_TOKENS))
    return CacheSizes(num_pages, num_window_pages, num_states, min(num_idle, num_pages))


def share_memory(served: CacheBudget, draft: CacheBudget) -> tuple[CacheBudget, CacheBudget]:
    """Divides the free memory, which both models have counted, so that they hold as many tokens."""
    num_bytes = min(served.num_bytes, draft.num_bytes)
    ours, theirs = (each.page_bytes + each.window_page_bytes for each in (served, draft))
    for_draft = num_bytes * theirs // max(1, ours + theirs)
    return replace(served, num_bytes=num_bytes - for_draft), replace(draft, num_bytes=for_draft)


def _most_pages(info: ModelInfo) -> int:
    return info.limits.max_sequences * pages_for(info.context_length)


def _num_states(info: ModelInfo, budget: CacheBudget, wanted_pages: int | None) -> int:
    """States get half of the memory, or all that a fixed number of pages leaves."""
    if not budget.state_bytes:
        return 0
    room = budget.num_bytes // 2
    if wanted_pages is not None:
        room = budget.num_bytes - wanted_pages * (budget.page_bytes + budget.window_page_bytes)
    most = _STATES_PER_SEQUENCE * info.limits.max_sequences
    return max(_MIN_STATES, min(most, room // budget.state_bytes))


def _divide(
    info: ModelInfo, budget: CacheBudget, num_bytes: int, wanted: int | None
) -> tuple[int, int | None]:
    """The full pages that fit, and the window pages beside them."""
    full_bytes, window_bytes = budget.page_bytes, budget.window_page_bytes
    equal = num_bytes // max(1, full_bytes + window_bytes)
    if not (info.window and window_bytes and info.window < info.context_length):
        return equal, None
    context = pages_for(info.context_length)
    window, step = pages_in_window(info.window), pages_for(info.limits.max_tokens)
    least = min(window + step + 1, context)
    if min(equal, wanted or equal) < least:
        return equal, None

    # Short sequences need as many of one kind as of the other. More than a window for each
    # sequence, and as much again for the prefix cache, would not be used.
    most = 2 * info.limits.max_sequences * window + 2 * step
    num_window_pages = min(equal, most, wanted or _most_pages(info))
    # Windows give up some room to serve the whole context, and all they can to meet the setting.
    floor = least if wanted else max(least, 3 * num_window_pages // 4)
    left = (num_bytes - (wanted or context) * full_bytes) // window_bytes
    num_window_pages = max(floor, min(num_window_pages, left))
    if not full_bytes:
        return max(wanted or context, _PAGES_PER_WINDOW_PAGE * equal), num_window_pages
    return (num_bytes - num_window_pages * window_bytes) // full_bytes, num_window_pages
