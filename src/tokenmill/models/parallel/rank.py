"""The program that each rank runs: it loads its shard, then answers the server's calls."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from tokenmill.backends.selection import open_backend
from tokenmill.backends.step import Batch, PendingTokens, SamplingMetadata, Token
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.parallel.adapters import receive_adapters
from tokenmill.models.parallel.messages import Assignment, Call, Reply, portable, send
from tokenmill.models.parallel.peers import DistributedPeers
from tokenmill.models.protocol import PreparedAdapter
from tokenmill.models.tuned import load_tuned


class _Rank:
    def __init__(self, connection: Connection, assignment: Assignment) -> None:
        self._connection = connection
        self._steps: dict[int, PendingTokens | Exception] = {}
        self._samples: Sequence[SamplingMetadata] | None = None
        self._num_forward_passes = 0
        folder, options = assignment.folder, assignment.options
        if options.backend.threads:
            torch.set_num_threads(options.backend.threads)
        backend = open_backend(options.backend, options.quantize)
        if backend.device.type == "cuda":
            torch.cuda.set_device(backend.device)
        self.peers = DistributedPeers(assignment, backend.device)
        checkpoint = open_checkpoint(folder, options.overlay)
        architecture = read_architecture(checkpoint.config)
        self.model = load_tuned(architecture, checkpoint, backend, options, self.peers)
        self.cache_budget, self.open_cache = self.model.cache_budget, self.model.open_cache
        self._adapters: dict[int, PreparedAdapter] = {}
        if self.model.info.num_adapter_slots:
            ends = Connection(assignment.adapters_fd), self.model.prepare_adapter, self._adapters
            threading.Thread(target=receive_adapters, args=ends, daemon=True).start()

    def serve_one_call(self) -> None:
        call: Call = self._connection.recv()
        try:
            reply = Reply(getattr(self, call.method)(*call.arguments))
        except Exception as error:
            reply = Reply(error=portable(error, may_quote=call.method != "tokens"))
        if call.wants_reply:
            progress = self._num_forward_passes, self.peers.num_exchanges
            send(self._connection, replace(reply, progress=progress))

    def load_adapter(self, slot: int, number: int) -> None:
        self.model.load_adapter(slot, self._adapters[number])

    def launch(self, number: int, batch: Batch, samples: Sequence[SamplingMetadata] | None) -> None:
        """Without `samples`, a call of `take_samples` follows. An error is kept for `tokens`."""
        self._samples = samples
        # Other ranks' tokens fall outside this rank's table, and so embed as zeros.
        shift = -self.model.vocabulary.start
        own = replace(batch, token_ids=batch.token_ids + shift, carried_shift=shift)
        try:
            self._steps[number] = self.model.launch(own, self._await_samples)
        except Exception as error:
            self._steps[number] = error

    def take_samples(self, samples: Sequence[SamplingMetadata]) -> None:
        self._samples = samples

    def tokens(self, number: int) -> list[Token]:
        if isinstance(step := self._steps.pop(number), Exception):
            raise step
        return step()

    def _await_samples(self) -> Sequence[SamplingMetadata]:
        """A back end that replays graphs calls this once it has queued the forward pass."""
        self._num_forward_passes += 1
        # The server may need the previous step's tokens before it can send them.
        while self._samples is None:
            self.serve_one_call()
        return self._samples


def _serve(connection: Connection) -> None:
    assignment: Assignment = connection.recv()
    try:
        rank = _Rank(connection, assignment)
    except Exception as error:
        send(connection, Reply(error=portable(error, may_quote=True)))
        return
    send(connection, Reply(rank.model.info))
    while True:
        rank.serve_one_call()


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
