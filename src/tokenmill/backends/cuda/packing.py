"""Packs a step into the one array of 32-bit words that is sent to the card.

The array begins with tables of a padded size, at places that a graph can rely on. What varies in
length follows them: page tables, given embeddings, histories, bans and masks.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.planning import TaskPlanner
from tokenmill.backends.cuda.records import METADATA, NONE, RESULT, ROW, TASK, Step, words_in
from tokenmill.backends.step import (
    MAX_TOP_LOGPROBS,
    NO_TOKEN,
    PAGE_SIZE,
    Batch,
    Ints,
    SamplingMetadata,
    StepLimits,
    Token,
    pages_for,
)

_ALIGNMENT = 4
"""In words. Triton compiles a kernel anew for a pointer that is no multiple of 16 bytes."""
_FEW_ROWS = 128
"""Up to here the output layer costs little more for every row than for one."""
_FEW_LOGIT_ROWS = 64
_LOGIT_ROW = np.dtype([("row", "i4")])
_NOT_ADJUSTED = (0, 0.0, 0.0, 1.0, 0, 0, 0, 0, 0, NONE, 0)


def bucket_sizes(limits: StepLimits) -> list[tuple[int, int]]:
    """Ascending (rows, logit rows). From 32 rows up, padding is less than a fifth of a step."""
    sizes = [1]
    while (last := sizes[-1]) < limits.max_tokens:
        quarter_octave = (1 << last.bit_length()) // 8
        sizes.append(min(last + min(last, max(8, quarter_octave), 256), limits.max_tokens))
    return sorted(
        {
            (rows, min(rows, logit_rows, limits.max_logit_rows))
            for rows in sizes
            for logit_rows in (rows, _FEW_LOGIT_ROWS if rows > _FEW_ROWS else rows)
        }
    )


class Bucket:
    """The layout of all steps that are padded to one size."""

    def __init__(
        self, size: tuple[int, int], max_sequences: int, max_partials: int, planner: TaskPlanner
    ) -> None:
        self.num_rows, self.num_logit_rows = size
        self._max_partials = max_partials
        self._planner = planner
        self._shapes = (
            (ROW, self.num_rows),
            (_LOGIT_ROW, self.num_logit_rows),
            (TASK, planner.max_tasks(self.num_rows, max_sequences)),
            (METADATA, self.num_logit_rows),
        )
        *self._starts, num_words = accumulate(
            (_aligned(words_in(record) * count) for record, count in self._shapes), initial=0
        )
        self.padding = np.zeros(num_words, np.int32)
        """The tables of a step without tokens, which touches neither cache nor results."""
        rows = self._tables(self.padding)[0]
        for field in ("token_id", "slot", "carried", "embedding_at", "first_partial"):
            rows[field] = NONE

    def step(self, words: Tensor, results: Tensor) -> Step:
        rows, logit_rows, tasks, samples = (
            words[start : start + count * words_in(record)].view(count, -1)
            for start, (record, count) in zip(self._starts, self._shapes, strict=True)
        )
        return Step(rows, logit_rows, tasks, samples, words, results, self._max_partials)

    def pack(
        self, batch: Batch, samples: Sequence[SamplingMetadata], dtype: torch.dtype, words: Ints
    ) -> int:
        """Gives the number of words used. Raises `MemoryError` if there are too few."""
        words[: len(self.padding)] = self.padding
        rows, logit_rows, tasks, sample_table = self._tables(words)
        tail = _Tail(words, len(self.padding))

        positions = batch.positions
        num_sequences = len(batch.row_starts) - 1
        page_table = batch.page_table[:num_sequences, : pages_for(int(positions.max()) + 1)]
        sequences = np.arange(num_sequences)
        pages = page_table[sequences.repeat(np.diff(batch.row_starts)), positions // PAGE_SIZE]
        rows = rows[: len(positions)]
        rows["token_id"] = batch.token_ids
        rows["position"] = positions
        rows["slot"] = pages * PAGE_SIZE + positions % PAGE_SIZE
        if len(batch.carried):
            carried_rows, carried_from = zip(*batch.carried, strict=True)
            rows["carried"][list(carried_rows)] = carried_from
        logit_rows["row"][: len(batch.logit_rows)] = batch.logit_rows
        pages_at = tail.append(page_table) + sequences * page_table.shape[1]
        self._planner.plan(batch, pages_at, self._max_partials, tasks, rows)

        for first_row, given in batch.embeddings:
            halves = given.detach().to(dtype).contiguous().view(torch.int16).numpy()
            if halves.shape[1] % 2:
                halves = np.pad(halves, ((0, 0), (0, 1)))
            packed = halves.view(np.int32)
            places = tail.append(packed) + np.arange(len(packed)) * packed.shape[1]
            rows["embedding_at"][first_row : first_row + len(packed)] = places
        if samples:
            with np.errstate(over="ignore"):
                sample_table[: len(samples)] = [
                    _metadata_record(metadata, tail) for metadata in samples
                ]
        return tail.end

    def _tables(self, words: Ints) -> list[NDArray[np.void]]:
        return [
            words[start : start + count * words_in(record)].view(record)
            for start, (record, count) in zip(self._starts, self._shapes, strict=True)
        ]


class _Tail:
    def __init__(self, words: Ints, start: int) -> None:
        self._words = words
        self.end = start

    def append(self, values: Ints) -> int:
        start, self.end = self.end, self.end + values.size
        if self.end > len(self._words):
            raise MemoryError("The step's histories and masks exceed the transfer buffer.")
        self._words[start : self.end].reshape(values.shape)[...] = values
        return start


def _metadata_record(metadata: SamplingMetadata, tail: _Tail) -> tuple[float, ...]:
    """In the order of `METADATA`'s fields."""
    sampling = metadata.sampling
    temperature = sampling.temperature
    record = (
        1,
        math.log2(math.e) / min(max(temperature, 1e-30), 1e30) if temperature > 0 else 0.0,
        min(sampling.top_k, 1 << 30),
        sampling.top_p,
        sampling.min_p,
        metadata.uniform,
        NONE if metadata.forced is None else metadata.forced,
        NONE if metadata.num_top is None else min(metadata.num_top, MAX_TOP_LOGPROBS),
    )
    history, banned, allowed = metadata.history, metadata.banned, metadata.allowed
    if history is None and allowed is None and not banned:
        return record + _NOT_ADJUSTED
    return (
        *record,
        1,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
        *((0, 0) if history is None else (tail.append(history), len(history))),
        0 if history is None else min(metadata.num_prompt_tokens, len(history)),
        *(tail.append(np.array(banned, np.int32)), len(banned)),
        *((NONE, 0) if allowed is None else (tail.append(allowed), len(allowed))),
    )


def unpack_tokens(words: Ints, nums_top: Sequence[int | None]) -> list[Token]:
    results = words[: len(nums_top) * words_in(RESULT)].view(RESULT)
    tokens = list(map(Token, results["token_id"].tolist()))
    for index, num_top in enumerate(nums_top):
        if num_top is not None and tokens[index].id != NO_TOKEN:
            token_id, logprob, ids, logprobs = results[index].item()
            top = zip(ids[:num_top].tolist(), logprobs[:num_top].tolist(), strict=True)
            # A vocabulary may be smaller than the number asked for.
            tokens[index] = Token(token_id, logprob, tuple(t for t in top if t[0] != NO_TOKEN))
    return tokens


def _aligned(num_words: int) -> int:
    return -(-num_words // _ALIGNMENT) * _ALIGNMENT
