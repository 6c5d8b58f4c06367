"""Hands LoRA adapters to the ranks on connections of their own, so that no step waits for one."""

import itertools
import pickle
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from tokenmill.errors import Code, RequestError
from tokenmill.models.parallel.messages import Reply, portable, send
from tokenmill.models.protocol import PreparedAdapter
from tokenmill.weights.weight import Adapter


@dataclass(frozen=True)
class RemoteAdapter:
    """Stands for what the ranks have prepared. They keep that for as long as this lives."""

    number: int


class AdapterSender:
    """The server's end. `prepare` is safe on any thread."""

    def __init__(self) -> None:
        self._connections: list[Connection] = []
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._unused: deque[int] = deque()
        """The ranks hear of these with the next adapter: a finalizer must not take the lock."""

    def connect(self) -> socket.socket:
        """Gives the next rank's end."""
        ours, theirs = socket.socketpair()
        self._connections.append(Connection(ours.detach()))
        return theirs

    def prepare(self, adapter: Adapter) -> RemoteAdapter:
        remote = RemoteAdapter(next(self._numbers))
        weakref.finalize(remote, self._unused.append, remote.number)
        try:
            with self._lock:
                unused = [self._unused.popleft() for _ in range(len(self._unused))]
                self._send((remote.number, unused, replace(adapter, modules={})))
                # One at a time, since pickling holds the GIL. A view would bring all of its file.
                for name, each in adapter.modules.items():
                    self._send((name, replace(each, a=each.a.clone(), b=each.b.clone())))
                self._send(None)
                replies: list[Reply] = [each.recv() for each in self._connections]
        except (EOFError, OSError) as error:
            raise RequestError(
                Code.ENGINE_ERROR, "A tensor-parallel rank was lost. A retry elsewhere can help."
            ) from error
        for reply in replies:
            if reply.error:
                raise reply.error
        return remote

    def close(self) -> None:
        """Call this after the ranks have ended, which stops any `prepare`."""
        with self._lock:
            for connection in self._connections:
                connection.close()

    def _send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for connection in self._connections:
            connection.send_bytes(data)


def receive_adapters(
    connection: Connection,
    prepare: Callable[[Adapter], PreparedAdapter],
    prepared: dict[int, PreparedAdapter],
) -> None:
    """A rank's end. Keeps `prepared` up to date, by number, until the server leaves."""
    with suppress(EOFError, ConnectionError):
        while True:
            number, unused, adapter = connection.recv()
            for each in unused:
                prepared.pop(each, None)
            adapter = replace(adapter, modules=dict(iter(connection.recv, None)))
            reply = Reply()
            try:
                prepared[number] = prepare(adapter)
            except Exception as error:
                reply = Reply(error=portable(error, may_quote=True))
            del adapter
            send(connection, reply)
