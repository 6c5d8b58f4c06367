"""The record that the C and Triton samplers write for each row, and how it becomes a `Token`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import MAX_TOP_LOGPROBS, NO_TOKEN, Token

RESULT = np.dtype(
    [
        ("token_id", "i4"),
        ("logprob", "f4"),
        ("top_ids", "i4", MAX_TOP_LOGPROBS),  # NO_TOKEN once the vocabulary has run out.
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)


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
