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


@dataclass(frozen=True, slots=True)
class Reply:
    value: Any = None
    error: Exception | None = None
    num_exchanges: int = 0
    """Ranks are still in step after a failure if they agree on this."""


def send(connection: Connection, message: Assignment | Call | Reply) -> None:
    # `Connection.send` would pass tensors through shared memory, which containers keep small.
    connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
