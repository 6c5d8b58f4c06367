"""Packs a step into the one array of 32-bit words that is sent to the card.

The array begins with tables of a padded size, at places that a graph can rely on. What varies in
length follows them: page tables, given embeddings, histories, bans, biases and masks.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.planning import TaskPlanner
from tokenmill.backends.cuda.records import METADATA, NONE, ROW, SEQUENCE, TAG, TASK, Step, words_in
from tokenmill.backends.step import (
    MAX_TOP_LOGPROBS,
    PAGE_SIZE,
    Batch,
    Ints,
    SamplingMetadata,
    StepLimits,
    pages_for,
)

_ALIGNMENT = 4
"""Tables align to this many words: Triton compiles anew for a pointer that is no multiple of 16."""
_FEW_ROWS = 128
"""Up to this many rows, the output layer costs little more for every row than for one."""
_FEW_LOGIT_ROWS = 64
_LOGIT_ROW = np.dtype([("row", "i4")])
_FLOAT_SETTINGS = ("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_settings_of = attrgetter(
    *(f"sampling.{name}" for name in ("temperature", "top_k", *_FLOAT_SETTINGS))
)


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


@dataclass(frozen=True, slots=True)
class Needs:
    """What a model's layers read of a step. The host packs nothing else."""

    planners: tuple[TaskPlanner, ...] = ()
    given_width: int = 0
    """The width of a row of `Batch.embeddings`."""
    has_windows: bool = False
    has_states: bool = False
    has_experts: bool = False
    has_adapters: bool = False
    has_hidden_states: bool = False

    @property
    def num_page_tables(self) -> int:
        return 1 + self.has_windows

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(
            tuple(dict.fromkeys(self.planners + other.planners)),
            max(self.given_width, other.given_width),
            self.has_windows or other.has_windows,
            self.has_states or other.has_states,
            self.has_experts or other.has_experts,
            self.has_adapters or other.has_adapters,
            self.has_hidden_states or other.has_hidden_states,
        )


