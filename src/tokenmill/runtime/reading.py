"""Reads a generation on an event loop or on a plain thread, so that one loop serves both."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import TypeVar

from tokenmill.engine.generation import Generation, Update

T = TypeVar("T")

_TOKENS_AT_ONCE = 64


class Reader:
    """Gives a generation's updates, and cuts up one that has grown long while nobody read."""

    def __init__(self, generation: Generation, blocks: bool) -> None:
        self.backlog: deque[Update] = deque()
        self._generation, self._blocks = generation, blocks
        self._updates, self._aupdates = iter(generation), aiter(generation)

    @property
    def is_ready(self) -> bool:
        return bool(self.backlog) or self._generation.has_update

    async def read(self) -> Update:
        if not self.backlog:
            update = next(self._updates) if self._blocks else await anext(self._aupdates)
            tokens = update.tokens
            if len(tokens) <= _TOKENS_AT_ONCE:
                return update
            starts = range(0, len(tokens), _TOKENS_AT_ONCE)
            self.backlog += (Update(tokens[i : i + _TOKENS_AT_ONCE]) for i in starts)
            self.backlog[-1].finish_reason = update.finish_reason
        if not self._blocks:
            await asyncio.sleep(0)
        return self.backlog.popleft()

    async def wait_for_end(self, seconds: float) -> None:
        if self._blocks:
            self._generation.wait_for_end(seconds)
        else:
            await self._generation.wait_for_end_async(seconds)


def finish(work: Awaitable[T]) -> T:
    """Runs, with no event loop, a coroutine that blocks wherever it could have suspended."""
    try:
        next(work.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("A blocking coroutine was suspended.")


def blocking(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """`finish` for each item."""
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())
