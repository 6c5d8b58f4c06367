"""The pages of the sliding-window layers, of which a sequence holds only its latest."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from tokenmill.backends.step import PAGE_SIZE, pages_for
from tokenmill.engine.cache.pages import PagePool
from tokenmill.engine.cache.sizes import pages_in_window
from tokenmill.engine.sequence import Sequence

_PROMPT_TAIL_PAGES = 16
"""A later prompt often parts from this one within so many pages of its end."""


@dataclass(slots=True)
class _Window:
    pages: "array[int]"
    """The window's pages, by the full page's index. Those before `first` have been given up."""
    first: int
    valued: tuple[range, ...]
    """Pages that a later request is likely to go on from. The others are evicted first."""


class WindowPages:
    """A prefix can be reused where the window before its end is still cached."""

    def __init__(self, window: int, pool: PagePool) -> None:
        self.pool = pool
        self._window = window
        self._held: dict[Sequence, _Window] = {}

    def resumable(self, keys: list[bytes]) -> list[int]:
        """The numbers of leading pages from which a sequence could go on, ascending."""
        ends, last_missing = [], -1
        for index, key in enumerate(keys):
            if key not in self.pool:
                last_missing = index
            elif last_missing < self._first_page(index + 1):
                ends.append(index + 1)
        return ends

    def num_needed(self, sequence: Sequence, cached_keys: list[bytes]) -> int:
        """How many of the pool's available pages `admit` takes."""
        cached = self._find(cached_keys)
        most = min(pages_for(sequence.length) - len(cached_keys), self._num_ahead(cached))
        return most + self.pool.count_idle(cached)

    def admit(self, sequence: Sequence, cached_keys: list[bytes], num_matched: int) -> None:
        """Takes a whole window at once, so that a full pool holds newcomers back."""
        cached, num_cached = self._find(cached_keys), len(cached_keys)
        first, prompt = num_cached - len(cached), pages_for(sequence.num_prompt_tokens)
        valued = (
            range(first, num_cached),
            range(self._first_page(num_matched), num_matched),
            range(self._first_page(prompt - _PROMPT_TAIL_PAGES), prompt),
        )
        self.pool.hold(cached)
        self._held[sequence] = _Window(array("i", [0] * first + cached), first, valued)
        self.grow(
            sequence, min(sequence.length, (num_cached + self._num_ahead(cached)) * PAGE_SIZE)
        )

    def grow(self, sequence: Sequence, num_tokens: int, *, spares_others: bool = False) -> int:
        """Makes room for the first `num_tokens`, as far as it can, and says for how many."""
        pages = self._held[sequence].pages
        available = self.pool.num_available - spares_others * (len(self._held) - 1)
        for _ in range(min(pages_for(num_tokens) - len(pages), available)):
            pages.append(self.pool.allocate())
        return min(num_tokens, len(pages) * PAGE_SIZE)

    def commit(self, sequence: Sequence, first: int, end: int, keys: list[bytes]) -> None:
        """Pages `first:end` are full, and `keys` names those that may be shared."""
        held = self._held[sequence]
        for index, key in enumerate(keys, first):
            self.pool.publish(held.pages[index], key)
        for index in range(held.first, self._first_page(end)):
            is_valued = any(index in each for each in held.valued)
            self.pool.release([held.pages[index]], evict_first=not is_valued)
            held.first = index + 1

    def free(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.pool.release(held.pages[held.first :])

    def pages_of(self, sequences: Iterable[Sequence]) -> "list[array[int]]":
        held = self._held
        return [held[each].pages for each in sequences]

    def _first_page(self, num_pages: int) -> int:
        """The first page that the token after `num_pages` full ones sees."""
        return max(0, num_pages * PAGE_SIZE - self._window + 1) // PAGE_SIZE

    def _find(self, cached_keys: list[bytes]) -> list[int]:
        return self.pool.find(cached_keys[self._first_page(len(cached_keys)) :])

    def _num_ahead(self, cached: list[int]) -> int:
        return pages_in_window(self._window) + 1 - len(cached)
