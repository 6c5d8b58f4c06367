"""Logits to tokens in plain torch, on any device: the definition that the kernels are held to.

Probabilities become 64-bit integers before they are summed. Integer sums do not depend on their
order, so a row's token does not depend on the rows beside it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.step import NO_TOKEN, SamplingMetadata, Token

_UNITS = 2.0**40
"""The best token's weight. Sums stay within 64 bits for vocabularies up to 2**22."""
_FLOAT_MAX = torch.finfo(torch.float32).max
_ROWS_AT_ONCE = 32
"""Bounds the 64-bit temporaries."""


def sample(logits: Tensor, samples: Sequence[SamplingMetadata]) -> list[Token]:
    """One token for each row of `logits`, which is left as it was."""
    tokens: list[Token] = []
    for start in range(0, len(samples), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        tokens += _sample_rows(logits[rows].float(), samples[rows])
    return tokens


def _sample_rows(logits: Tensor, samples: Sequence[SamplingMetadata]) -> list[Token]:
    scores = logits.clone()
    for row, metadata in zip(scores, samples, strict=True):
        _add_bias(row, metadata)
        _penalize(row, metadata)
        _restrict(row, metadata)
    best, ids = scores.max(dim=1)
    usable = logits.isfinite().all(dim=1) & best.isfinite()

    random = [row for row, metadata in enumerate(samples) if metadata.sampling.temperature > 0]
    if random:
        gaps = (scores[random] - best[random, None]).nan_to_num(-torch.inf, 0, -torch.inf)
        ids[random] = _sample_randomly(gaps, [samples[row] for row in random])
    chosen = torch.where(usable, ids, NO_TOKEN).tolist()
    return [_describe(*row) for row in zip(logits, chosen, samples, strict=True)]


def _add_bias(scores: Tensor, metadata: SamplingMetadata) -> None:
    if metadata.sampling.logit_bias:
        ids, biases = zip(*metadata.sampling.logit_bias, strict=True)
        scores[list(ids)] += scores.new_tensor(biases)


def _penalize(scores: Tensor, metadata: SamplingMetadata) -> None:
    if metadata.history is None:
        return
    sampling = metadata.sampling
    history = torch.from_numpy(metadata.history.astype(np.int64)).to(scores.device)
    seen = history[history >= 0]
    values, penalty = scores[seen], sampling.repetition_penalty
    scores[seen] = torch.where(values > 0, values / penalty, values * penalty)
    counts = torch.bincount(history[metadata.num_prompt_tokens :], minlength=len(scores))
    scores -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    scores.clamp_(-_FLOAT_MAX, _FLOAT_MAX)


def _restrict(scores: Tensor, metadata: SamplingMetadata) -> None:
    if metadata.banned:
        scores[list(metadata.banned)] = -torch.inf
    if metadata.allowed is not None:
        bits = np.unpackbits(metadata.allowed.view(np.uint8), count=len(scores), bitorder="little")
        scores.masked_fill_(torch.from_numpy(bits == 0).to(scores.device), -torch.inf)


def _sample_randomly(gaps: Tensor, samples: Sequence[SamplingMetadata]) -> Tensor:
    """`gaps` is each score less the row's best."""

    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=gaps.device)[:, None]

    samplings = [metadata.sampling for metadata in samples]
    temperatures = column([each.temperature for each in samplings])

    def weigh(gaps: Tensor) -> Tensor:
        return ((gaps / temperatures).exp() * _UNITS).long()

    weights, size = weigh(gaps), gaps.shape[1]
    if any(each.top_k or each.top_p < 1 for each in samplings):
        ordered = _sort_descending(gaps)
        last = column([min(each.top_k or size, size) - 1 for each in samplings]).long()
        running = (weigh(ordered) * (ordered >= ordered.gather(1, last))).cumsum(dim=1)
        total = running[:, -1:]
        wanted = (total * column([each.top_p for each in samplings])).ceil().long()
        last = torch.searchsorted(running, wanted.minimum(total))
        weights *= gaps >= ordered.gather(1, last)
    weights *= weights >= column([each.min_p for each in samplings]) * _UNITS

    running = weights.cumsum(dim=1)
    total = running[:, -1:]
    point = (total * column([metadata.uniform for metadata in samples])).long().minimum(total - 1)
    return (running <= point).sum(dim=1)


def _sort_descending(rows: Tensor) -> Tensor:
    if rows.is_cpu:
        # numpy's vectorized sort is many times faster than torch's.
        return torch.from_numpy(-np.sort(-rows.numpy()))
    return rows.sort(descending=True).values


def _describe(logits: Tensor, token_id: int, metadata: SamplingMetadata) -> Token:
    if token_id != NO_TOKEN and metadata.forced is not None:
        token_id = metadata.forced
    if token_id == NO_TOKEN or metadata.num_top is None:
        return Token(token_id)
    logprobs = logits.log_softmax(dim=0)
    top: list[tuple[int, float]] = []
    if metadata.num_top:
        # topk breaks ties as it likes; the lowest id must win.
        floor = logits.topk(min(metadata.num_top, len(logits))).values[-1]
        ids = (logits >= floor).nonzero()[:, 0]
        ids = ids[logits[ids].argsort(descending=True, stable=True)[: metadata.num_top]]
        top = list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    return Token(token_id, logprobs[token_id].item(), tuple(top))
