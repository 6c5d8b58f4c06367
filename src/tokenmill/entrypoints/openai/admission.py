"""Limits on the requests that have not reached the engine's queue yet."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

from fastapi import Request

from tokenmill.entrypoints.openai.body import MAX_BODY_BYTES, parse_body
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.errors import Code

if TYPE_CHECKING:
    from tokenmill.runtime.service import Service

MAX_HELD_BYTES = 16 * MAX_BODY_BYTES
_PARSED_ON_THE_LOOP = 2**15


class Admission:
    """For one event loop."""

    def __init__(self, service: Service, max_queue: int) -> None:
        self._service = service
        self._max_queue = max_queue
        self._num_validating = 0
        self._num_bytes = 0
        self._parser = asyncio.Lock()

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[object]:
        """Within the block, the request counts as waiting. A slow upload holds only its bytes."""
        check_size(int(request.headers.get("content-length", 0)))
        content = bytearray()
        try:
            async for chunk in request.stream():
                content += chunk
                self._num_bytes += len(chunk)
                check_size(len(content))
                if self._num_bytes > MAX_HELD_BYTES:
                    raise self._overloaded("The server holds too many large requests")
            with self._place_in_queue():
                yield await self._parse(content)
        finally:
            self._num_bytes -= len(content)
            content.clear()

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        num_waiting = self._num_validating + self._service.engine.stats().num_waiting
        if num_waiting >= self._max_queue:
            raise self._overloaded(f"The queue is full, with {num_waiting} requests waiting")
        self._num_validating += 1
        try:
            yield
        finally:
            self._num_validating -= 1

    async def _parse(self, content: bytearray) -> object:
        if len(content) <= _PARSED_ON_THE_LOOP:
            return parse_body(content)
        # One at a time, since each would take a share of the GIL from the engine.
        async with self._parser:
            return await asyncio.to_thread(parse_body, content)

    def _overloaded(self, reason: str) -> ApiError:
        if self._service.telemetry:
            self._service.telemetry.count("failed", Code.OVERLOADED, None)
        return ApiError(429, f"{reason}. A retry in a moment can help.", code=Code.OVERLOADED.value)


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(
            413,
            f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB. "
            "Send images by URL, or split the request.",
            code="request_too_large",
        )
