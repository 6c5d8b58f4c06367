"""What passes between the server and its ranks, over socket pairs that only they hold."""

import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tokenmill.models.options import ModelOptions

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Assignment:
    """The first message to a rank, which answers with its `ModelInfo`."""

    folder: Path
    options: ModelOptions
    rank: int
    port: int
    listener_fd: int | None
    """The first rank hosts the rendezvous, on a socket that the server has bound."""


@dataclass(frozen=True, slots=True)
class Call:
    method: str
    arguments: tuple[Any, ...] = ()
    wants_reply: bool = True


@dataclass(frozen=True, slots=True)
class Reply:
    value: Any = None
    error: Exception | None = None
    progress: tuple[int, int] = (0, 0)
    """Forward passes queued, and exchanges made from Python. Ranks that are in step agree on both.

    The second alone would not do: it stands still while exchanges are replayed from a CUDA graph.
    """


def send(connection: Connection, message: Assignment | Call | Reply) -> None:
    # `Connection.send` would pass tensors through shared memory, which containers keep small.
    connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
