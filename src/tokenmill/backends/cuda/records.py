"""The tables that the host writes and the kernels read, and those that pass between kernels."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tokenmill.backends.step import MAX_TOP_LOGPROBS

NONE = -1
"""The absent index. A field named `..._at` is an index into the step's words."""

ROW = np.dtype(
    [
        ("token_id", "i4"),
        ("position", "i4"),
        ("slot", "i4"),  # In the cache. Padding has none.
        ("window_slot", "i4"),
        ("carried", "i4"),  # The last step's result whose id is added to `token_id`.
        ("embedding_at", "i4"),
        ("rotary_shifts", "i4", 3),  # From `position` to each of M-RoPE's.
        ("ahead", "i4"),  # How many later positions it sees, within an image.
        ("sequence", "i4"),  # This and the next only for models with recurrent layers.
        ("state_write", "i4"),
        ("previous_slot", "i4"),  # Of the position before, only for models with a draft head.
    ]
)

TAG = np.dtype([("adapter", "i4"), ("adapter_scale", "f4"), ("is_real", "i4")])
"""What layers need of a row even after only the logit rows are left."""

SEQUENCE = np.dtype([("first_row", "i4"), ("num_rows", "i4"), ("state_read", "i4")])

TASK = np.dtype(
    [
        ("first_row", "i4"),
        ("num_rows", "i4"),  # 0 for padding.
        ("first_position", "i4"),
        ("pages_at", "i4"),
        ("window_pages_at", "i4"),
        ("first_split", "i4"),
        ("end_split", "i4"),
        ("first_partial", "i4"),  # None when the task has all splits of its rows.
        ("partials_per_row", "i4"),
    ]
)
"""Attention of some consecutive rows of one sequence over some splits of its keys, or the merge
of one row's splits."""

METADATA = np.dtype(
    [
        ("is_real", "i4"),
        ("sharpness", "f4"),  # log2(e) / temperature, or 0 to take the best token.
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),
        ("uniform", "f4"),
        ("forced", "i4"),
        ("num_top", "i4"),
        ("is_adjusted", "i4"),  # Whether the penalties and the fields below count.
        ("history_at", "i4"),
        ("history_length", "i4"),
        ("num_prompt_tokens", "i4"),
        ("banned_at", "i4"),
        ("num_banned", "i4"),
        ("bias_at", "i4"),
        ("bias_length", "i4"),  # Two words for each token.
        ("mask_at", "i4"),
        ("mask_length", "i4"),
    ]
)

SUMMARY = np.dtype(
    [
        ("low", "f4"),  # The least score of an allowed token. Minus infinity marks a bad logit.
        ("peak", "f4"),  # From here on, of the untouched logits, and only if logprobs are wanted.
        ("mass", "f4"),  # The sum of exp(logit - peak).
        ("top_ids", "i4", MAX_TOP_LOGPROBS),
        ("top_logits", "f4", MAX_TOP_LOGPROBS),
    ]
)
"""What the sampler's first pass notes about one block of a row."""

FILTER = np.dtype(
    [
        ("is_random", "i4"),  # Whether the row still needs a token, and the fields below count.
        ("best", "f4"),
        ("reach", "f4"),  # No token with a wider gap to `best` is kept.
        ("bins_per_gap", "f4"),
        ("first_bin", "i4"),  # The cut lies in these bins. Earlier ones are kept whole.
        ("last_bin", "i4"),
        ("top_k_bin", "i4"),  # Holds the k-th best token.
        ("num_listed", "i4"),
    ]
)
"""How far the search for a row's `top_k` and `top_p` has come."""


def words_in(record: np.dtype[np.void]) -> int:
    return record.itemsize // 4


@dataclass(frozen=True, slots=True)
class Groups:
    """The rows' choices, grouped by the expert or the adapter chosen."""

    counts: Tensor
    members: Tensor
    """`[group, rows]`: the numbers of its choices, as many as it counts."""
    num_choices: int


@dataclass(slots=True)
class Step:
    """Views of buffers that never move, for one forward pass at one padded size.

    Tables are `[n, words]`.
    """

    samples: Tensor
    rows: Tensor
    tags: Tensor
    """The tags of the rows that layers now take."""
    logit_rows: Tensor
    logit_row_tags: Tensor
    sequences: Tensor
    tasks: Mapping[Hashable, Tensor]
    """Attention's tasks, by planner."""
    words: Tensor
    """All that was sent: the tables above, then what their `..._at` fields point to."""
    results: Tensor
    """The last step's sampled tokens, until this step's replace them."""
    max_partials: int
    has_adapters: bool
    by_adapter: Groups | None = None
    """The rows of each adapter, grouped by the first layer that needs them."""

    def keep_logit_rows(self) -> None:
        self.tags, self.by_adapter = self.logit_row_tags, None
