"""Limits on the requests that have not reached the engine's queue yet."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import Request

from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.errors import Code

T = TypeVar("T")

MAX_BODY_BYTES = 64 * 2**20
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES
_SMALL_BYTES = 2**15
"""A body of this size is parsed on the event loop, and never refused for lack of room."""


@dataclass(eq=False)
class _Upload:
    limit: asyncio.Timeout
    started: float = field(default_factory=time.monotonic)
    content: bytearray = field(default_factory=bytearray)
    counted: int = 0


class Uploads:
    """The bodies that a server holds, within one budget. For one event loop."""

    def __init__(self, max_bytes: int = MAX_HELD_BYTES) -> None:
        self._max_bytes = max_bytes
        self._unfinished: set[_Upload] = set()
        self._num_bytes = 0
        self._parser = asyncio.Lock()

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts against the budget until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(None))
        try:
            await self._receive(request, upload)
            yield upload.content
        finally:
            self._num_bytes -= upload.counted
            upload.content.clear()

    async def parsed(self, parse: Callable[[bytearray], T], content: bytearray) -> T:
        if len(content) <= _SMALL_BYTES:
            return parse(content)
        # One at a time, since each would take a share of the GIL from the engine.
        async with self._parser:
            return await asyncio.to_thread(parse, content)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        try:
            async with upload.limit:
                async for chunk in request.stream():
                    upload.content += chunk
                    _check_size(len(upload.content))
                    if len(upload.content) > _SMALL_BYTES:
                        self._make_room(upload)
        except TimeoutError:
            raise _too_many_uploads() from None
        finally:
            self._unfinished.discard(upload)

    def _make_room(self, upload: _Upload) -> None:
        """Whoever has held the most for longest gives way, so a stalled upload locks out nobody."""
        if upload.limit.when() is not None:
            raise _too_many_uploads()
        self._num_bytes += len(upload.content) - upload.counted
        upload.counted = len(upload.content)
        self._unfinished.add(upload)
        while self._num_bytes > self._max_bytes:
            now = time.monotonic()
            worst = max(self._unfinished, key=lambda each: each.counted * (now - each.started))
            if worst is upload:
                raise _too_many_uploads()
            self._unfinished.remove(worst)
            self._num_bytes -= worst.counted
            worst.counted = 0
            worst.limit.reschedule(0)


def overloaded(reason: str) -> ApiError:
    return ApiError(429, f"{reason}. A retry in a moment can help.", code=Code.OVERLOADED.value)


def _too_many_uploads() -> ApiError:
    return overloaded("The server holds too many large requests")


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(
            413,
            f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB. "
            "Send images by URL, or split the request.",
            code="request_too_large",
        )
