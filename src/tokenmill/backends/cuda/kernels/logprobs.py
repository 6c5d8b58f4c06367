"""Logprobs, from what the sampler's first pass notes about each block of untouched logits."""

import triton
import triton.language as tl

from tokenmill.backends import step
from tokenmill.backends.cuda.kernels.common import METADATA, RESULT, SUMMARY, as_floats

_NO_TOKEN = tl.constexpr(step.NO_TOKEN)
_NO_ID = tl.constexpr(1 << 30)
_RANKS = tl.constexpr(triton.next_power_of_2(step.MAX_TOP_LOGPROBS))


@triton.jit
def summarize(summary: tl.tensor, logits: tl.tensor, ids: tl.tensor, num_top: tl.tensor) -> None:
    peak = tl.max(logits)
    tl.store(as_floats(summary) + SUMMARY.peak, peak)
    tl.store(as_floats(summary) + SUMMARY.mass, tl.sum(tl.exp(logits - peak)))
    for rank in range(num_top):
        logit, token_id, logits = _take_best(logits, ids)
        tl.store(summary + SUMMARY.top_ids + rank, token_id)
        tl.store(as_floats(summary) + SUMMARY.top_logits + rank, logit)


@triton.jit
def _take_best(logits: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best logit, its lowest id, and the logits without it."""
    best = tl.max(logits)
    token_id = tl.min(tl.where(logits == best, ids, _NO_ID))
    return best, token_id, tl.where(ids == token_id, float("-inf"), logits)


@triton.jit
def write_logprobs(
    results: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    stride: tl.tensor,
    num_blocks: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
) -> None:
    """Writes the logprobs of the sampled token and of the best few, for the rows that ask."""
    metadata = samples + tl.program_id(0) * METADATA.words
    result = results + tl.program_id(0) * RESULT.words
    num_top, token_id = tl.load(metadata + METADATA.num_top), tl.load(result + RESULT.token_id)
    if (tl.load(metadata + METADATA.is_real) == 0) | (num_top < 0) | (token_id < 0):
        return
    blocks = tl.arange(0, MAX_BLOCKS)
    summary = summaries + (tl.program_id(0) * MAX_BLOCKS + blocks) * SUMMARY.words
    peaks = tl.load(as_floats(summary) + SUMMARY.peak, blocks < num_blocks, float("-inf"))
    masses = tl.load(as_floats(summary) + SUMMARY.mass, blocks < num_blocks, 0.0)
    best = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - best)))
    row = logits + tl.program_id(0).to(tl.int64) * stride
    logit = tl.load(row + token_id, token_id < VOCAB_SIZE, float("-inf"))
    tl.store(as_floats(result) + RESULT.logprob, logit - best - log_mass)

    ranks = tl.arange(0, _RANKS)[None, :]
    noted = (blocks < num_blocks)[:, None] & (ranks < num_top)
    ids = tl.load(summary[:, None] + SUMMARY.top_ids + ranks, noted, _NO_ID)
    rivals = tl.load(as_floats(summary)[:, None] + SUMMARY.top_logits + ranks, noted, float("-inf"))
    for rank in range(num_top):
        rival, rival_id, rivals = _take_best(rivals, ids)
        rival_id = tl.where(rival > float("-inf"), rival_id, _NO_TOKEN)
        tl.store(result + RESULT.top_ids + rank, rival_id)
        tl.store(as_floats(result) + RESULT.top_logprobs + rank, rival - best - log_mass)
