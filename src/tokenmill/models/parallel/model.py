"""A model that owns its ranks. All of them are child processes, so none can hang the server."""

import itertools
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from tokenmill.backends.machine import available_threads
from tokenmill.backends.step import (
    NO_TOKEN,
    Batch,
    CacheBudget,
    PendingTokens,
    Samples,
    SamplingMetadata,
    Token,
    resolve_samples,
)
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.models.options import ModelOptions
from tokenmill.models.parallel.adapters import AdapterSender, RemoteAdapter
from tokenmill.models.parallel.messages import LOOPBACK, Assignment, Call
from tokenmill.models.parallel.processes import RankProcesses
from tokenmill.models.protocol import Model, ModelInfo
from tokenmill.weights.weight import Adapter


class ParallelModel(Model):
    def __init__(self, folder: Path, options: ModelOptions) -> None:
        self._size = options.tensor_parallel
        self._on_gpus = options.backend.device.type == "cuda"
        num_gpus = torch.cuda.device_count() - options.backend.device_index
        if self._on_gpus and num_gpus < self._size:
            raise SetupError(
                f"TOKENMILL_TENSOR_PARALLEL={self._size} needs a GPU for each rank, and torch "
                f"finds {num_gpus}. Lower it, or give the container more GPUs."
            )
        self._ranks = RankProcesses()
        self._adapters = AdapterSender()
        with self._setting_up():
            infos = self._start(folder, options)
            if len({info.backend for info in infos}) > 1:
                raise SetupError(
                    f"The ranks chose different back ends ({', '.join(i.backend for i in infos)}). "
                    "The log says why; set TOKENMILL_BACKEND to one that works on every device."
                )
        link = "NCCL" if self._on_gpus else "gloo"
        # Async scheduling takes each rank's own sample, and only like cards give the same.
        are_alike = len({info.description for info in infos}) == 1
        self._numbers = itertools.count()
        first = infos[0]
        limits = replace(first.limits, async_scheduling=first.limits.async_scheduling and are_alike)
        description = f"{first.description}; split over {self._size} ranks with {link}"
        self.info = replace(first, description=description, limits=limits)

    def cache_budget(self) -> CacheBudget:
        with self._setting_up():
            budgets: list[CacheBudget] = self._ranks.ask([Call("cache_budget")] * self._size)
        # On a CPU each rank has counted the same free memory as its own.
        sharers = 1 if self._on_gpus else self._size
        return CacheBudget(
            min(each.num_bytes for each in budgets) // sharers,
            max(each.page_bytes for each in budgets),
            max(each.window_page_bytes for each in budgets),
            max(each.state_bytes for each in budgets),
        )

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        sizes = num_pages, num_window_pages, num_states
        with self._setting_up():
            self._ranks.ask([Call("open_cache", sizes)] * self._size)

    def prepare_adapter(self, adapter: Adapter) -> RemoteAdapter:
        return self._adapters.prepare(adapter)

    def load_adapter(self, slot: int, adapter: RemoteAdapter) -> None:
        self._ranks.ask([Call("load_adapter", (slot, adapter.number))] * self._size)

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        """All ranks sample, from the same logits. Only the first adds the given embeddings.

        With async scheduling this waits for no rank, and their errors come with the result.
        """
        async_scheduling, number = self.info.limits.async_scheduling, next(self._numbers)
        known = None if async_scheduling and callable(samples) else resolve_samples(batch, samples)
        other_ids = batch.token_ids.copy()
        for row, given in batch.embeddings:
            other_ids[row : row + len(given)] = NO_TOKEN
        # A view would be pickled with all of the tensor behind it.
        batch = replace(batch, deepstack=[(row, given.clone()) for row, given in batch.deepstack])
        first = replace(batch, embeddings=[(row, given.clone()) for row, given in batch.embeddings])
        others = [replace(batch, token_ids=other_ids, embeddings=())] * (self._size - 1)
        self._ranks.tell(
            [Call("launch", (number, each, known), wants_reply=False) for each in (first, *others)]
        )
        outcome = cache(lambda: self._tokens_or_error(number))  # The ranks answer only once.

        def pending() -> list[Token]:
            if isinstance(tokens := outcome(), Exception):
                raise tokens
            return tokens

        if known is None:
            try:
                known = resolve_samples(batch, samples)
            except Exception:
                # The ranks are waiting. With no metadata, the step fails there as well.
                self._send_samples([])
                outcome()
                raise
            self._send_samples(known)
        if not async_scheduling:
            pending()
        return pending

    def check_alive(self) -> None:
        self._ranks.check_alive()

    def close(self) -> None:
        self._ranks.close()
        self._adapters.close()

    def _tokens_or_error(self, number: int) -> list[Token] | Exception:
        try:
            tokens: list[Token] = self._ranks.ask([Call("tokens", (number,))] * self._size)[0]
        except DeviceLostError:
            raise
        except Exception as error:
            return error
        return tokens

    def _send_samples(self, samples: Sequence[SamplingMetadata]) -> None:
        self._ranks.tell([Call("take_samples", (samples,), wants_reply=False)] * self._size)

    def _start(self, folder: Path, options: ModelOptions) -> list[ModelInfo]:
        backend = options.backend
        threads = max(1, (backend.threads or available_threads()) // self._size)
        assignments = []
        # Left to itself, torch's rendezvous listens on every interface.
        with socket.create_server((LOOPBACK, 0)) as listener:
            port = listener.getsockname()[1]
            for rank in range(self._size):
                fd = listener.fileno() if rank == 0 else None
                with self._adapters.connect() as theirs:
                    adapters_fd = theirs.fileno()
                    self._ranks.start([adapters_fd] if fd is None else [adapters_fd, fd])
                own = replace(backend, threads=threads, device_index=backend.device_index + rank)
                assignments.append(
                    Assignment(folder, replace(options, backend=own), rank, port, fd, adapters_fd)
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
