"""Earlier responses and their items, in memory, for `previous_response_id` and `item_reference`."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from threading import Lock

from cachetools import LRUCache

from tokenmill.runtime.completions import Json

MAX_STORED_BYTES = 128 * 2**20


@dataclass(frozen=True, slots=True)
class History:
    """A chat's messages. Each response has all of its own, since an earlier one may go first."""

    messages: list[Json] = field(default_factory=list)
    num_bytes: int = 0

    def followed_by(self, messages: list[Json]) -> "History":
        return History(self.messages + messages, self.num_bytes + size_of(messages))


@dataclass(frozen=True, slots=True)
class _Entry:
    value: Json | None
    """A response or an item. A response that is still being written has none."""
    history: History | None
    num_bytes: int


class Store:
    """One caller's. The least recently used go first. Safe on any thread.

    Requests share what it gives, so nothing may change that.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[str, _Entry] = LRUCache(max_bytes, lambda each: each.num_bytes)
        self._lock = Lock()

    def get(self, id_: str) -> Json | None:
        with self._lock:
            entry = self._entries.get(id_)
        return entry.value if entry else None

    def history(self, response_id: str) -> History | None:
        with self._lock:
            entry = self._entries.get(response_id)
        return entry.history if entry and entry.value else None

    def begin(self, response_id: str, history: History, echo_bytes: int) -> None:
        """The input waits here for its answer, so that queued requests count towards the limit."""
        self._put({response_id: _Entry(None, history, history.num_bytes + echo_bytes)})

    def finish(self, response: Json, answer: list[Json]) -> bool:
        """False if it is not kept: it was never begun, or there was no room for it."""
        with self._lock:
            begun = self._entries.pop(response["id"], None)
        if not begun or not begun.history:
            return False
        output = list(map(_without_logprobs, response["output"]))
        entries = {item["id"]: _Entry(item, None, size_of(item)) for item in output}
        size = begun.num_bytes + size_of([answer, output, response["usage"], list(response)])
        history = begun.history.followed_by(answer)
        entries[response["id"]] = _Entry(response | {"output": output}, history, size)
        return self._put(entries)

    def delete(self, response: Json) -> None:
        with self._lock:
            for each in (response, *response["output"]):
                self._entries.pop(each["id"], None)

    def _put(self, entries: dict[str, _Entry]) -> bool:
        if sum(each.num_bytes for each in entries.values()) > self._entries.maxsize:
            return False
        with self._lock:
            self._entries.update(entries)
        return True


def stores_for(num_keys: int) -> defaultdict[str | None, Store]:
    """By caller. Each key has an equal share, so that none can push out another's responses."""
    return defaultdict(lambda: Store(MAX_STORED_BYTES // max(num_keys, 1)))


def size_of(value: object) -> int:
    """The most memory that parsed JSON takes."""
    total, pending = 0, [value]
    while pending:
        total += sys.getsizeof(each := pending.pop())
        if isinstance(each, dict):
            pending += [*each, *each.values()]
        elif isinstance(each, list):
            pending += each
    return total


def _without_logprobs(item: Json) -> Json:
    """They are many times the size of their text."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
