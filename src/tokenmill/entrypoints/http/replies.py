"""HTTP responses whose work ends when the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenmill.entrypoints.openai.errors import ApiError, as_api_error
from tokenmill.runtime.completions import Json
from tokenmill.runtime.output_formats import to_json, to_json_in_steps

T = TypeVar("T")

_BYTES_AT_ONCE = 2**16


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    if body.keys() & {"choices", "tokens"}:
        return _LongJson(body)
    return Response(to_json(body), status, headers, "application/json")


class _LongJson(StreamingResponse):
    """Is encoded and sent a piece at a time, and the event loop serves others in between."""

    def __init__(self, body: Json) -> None:
        self._pieces = _encoded(body)
        super().__init__(self._pieces, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = [piece async for piece in self._pieces]
        self.headers["Content-Length"] = str(sum(map(len, pieces)))
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for number, piece in enumerate(pieces, 1):
            more = number < len(pieces)
            await send({"type": "http.response.body", "body": piece, "more_body": more})


async def _encoded(value: Json) -> AsyncGenerator[bytes, None]:
    piece = bytearray()
    for step in to_json_in_steps(value):
        if len(piece) > _BYTES_AT_ONCE:
            yield bytes(piece)
            piece.clear()
            await asyncio.sleep(0)
        piece += step.encode()
    yield bytes(piece)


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


async def _events(chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                if chunk["choices"] and not chunk["choices"][0]["logprobs"]:
                    yield f"data: {to_json(chunk)}\n\n".encode()
                else:
                    yield b"".join([b"data: ", *[each async for each in _encoded(chunk)], b"\n\n"])
                # Writing to a closed connection never waits, and the watcher needs its turn.
                await asyncio.sleep(0)
    except Exception as error:
        yield f"data: {to_json(as_api_error(error).body)}\n\n".encode()
    yield b"data: [DONE]\n\n"
