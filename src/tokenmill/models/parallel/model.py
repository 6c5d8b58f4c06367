"""A model that owns its ranks. All of them are child processes, so none can hang the server."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from tokenmill.backends.machine import available_threads
from tokenmill.backends.step import (
    Batch,
    PendingTokens,
    Samples,
    Token,
    resolve_samples,
)
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.models.options import ModelOptions
from tokenmill.models.parallel.messages import LOOPBACK, Assignment, Call
from tokenmill.models.parallel.processes import RankProcesses
from tokenmill.models.protocol import ModelInfo

_NO_TOKEN_ID = -1


class ParallelModel:
    def __init__(self, folder: Path, options: ModelOptions) -> None:
        self._size = options.tensor_parallel
        self._on_gpus = options.backend.device.type == "cuda"
        if self._on_gpus:
            _check_gpus(self._size, torch.cuda.device_count() - options.backend.device_index)
        self._ranks = RankProcesses()
        with self._setting_up():
            infos = self._start(folder, options)
            if len({info.backend for info in infos}) > 1:
                raise SetupError(
                    f"The ranks chose different back ends ({', '.join(i.backend for i in infos)}). "
                    "The log says why; set TOKENMILL_BACKEND to one that works on every device."
                )
        link = "NCCL" if self._on_gpus else "gloo"
        self.info: ModelInfo = replace(
            infos[0],
            description=f"{infos[0].description}; split over {self._size} ranks with {link}",
            # Each rank shifts token ids into its own table, so a sampled id cannot stay on a GPU.
            limits=replace(infos[0].limits, runs_ahead=False),
        )

    def affordable_pages(self) -> int:
        with self._setting_up():
            least: int = min(self._ranks.ask([Call("affordable_pages")] * self._size))
        # On a CPU each rank has counted the same free memory as its own.
        return least if self._on_gpus else least // self._size

    def open_cache(self, num_pages: int) -> None:
        with self._setting_up():
            self._ranks.ask([Call("open_cache", (num_pages,))] * self._size)

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        """Only the first rank's tokens count, and only it adds the embeddings that are given.

        All get the samples, so that a step which is too large for one is refused by all.
        """
        samples = resolve_samples(batch, samples)
        other_ids = batch.token_ids.copy()
        for row, given in batch.embeddings:
            other_ids[row : row + len(given)] = _NO_TOKEN_ID
        # A view would be pickled with all of the tensor behind it.
        first = replace(batch, embeddings=[(row, given.clone()) for row, given in batch.embeddings])
        other = replace(batch, token_ids=other_ids, embeddings=())
        others = [Call("step", (other, samples))] * (self._size - 1)
        tokens: list[Token] = self._ranks.ask([Call("step", (first, samples)), *others])[0]
        return lambda: tokens

    def forget(self, sequence_id: int) -> None:
        """All of a sequence's state is in its pages."""

    def check_alive(self) -> None:
        self._ranks.check_alive()

    def close(self) -> None:
        self._ranks.close()

    def _start(self, folder: Path, options: ModelOptions) -> list[ModelInfo]:
        backend = options.backend
        threads = max(1, (backend.threads or available_threads()) // self._size)
        assignments = []
        # Left to itself, torch's rendezvous listens on every interface.
        with socket.create_server((LOOPBACK, 0)) as listener:
            port = listener.getsockname()[1]
            for rank in range(self._size):
                fd = listener.fileno() if rank == 0 else None
                self._ranks.start([] if fd is None else [fd])
                own = replace(backend, threads=threads, device_index=backend.device_index + rank)
                assignments.append(
                    Assignment(folder, replace(options, backend=own), rank, port, fd)
                )
        return self._ranks.ask(assignments)

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Any failure ends every rank, and becomes a `SetupError`."""
        try:
            yield
        except BaseException as error:
            self.close()
            cause = (isinstance(error, DeviceLostError) and error.__cause__) or error
            if isinstance(cause, SetupError) or not isinstance(cause, Exception):
                raise cause from None
            raise SetupError(
                f"The tensor-parallel ranks could not start: {str(cause) or repr(cause)} "
                "The log has their output. The usual cause is too little memory."
            ) from error


def _check_gpus(num_ranks: int, num_gpus: int) -> None:
    if num_gpus < num_ranks:
        raise SetupError(
            f"TOKENMILL_TENSOR_PARALLEL={num_ranks} needs a GPU for each rank, and torch finds "
            f"{num_gpus}. Lower it, or give the container more GPUs."
        )
