"""Serves an ASGI application from a thread of the engine's process."""

import asyncio
import logging
import resource
import socket
import time
from contextlib import suppress
from functools import cache
from threading import Thread

import h11
from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tokenmill.entrypoints.http.sockets import BACKLOG, url_of

PATIENCE_SECONDS = 15.0
"""A client that owes a request must finish it, or send `_LEAST_BYTES`, in each such period."""
_LEAST_BYTES = 2**15
_UNREAD_PERIODS = 4
_OPEN_FILES = 65536
# Longer than clients and load balancers keep an idle connection, so that none is closed just as
# it is used again.
_KEEP_ALIVE_SECONDS = 75


class HttpServer:
    """Answers on `listener` once it is made. All servers of a process share one event loop."""

    def __init__(self, listener: socket.socket, app: ASGIApp) -> None:
        self.url, self.port = url_of(listener), listener.getsockname()[1]
        config = Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        self._state, self._loop = ServerState(), _event_loop()
        listening = self._loop.create_server(
            lambda: _Connection(config, self._state, {}), sock=listener, backlog=BACKLOG
        )
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()

    def stop_listening(self) -> None:
        """Open responses go on."""

        async def stop() -> None:
            self._server.close()
            for connection in list(self._state.connections):
                if not connection.transport.is_closing():
                    connection.shutdown()

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()

    def close(self, grace_seconds: float = 2.0) -> None:
        """Lets open responses end within the grace period, and cuts off those that are left."""
        self.stop_listening()
        deadline = time.monotonic() + grace_seconds
        while self._state.connections and time.monotonic() < deadline:
            time.sleep(0.01)
        # This ends their tasks as a client's leaving does.
        for connection in list(self._state.connections):
            self._loop.call_soon_threadsafe(connection.transport.abort)


class _Connection(H11Protocol):
    """uvicorn times only the silence between requests. This also times requests and replies."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._received = self._unread = self._unread_periods = 0
        self._has_owed = True
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        self._has_owed &= self._owes()

    def resume_writing(self) -> None:
        self._unread = 0
        super().resume_writing()

    def _owes(self) -> bool:
        """Whether it is the client's turn to send, and the keep-alive timer does not run."""
        is_mid_request = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_mid_request and not self.flow.read_paused and not self.timeout_keep_alive_task

    def _check(self) -> None:
        unread = self.transport.get_write_buffer_size()
        self._unread_periods = self._unread_periods + 1 if 0 < self._unread <= unread else 0
        is_slow = self._has_owed and self._owes() and self._received < _LEAST_BYTES
        if is_slow or self._unread_periods >= _UNREAD_PERIODS:
            self.transport.abort()
            return
        self._has_owed, self._received, self._unread = self._owes(), 0, unread
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._check)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # The usual soft limit of 1024 open files is less than a full queue takes.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    # Its warnings are about malformed requests, with which anyone could fill the log.
    uvicorn_log = logging.getLogger("uvicorn.error")
    uvicorn_log.setLevel(logging.ERROR)
    uvicorn_log.parent = logging.getLogger(__name__)
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="tokenmill-http", daemon=True).start()
    return loop
