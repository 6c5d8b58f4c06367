"""What goes into one step of a model and what comes out. No torch at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Ints = NDArray[np.int32]

PAGE_SIZE = 16
"""Tokens in one page of the KV cache."""

MAX_TOP_LOGPROBS = 20

NO_TOKEN = -1
"""Sampled from a row whose logits are not finite, or in which nothing is allowed."""

NO_SLOT = -1
"""Stands for no slot, of a state or of an adapter."""


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(frozen=True, slots=True)
class StepLimits:
    """The largest step that a model takes, and how the engine should drive it."""

    max_tokens: int
    max_sequences: int
    max_logit_rows: int
    free_rows: int
    """About how many rows a step holds before arithmetic outweighs reading the weights."""
    async_scheduling: bool = False
    """Whether a step may be launched before the last one's result is read: see `Batch.carried`."""
    has_lazy_pages: bool = False
    """Whether a page takes memory only once it has been used."""
    min_prefill_tokens: int = 16
    """A smaller chunk would hardly shorten a step."""

    def for_drafts(self) -> StepLimits:
        most = self.free_rows
        return replace(self, max_tokens=most, max_sequences=most, max_logit_rows=most)


@dataclass(frozen=True, slots=True)
class CacheBudget:
    """The memory that the cache may take, and what its three pools cost over all their layers.

    The engine divides it, and passes `num_pages`, `num_window_pages` and `num_states` back. A pool
    that no layer uses costs 0, and its size may be anything.
    """

    num_bytes: int
    page_bytes: int
    """One page of the attention layers that have no window."""
    window_page_bytes: int = 0
    """One page of those that have a window."""
    state_bytes: int = 0
    """One slot of the recurrent layers."""


@dataclass(frozen=True, slots=True)
class Batch:
    """The packed tokens of one step.

    Sequence `s` owns rows `row_starts[s]:row_starts[s + 1]`, at consecutive positions, and sees
    every position up to each row's own. Position `p` lives in slot `p % PAGE_SIZE` of page
    `page_table[s, p // PAGE_SIZE]`. Slots past a sequence's end may hold anything, NaN included.
    """

    token_ids: Ints
    positions: Ints
    row_starts: Ints
    page_table: Ints
    logit_rows: Ints
    """Ascending rows whose logits are wanted, one for each `SamplingMetadata`. May be empty."""
    sequence_ids: Sequence[int] = ()
    """For models that keep a state for each sequence in place of pages."""
    embeddings: Sequence[tuple[int, Tensor]] = ()
    """(first row, `[n, hidden_size]` on the CPU): stands in for those rows' scaled embeddings."""
    carried: Sequence[tuple[int, int]] = ()
    """(row, index): the row's token is the one that the previous step sampled at that index."""
    carried_shift: int = 0
    """Added to each carried id: a rank's table holds only its own shard of the vocabulary."""

    window_page_table: Ints | None = None
    """For layers with a window, into their own pool. Shaped like `page_table`, which None means.

    An entry wholly before the window of a sequence's first row is some page of the pool, which may
    hold anything, NaN included.
    """

    state_reads: Ints | None = None
    """For each sequence, the slot of the recurrent state before its first row. `NO_SLOT` is zeros.

    Sequences may read the same slot. None is `NO_SLOT` for all, here and in `state_writes`.
    """
    state_writes: Ints | None = None
    """For each row, the slot that takes the state after that row, or `NO_SLOT`.

    Slots of inner rows are snapshots, for the prefix cache and for drafts. No slot is written twice
    in a step. The only slot both read and written is a sequence's own, by its last row.
    """

    adapter_slots: Ints | None = None
    """For each sequence, its LoRA adapter's slot or `NO_SLOT`. None when no sequence has one."""
    adapter_scales: NDArray[np.float32] | None = None
    """For each sequence, a factor on top of the adapter's own. Given with `adapter_slots`."""

    rotary_positions: Ints | None = None
    """`[rows, 3]`: time, height and width for M-RoPE. None is `positions` on every axis.

    They only choose rows of the rotary tables, and are below the context length.
    """
    last_visible: Ints | None = None
    """For each row, the last position it sees in layers where an image's tokens see each other.

    That is its own or a later one of this step. None is `positions`.
    """
    deepstack: Sequence[tuple[int, Tensor]] = ()
    """(first row, `[n, k, hidden_size]` on the CPU): `[:, i]` is added to those rows' residual
    stream after layer `i`. Every rank gets it, unlike `embeddings`."""


