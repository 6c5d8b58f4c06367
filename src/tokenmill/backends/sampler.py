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
_DIGIT_BITS = 8
_FLOAT_MAX = torch.finfo(torch.float32).max
_ROWS_AT_ONCE = 32
"""Bounds the 64-bit temporaries."""


def sample(logits: Tensor, draws: Sequence[SamplingMetadata]) -> list[Token]:
    """One token for each row of `logits`, which is left as it was."""
    tokens: list[Token] = []
    for start in range(0, len(draws), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        tokens += _sample_rows(logits[rows].float(), draws[rows])
    return tokens


def _sample_rows(logits: Tensor, draws: Sequence[SamplingMetadata]) -> list[Token]:
    scores = logits.clone()
    for row, draw in zip(scores, draws, strict=True):
        _penalize(row, draw)
        _restrict(row, draw)
    best, ids = scores.max(dim=1)
    usable = logits.isfinite().all(dim=1) & best.isfinite()

    random = [row for row, draw in enumerate(draws) if draw.sampling.temperature > 0]
    if random:
        gaps = (scores[random] - best[random, None]).nan_to_num(-torch.inf, 0, -torch.inf)
        ids[random] = _draw(gaps, [draws[row] for row in random])
    chosen = torch.where(usable, ids, NO_TOKEN).tolist()
    return [_describe(*row) for row in zip(logits, chosen, draws, strict=True)]


def _penalize(scores: Tensor, draw: SamplingMetadata) -> None:
    if draw.history is None:
        return
    sampling = draw.sampling
    history = torch.from_numpy(draw.history.astype(np.int64)).to(scores.device)
    seen = history[history >= 0]
    values, penalty = scores[seen], sampling.repetition_penalty
    scores[seen] = torch.where(values > 0, values / penalty, values * penalty)
    counts = torch.bincount(history[draw.num_prompt_tokens :], minlength=len(scores))
    scores -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    scores.clamp_(-_FLOAT_MAX, _FLOAT_MAX)


def _restrict(scores: Tensor, draw: SamplingMetadata) -> None:
    if draw.banned:
        scores[list(draw.banned)] = -torch.inf
    if draw.allowed is not None:
        bits = np.unpackbits(draw.allowed.view(np.uint8), count=len(scores), bitorder="little")
        scores.masked_fill_(torch.from_numpy(bits == 0).to(scores.device), -torch.inf)


def _draw(gaps: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    """`gaps` is each score less the row's best."""

    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=gaps.device)[:, None]

    samplings = [draw.sampling for draw in draws]
    # A gap's bits, read as an integer, rise as the token gets worse.
    ranks = gaps.abs().view(torch.int32).long()
    weights = ((gaps / column([each.temperature for each in samplings])).exp() * _UNITS).long()
    if any(each.top_k for each in samplings):
        counts = column([min(each.top_k or gaps.shape[1], gaps.shape[1]) for each in samplings])
        weights *= ranks <= _rank_reaching(ranks, torch.ones_like(ranks), counts.long())
    if any(each.top_p < 1 for each in samplings):
        total = weights.sum(dim=1, keepdim=True)
        wanted = (total * column([each.top_p for each in samplings])).ceil().long()
        weights *= ranks <= _rank_reaching(ranks, weights, wanted.clamp(min=1).minimum(total))
    weights *= weights >= column([each.min_p for each in samplings]) * _UNITS

    running = weights.cumsum(dim=1)
    total = running[:, -1:]
    point = (total * column([draw.uniform for draw in draws])).long().minimum(total - 1)
    return (running <= point).sum(dim=1)


def _rank_reaching(ranks: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """The least rank whose tokens, with all better ones, weigh `wanted`: a digit at a time."""
    found = torch.zeros_like(wanted)
    radix = 1 << _DIGIT_BITS
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        in_play = weights * (ranks >> (shift + _DIGIT_BITS) == found)
        by_digit = weights.new_zeros(len(ranks), radix)
        running = by_digit.scatter_add_(1, (ranks >> shift) % radix, in_play).cumsum(dim=1)
        digit = (running < wanted).sum(dim=1, keepdim=True).clamp(max=radix - 1)
        wanted = wanted - (running - by_digit).gather(1, digit)
        found = found * radix + digit
    return found


def _describe(logits: Tensor, token_id: int, draw: SamplingMetadata) -> Token:
    if token_id != NO_TOKEN and draw.forced is not None:
        token_id = draw.forced
    if token_id == NO_TOKEN or draw.num_top is None:
        return Token(token_id)
    logprobs = logits.log_softmax(dim=0)
    top: list[tuple[int, float]] = []
    if draw.num_top:
        # topk breaks ties as it likes; the lowest id must win.
        floor = logits.topk(min(draw.num_top, len(logits))).values[-1]
        ids = (logits >= floor).nonzero()[:, 0]
        ids = ids[logits[ids].argsort(descending=True, stable=True)[: draw.num_top]]
        top = list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    return Token(token_id, logprobs[token_id].item(), tuple(top))
