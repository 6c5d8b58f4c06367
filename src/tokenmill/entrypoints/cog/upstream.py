"""The front's calls of Cog's own server.

They speak HTTP/1.0, where a reply ends with its connection and has no framing. A stream's bytes
thus pass through unparsed, which matters in the engine's process.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import closing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenmill.entrypoints.http.replies import while_connected
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.errors import Code

_REQUEST_HEADERS = ("accept", "prefer", "traceparent", "tracestate")
_REPLY_HEADERS = ("content-type", "cache-control")


class CogReply(StreamingResponse):
    """Send it or read it. When its client leaves, Cog sees the connection close, and cancels."""

    def __init__(
        self, head: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._reader, self._writer = reader, writer
        self._old = self._new = b""
        status_line, *lines = head.decode("latin-1").strip().split("\r\n")
        fields = (line.partition(": ") for line in lines)
        headers = {name: value for name, _, value in fields if name in _REPLY_HEADERS}
        headers["X-Accel-Buffering"] = "no"  # Keeps nginx from holding events back.
        super().__init__(self._pieces(), int(status_line.split()[1]), headers)

    def replace(self, old: str, new: str) -> None:
        """Within the reply's JSON strings."""
        self._old, self._new = old.encode(), json.dumps(new)[1:-1].encode()

    async def read(self) -> bytes:
        with closing(self._writer):
            return (await self._reader.read()).replace(self._old, self._new)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._writer), suppress(ClientDisconnect, OSError):
            await while_connected(receive, self.stream_response(send))

    async def _pieces(self) -> AsyncIterator[bytes]:
        rest = b""
        while piece := await self._reader.read(2**16):
            piece = (rest + piece).replace(self._old, self._new)
            # Unless a line has ended, the last bytes may be the start of what is to be replaced.
            end = len(piece) if piece.endswith(b"\n") else max(len(piece) - len(self._old), 0)
            piece, rest = piece[:end], piece[end:]
            yield piece
        yield rest


async def ask_cog(
    address: str,
    method: str,
    path: str,
    body: object = None,
    headers: Mapping[str, str] | None = None,
) -> CogReply:
    """Returns when the reply begins. Of a caller's `headers`, only those that Cog reads go on."""
    content = b"" if body is None else json.dumps(body).encode()
    fields = {name: headers[name] for name in _REQUEST_HEADERS if headers and name in headers}
    fields |= {"content-type": "application/json", "content-length": str(len(content))}
    lines = [f"{method} {path} HTTP/1.0", *(f"{name}: {value}" for name, value in fields.items())]
    host, _, port = address.rpartition(":")
    try:
        reader, writer = await asyncio.open_connection(host, int(port))
        try:
            writer.write("\r\n".join([*lines, "", ""]).encode("latin-1") + content)
            return CogReply(await reader.readuntil(b"\r\n\r\n"), reader, writer)
        except BaseException:
            writer.close()
            raise
    except (OSError, EOFError):
        message = "Cog's server does not answer. A retry can help."
        raise ApiError(503, message, code=Code.ENGINE_ERROR.value) from None
