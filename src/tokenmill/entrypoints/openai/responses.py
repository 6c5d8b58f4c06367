"""HTTP responses whose work ends when the client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenmill.entrypoints.openai.errors import ApiError, as_api_error
from tokenmill.runtime.completions import Json

T = TypeVar("T")

# In ASCII, so that no reader takes U+2028 in an answer for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work and raises `ClientDisconnect` if the client leaves first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if limit.expired():
            raise ClientDisconnect from None
        raise


class EventStream(StreamingResponse):
    """Starlette's own may learn of a closed connection only at its next write."""

    def __init__(self, chunks: AsyncGenerator[Json, None], on_end: Callable[[], None]) -> None:
        self._events = _events(chunks)
        self._on_end = on_end
        # The second header keeps nginx from holding events back.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._events, headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._events):
                with suppress(ClientDisconnect, OSError):
                    await while_connected(receive, self.stream_response(send))
        finally:
            self._on_end()


async def _events(chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield f"data: {_encode(chunk)}\n\n"
    except Exception as error:
        yield f"data: {_encode(as_api_error(error).body)}\n\n"
    yield "data: [DONE]\n\n"
