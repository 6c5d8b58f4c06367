"""Hears of Cog's cancels and disconnects. This leans on coglet's internals.

coglet starts a prediction with `asyncio.run_coroutine_threadsafe`, and cancels it by calling
`cancel()` on the future that it got. That future is done once `predict` has returned its generator,
so the call would be lost. We hand coglet a future that passes the call on.

Until coglet has that future, it cancels by throwing an exception into its own thread. That lands
anywhere: it fails the prediction with an empty message, or leaves held a lock that the event loop
needs. We keep the thread's identity from coglet, so nothing is thrown, and early_cancels.py sends
that cancel again.
"""

import asyncio
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

_COGLET_COROUTINE = "_ctx_wrapper"
_NO_THREAD = 1  # not 0, which Python gives a thread that is about to start

_run_coroutine_threadsafe = asyncio.run_coroutine_threadsafe
_get_ident = threading.get_ident
_current: ContextVar["_ListeningFuture"] = ContextVar("tokenmill_future")


class _ListeningFuture:
    """Stands in for a future, with the two methods that coglet calls."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop):
        self.listeners: list[Callable[[], None]] = []
        self.is_cancelled = False
        # The task starts in a copy of this thread's context.
        token = _current.set(self)
        try:
            self._future: Future[Any] | None = _run_coroutine_threadsafe(coroutine, loop)
        finally:
            _current.reset(token)

    def cancel(self) -> bool:
        self.is_cancelled = True
        for listener in self.listeners:
            listener()
        # The real future is left alone. Cancelled, it would drop a task that has not begun, or a
        # generator on its way to coglet, and nothing would count that prediction.
        return True

    def result(self, timeout: float | None = None) -> Any:
        assert self._future is not None, "coglet asks once"
        try:
            return self._future.result(timeout)
        finally:
            # The result's context leads back here; a cycle would keep its memory until a full GC.
            self._future = None


def install() -> None:
    """Replaces the two functions for coglet. Calls from anyone else pass through untouched."""

    def run(coro: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
        if getattr(coro, "__name__", None) == _COGLET_COROUTINE:
            return _ListeningFuture(coro, loop)
        return _run_coroutine_threadsafe(coro, loop)

    def get_ident() -> int:
        has_python_caller = sys._getframe().f_back is not None
        return _get_ident() if has_python_caller else _NO_THREAD

    asyncio.run_coroutine_threadsafe = run
    threading.get_ident = get_ident


def on_cancel(listener: Callable[[], None]) -> bool:
    """When the current prediction is cancelled, calls `listener`, on any thread and maybe twice,
    and cancels the current task if it still runs.

    False if coglet did not start this prediction in the way that we know.
    """
    future = _current.get(None)
    if future is None:
        return False
    # A weak reference, for the reason given in `result`.
    loop, task = asyncio.get_running_loop(), weakref.ref(asyncio.current_task())

    def cancel() -> None:
        listener()
        if running := task():
            loop.call_soon_threadsafe(running.cancel)

    future.listeners.append(cancel)
    if future.is_cancelled:
        cancel()
    return True
