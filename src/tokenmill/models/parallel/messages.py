"""What passes between the server and its ranks, over socket pairs that only they hold."""

import pickle
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tokenmill.errors import DeviceLostError, RequestError, SetupError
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
    adapters_fd: int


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


def portable(error: Exception, may_quote: bool) -> Exception:
    """An exception that is sure to pickle. A step's own message might hold a caller's text."""
    if isinstance(error, RequestError):
        return RequestError(error.code, error.detail)
    for kind in (SetupError, DeviceLostError, MemoryError):
        if isinstance(error, kind):
            return kind(str(error))
    name = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"{name} in a tensor-parallel rank:\n{frames}", end="", file=sys.stderr, flush=True)
    return RuntimeError(f"{name}: {error}" if may_quote else name)
