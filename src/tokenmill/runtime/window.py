"""Runs a long series of requests a window at a time, and gives the results in order."""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from tokenmill.runtime.service import Service

T = TypeVar("T")
R = TypeVar("R")

WINDOW_BYTES = 128 * 2**20


def concurrency_of(service: Service) -> int:
    """Twice what a step holds, so that a validated request always waits for the next place."""
    return 2 * service.model_info.limits.max_sequences


def map_in_order(
    work: Callable[[T], Coroutine[Any, Any, R]],
    items: Iterable[T],
    concurrency: int,
    size_of: Callable[[T | R], int] = lambda _: 0,
    window_bytes: int = WINDOW_BYTES,
) -> Generator[R, None, None]:
    """Later items go on past a slow one, until they and their results fill the window.

    An item's exception is raised in its turn. Closing the generator cancels what still runs.
    """
    waiting = enumerate(items)
    running: dict[Future[R], tuple[int, int]] = {}
    """The index and the size of each one's item."""
    ended: SimpleQueue[Future[R]] = SimpleQueue()
    held: dict[int, Future[R]] = {}
    next_index = num_bytes = 0
    with _event_loop() as loop:
        while True:
            while len(running) < concurrency and num_bytes < window_bytes:
                if (entry := next(waiting, None)) is None:
                    break
                index, item = entry
                future = asyncio.run_coroutine_threadsafe(work(item), loop)
                running[future] = index, size_of(item)
                num_bytes += size_of(item)
                future.add_done_callback(ended.put)
            if not running:
                return
            future = ended.get()
            index, size = running.pop(future)
            held[index] = future
            if future.exception():
                waiting = enumerate(())
            else:
                num_bytes += size_of(future.result()) - size
            while next_index in held:
                result = held.pop(next_index).result()
                next_index += 1
                num_bytes -= size_of(result)
                yield result


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """On a thread of its own, since the caller's may run a loop already, as in a notebook."""
    loop = asyncio.new_event_loop()
    stop = asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop.wait())

    thread = Thread(target=run, name="tokenmill-batch", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
