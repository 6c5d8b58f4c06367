"""A caller's end of one running request."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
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
    """Read it once, with `for` or `async for`. The last update has a finish reason, or an error is
    raised. Leaving the loop does not cancel the request.

    The engine never waits for the reader: updates pile up, to at most one context of tokens, and
    are joined when they are read.
    """

    def __init__(self, on_cancel: _Listener, on_end: _Listener | None = None) -> None:
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[Token] = []
        """From the prompt's second token on. Like `num_cached_tokens`, complete once a token has
        arrived, or the end with `length`."""
        self.first_token_at: float | None = None
        """A time on `time.monotonic`'s clock."""
        self._events: SimpleQueue[Update | RequestError] = SimpleQueue()
        self._on_cancel = on_cancel
        self._on_end = on_end
        self._ended = Event()
        # No lock is needed: only a coroutine that waits changes these, and it sets its future
        # before it looks for events, while a writer puts its event before it looks for futures.
        self._reader: asyncio.Future[None] | None = None
        self._end_waiters: set[asyncio.Future[None]] = set()

    @property
    def has_update(self) -> bool:
        """Whether reading would not wait."""
        return not self._events.empty() or self._ended.is_set()

    def cancel(self) -> None:
        """Frees the request's pages and wakes the reader at once. Safe anywhere, at any time."""
        self._on_cancel(self)
        _wake(self._end(Update(finish_reason="cancelled")))

    def wait_for_end(self, timeout: float) -> None:
        """Pauses a reader that wants fewer, larger updates, without delaying the last."""
        self._ended.wait(timeout)

    async def wait_for_end_async(self, timeout: float | None = None) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._end_waiters.add(waiter)
        try:
            if not self._ended.is_set():
                await asyncio.wait([waiter], timeout=timeout)
        finally:
            self._end_waiters.remove(waiter)

    def deliver(self, event: Update | RequestError) -> None:
        deliver_all([(self, event)])

    def _end(self, event: Update | RequestError) -> list[asyncio.Future[None]]:
        """Gives the futures to wake."""
        self._events.put(event)
        self._ended.set()
        return [waiter for waiter in (self._reader, *self._end_waiters.copy()) if waiter]

    async def __aiter__(self) -> AsyncIterator[Update]:
        loop, updates = asyncio.get_running_loop(), iter(self)
        while True:
            self._reader = loop.create_future()
            try:
                if not self.has_update:
                    await self._reader
                    continue  # The wake-up may be for an event that was already read.
            finally:
                self._reader = None
            update = next(updates)
            yield update
            if update.finish_reason:
                return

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


def deliver_all(events: Iterable[tuple[Generation, Update | RequestError]]) -> None:
    """Wakes each event loop once, however many of its coroutines have something to read."""
    waiters = []
    for generation, event in events:
        if generation.first_token_at is None and isinstance(event, Update) and event.tokens:
            generation.first_token_at = time.monotonic()
        if isinstance(event, Update) and not event.finish_reason:
            generation._events.put(event)
            if reader := generation._reader:
                waiters.append(reader)
            continue
        if generation._on_end:
            generation._on_end(generation)
        waiters += generation._end(event)
    _wake(waiters)


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for waiter in waiters:
        by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, its_waiters in by_loop.items():
        with suppress(RuntimeError):  # The loop is closed, and its readers are gone.
            loop.call_soon_threadsafe(_resolve, its_waiters)


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
