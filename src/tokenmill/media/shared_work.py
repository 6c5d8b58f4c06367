"""Costly work that callers share: done once for each key, on a few threads, and remembered."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from cachetools import LRUCache

from tokenmill.backends.machine import return_freed_memory
from tokenmill.errors import Code, RequestError, as_request_error

POLL_SECONDS = 0.05
"""How soon a waiting caller notices that it was cancelled."""

_NICENESS = 2
"""Running streams get 60% of a core that both want. Any more, and pictures starve."""


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Result = TypeVar("Result", bound=_Sized)

CheckWanted = Callable[[], None]
"""A job calls this between its parts, and it raises once nobody waits for the result."""
Work = Callable[[CheckWanted], Result]


@dataclass(slots=True)
class _Job(Generic[Result]):
    outcome: Future[None] = field(default_factory=Future)
    results: list[Result] = field(default_factory=list)
    """The last caller empties this, since the thread may hold the job for a while longer."""
    num_waiting: int = 0


class SharedWork(Generic[Result]):
    """Jobs start in the order of asking. The results used last are kept, up to `max_bytes`."""

    def __init__(self, name: str, num_threads: int, max_bytes: int) -> None:
        self._threads = background_threads(name, num_threads)
        self._lock = threading.Lock()
        self._jobs: dict[bytes, _Job[Result]] = {}
        self._results: LRUCache[bytes, Result] = LRUCache(max_bytes, lambda result: result.nbytes)
        self._num_unfinished = 0
        self._is_closed = False

    def peek(self, key: bytes) -> Result | None:
        with self._lock:
            return self._results.get(key)

    def get(self, key: bytes, work: Work[Result], cancelled: Callable[[], bool]) -> Result:
        """Raises what `work` raises, or `CancelledError`. A failure is not remembered."""
        with self._lock:
            if (result := self._results.get(key)) is not None:
                return result
            self._require_open()
            job = self._jobs.get(key)
            if job is None:
                job = _Job()
                self._threads.submit(self._run, key, job, work)
                self._jobs[key] = job
                self._num_unfinished += 1
            job.num_waiting += 1
        try:
            while not cancelled():
                if wait([job.outcome], POLL_SECONDS).done:
                    job.outcome.result()
                    return job.results[0]
            raise CancelledError
        finally:
            with self._lock:
                job.num_waiting -= 1
                if job.num_waiting == 0:
                    self._jobs.pop(key).results.clear()

    def close(self) -> None:
        """Fails every job at its next part, and returns when the threads have ended."""
        with self._lock:
            self._is_closed = True
        self._threads.shutdown()

    def _run(self, key: bytes, job: _Job[Result], work: Work[Result]) -> None:
        def stop_if_unwanted() -> None:
            with self._lock:
                self._require_open()
                if job.num_waiting == 0:
                    raise CancelledError

        try:
            stop_if_unwanted()
            result = work(stop_if_unwanted)
        except BaseException as error:
            job.outcome.set_exception(_without_locals(error))
        else:
            with self._lock, suppress(ValueError):  # It is larger than the whole cache.
                self._results[key] = result
            job.results.append(result)
            del result
            job.outcome.set_result(None)
        with self._lock:
            self._num_unfinished -= 1
            is_idle = self._num_unfinished == 0
        if is_idle:
            return_freed_memory()

    def _require_open(self) -> None:
        if self._is_closed:
            raise RequestError(Code.ENGINE_ERROR, "The server is shutting down. A retry can help.")


def background_threads(name: str, count: int) -> ThreadPoolExecutor:
    """Gives a pool whose threads start when first needed, and let running streams go first."""
    return ThreadPoolExecutor(count, name, initializer=_give_way_to_streams)


@contextmanager
def coding_faults(doing: str) -> Iterator[None]:
    """Gives a fault of ours its code."""
    try:
        yield
    except (CancelledError, RequestError):
        raise
    except Exception as error:
        raise as_request_error(error, doing) from error


def _without_locals(error: BaseException) -> BaseException:
    """A traceback would keep pixels and activations alive for as long as the error lives."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error


def _give_way_to_streams() -> None:
    """On Linux a priority belongs to one thread, and to those it starts, such as torch's."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(_NICENESS)