class Bucket:
    """The layout of all steps that are padded to one size."""

    def __init__(
        self, size: tuple[int, int], max_sequences: int, max_partials: int, needs: Needs
    ) -> None:
        self.num_rows, self.num_logit_rows = size
        self._max_partials = max_partials
        self._needs = needs
        self._shapes = (
            (METADATA, self.num_logit_rows),
            (ROW, self.num_rows),
            (TAG, self.num_rows),
            (_LOGIT_ROW, self.num_logit_rows),
            (TAG, self.num_logit_rows),
            (SEQUENCE, min(self.num_rows, max_sequences)),
            *((TASK, each.max_tasks(self.num_rows, max_sequences)) for each in needs.planners),
        )
        *self._starts, num_words = accumulate(
            (_aligned(words_in(record) * count) for record, count in self._shapes), initial=0
        )
        self.batch_at = self._starts[1]
        """The sampling metadata comes first, so that it can be sent after all the rest."""
        self.padding = np.zeros(num_words, np.int32)
        """The tables of a step without tokens, which touches neither cache nor results."""
        _, rows, tags, _, logit_row_tags, *_ = self._tables(self.padding)
        for field in (
            "token_id",
            "slot",
            "window_slot",
            "previous_slot",
            "carried",
            "embedding_at",
        ):
            rows[field] = NONE
        rows["sequence"] = rows["state_write"] = tags["adapter"] = logit_row_tags["adapter"] = NONE

    def step(self, words: Tensor, results: Tensor, has_adapters: bool = False) -> Step:
        samples, rows, tags, logit_rows, logit_row_tags, sequences, *tasks = (
            words[start : start + count * words_in(record)].view(count, -1)
            for start, (record, count) in zip(self._starts, self._shapes, strict=True)
        )
        tables = (samples, rows, tags, logit_rows, logit_row_tags, sequences)
        by_planner = dict[Hashable, Tensor](zip(self._needs.planners, tasks, strict=True))
        return Step(*tables, by_planner, words, results, self._max_partials, has_adapters)

    def pack(self, batch: Batch, dtype: torch.dtype, words: Ints) -> int:
        """Gives the number of words used. Raises `MemoryError` if there are too few."""
        words[: len(self.padding)] = self.padding
        _, rows, tags, logit_rows, logit_row_tags, sequences, *plans = self._tables(words)
        needs, tail = self._needs, _Tail(words, len(self.padding))

        positions, counts = batch.positions, np.diff(batch.row_starts)
        owners = np.arange(len(counts)).repeat(counts)
        rows = rows[: len(positions)]
        rows["token_id"] = batch.token_ids
        rows["position"] = positions
        if len(batch.carried):
            pairs = np.fromiter(chain.from_iterable(batch.carried), np.int32)
            rows["carried"][pairs[::2]] = pairs[1::2]
            rows["token_id"][pairs[::2]] = batch.carried_shift
        if batch.rotary_positions is not None:
            rows["rotary_shifts"] = batch.rotary_positions - positions[:, None]
        if batch.last_visible is not None:
            rows["ahead"] = batch.last_visible - positions
        logit_rows["row"][: len(batch.logit_rows)] = batch.logit_rows

        width = pages_for(int(positions.max()) + 1)

        def place(page_table: Ints, field: str) -> int:
            pages = page_table[owners, positions // PAGE_SIZE]
            rows[field] = pages * PAGE_SIZE + positions % PAGE_SIZE
            return tail.append(page_table[: len(counts), :width])

        table_at = window_table_at = place(batch.page_table, "slot")
        if needs.has_windows:
            own = batch.window_page_table
            window_table_at = place(batch.page_table if own is None else own, "window_slot")
        if needs.has_hidden_states:
            before = positions - 1
            slots = batch.page_table[owners, before // PAGE_SIZE] * PAGE_SIZE + before % PAGE_SIZE
            rows["previous_slot"] = np.where(before < 0, NONE, slots)
        pages_at = table_at + np.arange(len(counts)) * width
        for planner, tasks in zip(needs.planners, plans, strict=True):
            planner.plan(batch, pages_at, self._max_partials, tasks)
            if needs.has_windows:
                tasks["window_pages_at"] = tasks["pages_at"] + (window_table_at - table_at)

        if needs.has_states:
            sequences = sequences[: len(counts)]
            sequences["first_row"], sequences["num_rows"] = batch.row_starts[:-1], counts
            sequences["state_read"] = NONE if batch.state_reads is None else batch.state_reads
            rows["state_write"] = NONE if batch.state_writes is None else batch.state_writes
            rows["sequence"] = owners
        if needs.has_experts or batch.adapter_slots is not None:
            _tag(tags, batch, owners)
            _tag(logit_row_tags, batch, owners[batch.logit_rows])

        for first_row, given in batch.embeddings:
            halves = given.detach().to(dtype).contiguous().view(torch.int16).numpy()
            if halves.shape[1] % 2:
                halves = np.pad(halves, ((0, 0), (0, 1)))
            packed = halves.view(np.int32)
            places = tail.append(packed) + np.arange(len(packed)) * packed.shape[1]
            rows["embedding_at"][first_row : first_row + len(packed)] = places
        return tail.end

    def _tables(self, words: Ints) -> list[NDArray[np.void]]:
        return [
            words[start : start + count * words_in(record)].view(record)
            for start, (record, count) in zip(self._starts, self._shapes, strict=True)
        ]


def _tag(tags: NDArray[np.void], batch: Batch, owners: NDArray[np.int64]) -> None:
    tags = tags[: len(owners)]
    tags["is_real"] = 1
    if batch.adapter_slots is not None and batch.adapter_scales is not None:
        tags["adapter"] = batch.adapter_slots[owners]
        tags["adapter_scale"] = batch.adapter_scales[owners]


class _Tail:
    def __init__(self, words: Ints, start: int) -> None:
        self._words = words
        self.end = start

    def append(self, values: Ints) -> int:
        start = self._reserve(values.size)
        self._words[start : self.end].reshape(values.shape)[...] = values
        return start

    def extend(self, arrays: Sequence[Ints | tuple[int, ...]]) -> tuple[Ints, Ints]:
        """Gives the place and the length of each."""
        lengths = np.fromiter(map(len, arrays), np.int32, len(arrays))
        start = self._reserve(int(lengths.sum()))
        np.concatenate(arrays, out=self._words[start : self.end], casting="unsafe")
        return start + lengths.cumsum(dtype=np.int32) - lengths, lengths

    def _reserve(self, count: int) -> int:
        start, self.end = self.end, self.end + count
        if self.end > len(self._words):
            raise MemoryError("The step's histories and masks exceed the transfer buffer.")
        return start


def pack_samples(samples: Sequence[SamplingMetadata], words: Ints, end: int) -> int:
    """Adds to the `end` words that `Bucket.pack` has filled, and gives their new number."""
    numbers = words[: len(samples) * words_in(METADATA)]
    numbers[:] = np.frombuffer(b"".join(map(_record_of, map(_settings_of, samples))), np.int32)
    table, tail = numbers.view(METADATA), _Tail(words, end)
    table["uniform"] = [each.uniform for each in samples]
    table["forced"] = [NONE if each.forced is None else each.forced for each in samples]
    nums_top = [NONE if each.num_top is None else each.num_top for each in samples]
    table["num_top"] = np.minimum(nums_top, MAX_TOP_LOGPROBS)

    def add(at: str, length: str, arrays: list[Ints | tuple[int, ...] | None]) -> None:
        if given := [each for each in arrays if each is not None]:
            rows = np.flatnonzero([each is not None for each in arrays])
            table["is_adjusted"][rows] = 1
            table[at][rows], table[length][rows] = tail.extend(given)

    add("history_at", "history_length", [each.history for each in samples])
    add("mask_at", "mask_length", [each.allowed for each in samples])
    add("banned_at", "num_banned", [each.banned or None for each in samples])
    add("bias_at", "bias_length", [each.sampling.bias_words for each in samples])
    if table["history_length"].any():
        nums_prompt = [each.num_prompt_tokens for each in samples]
        table["num_prompt_tokens"] = np.minimum(nums_prompt, table["history_length"])
    return tail.end


@lru_cache(maxsize=1024)
def _record_of(settings: tuple[float, ...]) -> bytes:
    """The part of `METADATA` that stays the same from step to step."""
    temperature, top_k, *floats = settings
    record = np.zeros((), METADATA)
    record["is_real"], record["top_k"], record["mask_at"] = 1, min(top_k, 1 << 30), NONE
    if temperature > 0:
        record["sharpness"] = math.log2(math.e) / min(max(temperature, 1e-30), 1e30)
    with np.errstate(over="ignore"):
        for name, value in zip(_FLOAT_SETTINGS, floats, strict=True):
            record[name] = value
    return record.tobytes()


def _aligned(num_words: int) -> int:
    return -(-num_words // _ALIGNMENT) * _ALIGNMENT
