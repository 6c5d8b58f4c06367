"""Replays a recorded forward function: one native call a step, sampling included."""

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.program import Exchange, Program
from tokenmill.backends.cpu.runtime import Runtime, floats_at
from tokenmill.backends.step import (
    NO_SLOT,
    RESULT,
    Batch,
    PendingTokens,
    Samples,
    SamplingMetadata,
    StepLimits,
    resolve_samples,
    unpack_tokens,
)


class Arguments:
    """Keeps the arrays whose addresses go into a step alive until it has run."""

    def __init__(self) -> None:
        self._arrays: list[NDArray[np.generic]] = []

    def address(self, values: object, dtype: type[np.generic] = np.int32) -> int:
        array = np.ascontiguousarray(values, dtype)
        self._arrays.append(array)
        return int(array.ctypes.data)

    def optional(self, values: object | None, dtype: type[np.generic] = np.int32) -> int:
        return 0 if values is None else self.address(values, dtype)

    def metadata(self, metadata: SamplingMetadata) -> bytes:
        sampling, history, allowed = metadata.sampling, metadata.history, metadata.allowed
        return abi.METADATA.pack(
            metadata.uniform,
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            self.optional(history),
            self.address(metadata.banned) if metadata.banned else 0,
            self.address(sampling.bias_words) if sampling.logit_bias else 0,
            self.optional(allowed),
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
            sampling.top_k,
            -1 if metadata.forced is None else metadata.forced,
            -1 if metadata.num_top is None else metadata.num_top,
            0 if history is None else len(history),
            metadata.num_prompt_tokens,
            len(metadata.banned),
            len(sampling.logit_bias),
            0 if allowed is None else len(allowed),
        )

    def step(self, batch: Batch, given_width: int, samples: int = 0, results: int = 0) -> bytes:
        arrays = (batch.token_ids, batch.positions, batch.row_starts, batch.page_table)
        windows = batch.page_table if batch.window_page_table is None else batch.window_page_table
        states = (batch.state_reads, batch.state_writes)
        others = (batch.rotary_positions, batch.last_visible, batch.adapter_slots)
        return abi.STEP.pack(
            len(batch.token_ids),
            len(batch.page_table),
            len(batch.logit_rows),
            batch.page_table.shape[1],
            *map(self.address, (*arrays, batch.logit_rows, windows)),
            *map(self.optional, (*states, *others)),
            self.optional(batch.adapter_scales, np.float32),
            self._given_rows(batch, given_width),
            samples,
            results,
        )

    def _given_rows(self, batch: Batch, width: int) -> int:
        if not batch.embeddings or not width:
            return 0
        addresses = np.zeros(len(batch.token_ids), np.int64)
        for row, given in batch.embeddings:
            floats = given.detach().float().reshape(len(given), width).numpy()
            offsets = np.arange(len(given)) * width * floats.itemsize
            addresses[row : row + len(given)] = self.address(floats, np.float32) + offsets
        return self.address(addresses, np.int64)


class Launcher:
    def __init__(self, runtime: Runtime, program: Program, limits: StepLimits) -> None:
        self._runtime = runtime
        self._program = program
        self._limits = limits
        self._results = np.zeros(limits.max_logit_rows, RESULT)
        self._results_address = self._results.ctypes.data

    def __call__(self, batch: Batch, samples: Samples) -> PendingTokens:
        num_rows, limits = len(batch.token_ids), self._limits
        if num_rows > limits.max_tokens or len(batch.logit_rows) > limits.max_logit_rows:
            raise ValueError("The step is larger than the back end's limits.")
        program, slots = self._program, batch.adapter_slots
        highest_slot = NO_SLOT if slots is None else slots.max()
        if highest_slot >= program.num_adapter_slots:
            raise ValueError(f"The model has no slot {highest_slot} for an adapter.")
        samples = resolve_samples(batch, samples)
        arguments = Arguments()
        packed_samples = np.frombuffer(b"".join(map(arguments.metadata, samples)), np.uint8)
        sampling = arguments.address(packed_samples, np.uint8), self._results_address
        step = arguments.step(batch, program.given_width, *sampling)
        for segment in program.plain if highest_slot == NO_SLOT else program.adapted:
            if isinstance(segment, Exchange):
                _exchange(segment, len(samples) if segment.is_on_logit_rows else num_rows)
            else:
                self._runtime.run(segment, step)
        tokens = unpack_tokens(self._results, [each.num_top for each in samples])
        return lambda: tokens


def _exchange(exchange: Exchange, num_rows: int) -> None:
    source = torch.from_numpy(floats_at(exchange.source, num_rows).copy())
    floats_at(exchange.result, num_rows)[:] = exchange.function(source).numpy()