def packed_batch(
    token_ids: Sequence[Ints], positions: Sequence[Ints], wanted: Sequence[Ints]
) -> Batch:
    """An encoder's step: whole sequences, with no pages, and some `wanted` rows of each.

    Its positions only choose rows of an embedding's learned table, and may be in any order.
    """
    starts = np.array([0, *accumulate(map(len, token_ids))], np.int32)
    logit_rows = np.concatenate([rows + at for rows, at in zip(wanted, starts, strict=False)])
    no_pages = np.zeros((len(token_ids), 0), np.int32)
    return Batch(np.concatenate(token_ids), np.concatenate(positions), starts, no_pages, logit_rows)


@dataclass(frozen=True)
class SamplingParams:
    """Applied in this order: logit_bias, penalties, bans, temperature, top_k, top_p, min_p.

    Temperature 0 takes the best token, and the lowest id among equals. A filter keeps every token
    that ties with the last one it keeps. `top_k` 0 is off.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """(id, what is added to its logit). The ids are distinct and inside the vocabulary."""

    @cached_property
    def bias_words(self) -> Ints | None:
        """`logit_bias` as the kernels read it: the ids, then the bits of their float32 biases."""
        if not self.logit_bias:
            return None
        ids = np.array([token_id for token_id, _ in self.logit_bias], np.int32)
        biases = np.array([bias for _, bias in self.logit_bias], np.float32)
        return np.concatenate([ids, biases.view(np.int32)])

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(slots=True)
class SamplingMetadata:
    """How to turn one row of logits into a token."""

    sampling: SamplingParams
    uniform: float = 0.0
    """In [0, 1). Picks the first token, by id, at which the kept probability passes this share."""
    history: Ints | None = None
    """Prompt then output, only when there are penalties. Negative ids stand for embeddings."""
    num_prompt_tokens: int = 0
    """Repetition counts all of `history`; presence and frequency only what follows the prompt."""
    banned: tuple[int, ...] = ()
    allowed: Ints | None = None
    """Bit `id % 32` of word `id // 32` allows a token. Ids past the end are not allowed."""
    forced: int | None = None
    """Scores this token in place of sampling one."""
    num_top: int | None = None
    """Asks for the token's logprob and this many alternatives, from the untouched logits."""


Samples = Sequence[SamplingMetadata] | Callable[[], Sequence[SamplingMetadata]]
"""One for each logit row, or a function that gives them.

A model with `async_scheduling` queues the forward pass, calls the function once and then queues the
sampling. So the function may wait for the previous step's tokens, to build histories and masks from
them, while the device works. If it raises, `launch` does: the step may have written its keys and
values, but has sampled nothing, and `Batch.carried` still means the step before it.
"""


def resolve_samples(batch: Batch, samples: Samples) -> Sequence[SamplingMetadata]:
    resolved = samples() if callable(samples) else samples
    if len(resolved) != len(batch.logit_rows):
        raise ValueError("Each logit row needs its sampling metadata.")
    return resolved


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    """(id, logprob), best first."""


PendingTokens = Callable[[], list[Token]]
"""Waits for a launched step and gives one token for each logit row."""


RESULT = np.dtype(
    [
        ("token_id", "i4"),
        ("logprob", "f4"),
        ("top_ids", "i4", MAX_TOP_LOGPROBS),  # NO_TOKEN once the vocabulary has run out.
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)
"""The record that the C and Triton samplers write for each row."""


def unpack_tokens(results: NDArray[np.void], nums_top: Sequence[int | None]) -> list[Token]:
    results = results[: len(nums_top)]
    token_ids = results["token_id"].tolist()
    tokens = list(map(Token, token_ids))
    rows = [row for row, num_top in enumerate(nums_top) if num_top is not None]
    if not rows:
        return tokens
    most = max(num_top or 0 for num_top in nums_top)
    columns = (
        results["logprob"][rows].tolist(),
        results["top_ids"][rows, :most].tolist(),
        results["top_logprobs"][rows, :most].tolist(),
    )
    for row, logprob, top_ids, top_logprobs in zip(rows, *columns, strict=True):
        if token_ids[row] != NO_TOKEN:
            ids = top_ids[: nums_top[row]]
            if NO_TOKEN in ids:
                del ids[ids.index(NO_TOKEN) :]
            top = tuple(zip(ids, top_logprobs, strict=False))
            tokens[row] = Token(token_ids[row], logprob, top)
    return tokens
