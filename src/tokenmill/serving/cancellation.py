"""Hears of Cog's cancels and disconnects. The one module that leans on coglet's internals.

coglet starts a prediction with `asyncio.run_coroutine_threadsafe`, and cancels it by calling
`cancel()` on the future that it got. That future is done once `predict` has returned its generator,
so the call would be lost. We hand coglet a future that passes the call on.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from typing import Any

from cog import CancelationException  # type: ignore[import-untyped]

_COGLET_COROUTINE = "_ctx_wrapper"

_run_coroutine_threadsafe = asyncio.run_coroutine_threadsafe
_current: ContextVar["_ListeningFuture"] = ContextVar("tokenmill_future")


class _ListeningFuture:
    """Has the two methods that coglet calls."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop):
        self.listeners: list[Callable[[], None]] = []
        self.is_cancelled = False
        self._future: Future[Any] | None = None
        # The task starts in a copy of this thread's context.
        token = _current.set(self)
        try:
            self._future = _run_coroutine_threadsafe(coroutine, loop)
        except CancelationException:
            # A cancel that comes before coglet has stored this future is thrown into its thread.
            self.cancel()
        finally:
            _current.reset(token)

    def cancel(self) -> bool:
        self.is_cancelled = True
        for listener in self.listeners:
            listener()
        future = self._future
        return future is not None and future.cancel()

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self._future is None:
                raise CancelledError
            return self._future.result(timeout)
        except CancelationException:
            self.cancel()
            raise CancelledError from None
        finally:
            # The result's context leads back here; a cycle would keep its memory until a full GC.
            self._future = None


def install() -> None:
    """Calls from anyone but coglet pass through untouched."""

    def run(coro: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
        if getattr(coro, "__name__", None) == _COGLET_COROUTINE:
            return _ListeningFuture(coro, loop)
        return _run_coroutine_threadsafe(coro, loop)

    asyncio.run_coroutine_threadsafe = run


def on_cancel(listener: Callable[[], None]) -> bool:
    """Calls `listener`, on any thread and maybe twice, when the current prediction is cancelled.

    False if coglet did not start this prediction in the way that we know.
    """
    future = _current.get(None)
    if future is None:
        return False
    future.listeners.append(listener)
    if future.is_cancelled:
        listener()
    return True
