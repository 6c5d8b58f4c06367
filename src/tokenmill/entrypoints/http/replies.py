"""HTTP responses whose work ends when the client leaves."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenmill.entrypoints.http.failures import is_anthropics, log_failure
from tokenmill.entrypoints.openai.errors import ApiError, as_api_error
from tokenmill.runtime.completions import Json
from tokenmill.runtime.output_formats import to_json, to_json_in_steps

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 5.0
"""No stream is silent for twice as long."""
_BYTES_AT_ONCE = 2**16


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    if body.keys() & {"choices", "tokens", "output"}:
        return _LongJson(body)
    return Response(to_json(body), status, headers, "application/json")


def json_in_pieces(steps: Iterator[str]) -> Response:
    """A long one is written as the client reads it, and so is never held whole."""
    pieces = _joined(steps)
    if len(first := next(pieces)) <= _BYTES_AT_ONCE:
        return Response(first, media_type="application/json")
    return StreamingResponse(_in_turn(chain([first], pieces)), media_type="application/json")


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


def _encoded(value: Json) -> AsyncGenerator[bytes, None]:
    return _in_turn(_joined(to_json_in_steps(value)))


def _joined(steps: Iterable[str]) -> Iterator[bytes]:
    """Only the last piece may be short."""
    piece = bytearray()
    for step in steps:
        if len(piece) > _BYTES_AT_ONCE:
            yield bytes(piece)
            piece.clear()
        piece += step.encode()
    yield bytes(piece)


async def _in_turn(pieces: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    for number, piece in enumerate(pieces):
        if number:
            await asyncio.sleep(0)
        yield piece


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

    def __init__(
        self,
        events: AsyncGenerator[Json, None],
        on_end: Callable[[], None],
        failure: Callable[[ApiError], Iterable[Json]] = lambda error: [error.body],
    ) -> None:
        """`failure` gives the events that end the stream after an error."""
        self._events, self._on_end, self._failure = events, on_end, failure
        self._is_silent = True
        # The second header keeps nginx from holding events back.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__((), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._events):
                with suppress(ClientDisconnect, OSError):
                    await while_connected(receive, self._send_all(scope, send))
        finally:
            self._on_end()

    async def _send_all(self, scope: Scope, send: Send) -> None:
        async def write(piece: bytes) -> None:
            self._is_silent = False
            await send({"type": "http.response.body", "body": piece, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinging = asyncio.create_task(self._keep_alive(scope, write))
        try:
            async with aclosing(self._pieces(scope)) as pieces:
                async for piece in pieces:
                    await write(piece)
                    # Writing to a closed connection never waits, and the watcher needs its turn.
                    await asyncio.sleep(0)
        finally:
            pinging.cancel()
        await send({"type": "http.response.body", "body": last_line(scope)})

    async def _pieces(self, scope: Scope) -> AsyncGenerator[bytes, None]:
        try:
            async for event in self._events:
                if _is_short(event):
                    yield framed(event)
                else:
                    yield framed(event, b"".join([each async for each in _encoded(event)]))
        except Exception as error:
            log_failure(scope, refusal := as_api_error(error))
            yield b"".join(map(framed, self._failure(refusal)))

    async def _keep_alive(self, scope: Scope, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Proxies and clients give up on a stream that says nothing while a long prompt is read."""
        ping = framed({"type": "ping"}) if is_anthropics(scope) else b": keep-alive\n\n"
        with suppress(OSError):
            while True:
                self._is_silent = True
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if self._is_silent:
                    await write(ping)


def framed(event: Json, encoded: bytes | None = None) -> bytes:
    """A chat's chunks have no type, and so no name."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return b"%sdata: %s\n\n" % (name.encode(), encoded or to_json(event).encode())


def last_line(scope: Scope) -> bytes:
    return b"" if is_anthropics(scope) else b"data: [DONE]\n\n"


def _is_short(event: Json) -> bool:
    """Whether it is a piece of text with no log probabilities."""
    if choices := event.get("choices"):
        return not choices[0]["logprobs"]
    return "delta" in event and not event.get("logprobs")
