"""The program that each rank runs: it loads its share, then answers the server's calls."""

import os
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from tokenmill.backends.selection import open_backend
from tokenmill.backends.step import Batch, SamplingMetadata, Token
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.parallel.messages import Assignment, Call, Reply, send
from tokenmill.models.parallel.peers import DistributedPeers
from tokenmill.models.tuned import load_tuned
from tokenmill.weights.checkpoint import Checkpoint, read_config


class _Rank:
    def __init__(self, assignment: Assignment) -> None:
        folder, options = assignment.folder, assignment.options
        if options.backend.threads:
            torch.set_num_threads(options.backend.threads)
        backend = open_backend(options.backend, options.quantize)
        if backend.device.type == "cuda":
            torch.cuda.set_device(backend.device)
        self.peers = DistributedPeers(assignment, backend.device)
        architecture = read_architecture(read_config(folder))
        self.model = load_tuned(architecture, Checkpoint(folder), backend, options, self.peers)

    def affordable_pages(self) -> int:
        return self.model.affordable_pages()

    def open_cache(self, num_pages: int) -> None:
        self.model.open_cache(num_pages)

    def step(self, batch: Batch, samples: Sequence[SamplingMetadata]) -> list[Token]:
        # Other ranks' tokens fall outside this rank's table, and so embed as zeros.
        own_ids = batch.token_ids - self.model.decoder.shard.vocabulary.start
        return self.model.launch(replace(batch, token_ids=own_ids), samples)()


def _serve(connection: Connection) -> None:
    assignment: Assignment = connection.recv()
    try:
        rank = _Rank(assignment)
    except Exception as error:
        send(connection, Reply(error=_portable(error, may_quote=True)))
        return
    send(connection, Reply(rank.model.info))
    while True:
        call: Call = connection.recv()
        try:
            reply = Reply(getattr(rank, call.method)(*call.arguments))
        except Exception as error:
            reply = Reply(error=_portable(error, may_quote=call.method != "step"))
        send(connection, replace(reply, num_exchanges=rank.peers.num_exchanges))


def _portable(error: Exception, may_quote: bool) -> Exception:
    """An exception that is sure to pickle. A step's own message might hold a caller's text."""
    for kind in (SetupError, DeviceLostError, MemoryError):
        if isinstance(error, kind):
            return kind(str(error))
    name = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"{name} in a tensor-parallel rank:\n{frames}", end="", file=sys.stderr, flush=True)
    return RuntimeError(f"{name}: {error}" if may_quote else name)


def _exit_with_server() -> None:
    """Standard input closes however the server ends, even while this rank is in a collective.

    Linux's parent-death signal would also fire when the thread that started the rank ends.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    lifeline = threading.Thread(target=_exit_with_server, daemon=True)
    lifeline.start()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
    # Leaving first would make the other ranks' complaints race with this rank's real error.
    lifeline.join()
