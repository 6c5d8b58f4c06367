"""A pool of KV pages or of state slots, and the prefix cache that lives in its idle ones."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is free, held by one or more sequences, or idle: unheld, but found by its key."""

    def __init__(self, num_pages: int, max_idle: int) -> None:
        self.num_pages = num_pages
        self._max_idle = max_idle
        self._num_touched = 0
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self._holders)

    def allocate(self) -> int:
        """Prefers a page that was used before, since an untouched one costs no memory yet."""
        if self._free:
            page = self._free.pop()
        elif self._num_touched < self.num_pages:
            page = self._num_touched
            self._num_touched += 1
        else:
            page = self._evict()
        self._holders[page] = 1
        return page

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the leading keys that are cached."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Makes a full page findable. Of two with the same content, one that is held stays."""
        if key in self._page_of:
            self.discard([key])
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def discard(self, keys: Iterable[bytes]) -> None:
        """Frees the idle pages that have these keys."""
        for key in keys:
            page = self._page_of.get(key)
            if page is not None and page in self._idle:
                del self._idle[page], self._page_of[key], self._key_of[page]
                self._free.append(page)

    def release(self, pages: Iterable[int], *, evict_first: bool = False) -> None:
        # Last page first, so that a prefix is evicted from its end and the rest stays of use.
        for page in reversed(list(pages)):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
                self._idle.move_to_end(page, last=not evict_first)
            else:
                self._free.append(page)
        while len(self._idle) > self._max_idle:
            self._free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
