"""A caller's end of one running request."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Event
from typing import Literal

from tokenmill.backends.step import Token
from tokenmill.errors import RequestError

FinishReason = Literal["eos", "length", "context", "time_limit", "cancelled"]
_Listener = Callable[["Generation"], None]


@dataclass(slots=True)
class Update:
    """New tokens. With `eos` the last is the end token, unless a completed constraint ended it."""

    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Generation:
    """Iterate it for updates, from one thread. The last has a finish reason, or an error is raised.

    The engine never waits for the reader: updates pile up, to at most one context of tokens, and
    are joined when they are read.
    """

    def __init__(self, on_cancel: _Listener, on_end: _Listener | None = None) -> None:
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[float] = []
        """Like `num_cached_tokens`, complete once the first token has arrived."""
        self.first_token_at: float | None = None
        """On `time.monotonic`'s clock."""
        self._events: SimpleQueue[Update | RequestError] = SimpleQueue()
        self._on_cancel = on_cancel
        self._on_end = on_end
        self._ended = Event()

    def cancel(self) -> None:
        """Frees the request's pages and wakes the reader at once. Safe anywhere, at any time."""
        self._on_cancel(self)
        self._events.put(Update(finish_reason="cancelled"))
        self._ended.set()

    def wait_for_end(self, timeout: float) -> None:
        """Pauses a reader that wants fewer, larger updates, without delaying the last."""
        self._ended.wait(timeout)

    def deliver(self, event: Update | RequestError) -> None:
        if self.first_token_at is None and isinstance(event, Update) and event.tokens:
            self.first_token_at = time.monotonic()
        is_last = isinstance(event, RequestError) or event.finish_reason
        if is_last and self._on_end:
            self._on_end(self)
        self._events.put(event)
        if is_last:
            self._ended.set()

    def __iter__(self) -> Iterator[Update]:
        joined = Update()
        while True:
            event = self._events.get()
            if isinstance(event, RequestError):
                if joined.tokens:
                    yield joined
                raise event
            joined.tokens += event.tokens
            joined.finish_reason = event.finish_reason
            if event.finish_reason:
                yield joined
                return
            if self._events.empty():
                yield joined
                joined = Update()
