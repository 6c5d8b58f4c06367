# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Logits to tokens, as `backends.sampler` defines it.

One program takes one row and sums it in a fixed order, so no row can affect another. Nothing is
sorted: `top_k` and `top_p` each come down to a least score, which is found by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends import step as steps
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import METADATA, RESULT
from tokenmill.backends.cuda.records import Step

_BLOCK = tl.constexpr(8192)
_MAX_BLOCKS = tl.constexpr(512)
_NUM_WARPS = 16

_NO_TOKEN = tl.constexpr(steps.NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))
_FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)
_NO_ID = tl.constexpr(1 << 30)
_WEIGHT_BITS = tl.constexpr(40.0)
"""A token this many halvings less likely than the best is never drawn."""

# A token's marks: how often the output holds it, and above that two flags.
_IN_PROMPT = tl.constexpr(1 << 29)
_BANNED = tl.constexpr(1 << 30)


def sample_tokens(device: Device, logits: Tensor, step: Step) -> None:
    """Writes `step.results`. Rows of `logits` may be padded; they are left as they were."""
    (num_rows, vocab_size), stride = logits.shape, logits.stride(0)
    assert logits.dtype == torch.float32 and vocab_size <= _BLOCK.value * _MAX_BLOCKS.value
    scores = device.empty(num_rows, stride, dtype=torch.float32)
    shared = (logits, step.samples, vocab_size, stride)
    device.launch(_adjust, (num_rows,), scores, step.words, *shared, num_warps=_NUM_WARPS)
    device.launch(_sample, (num_rows,), step.results, scores, *shared, num_warps=_NUM_WARPS)
    device.launch(_describe, (num_rows,), step.results, *shared, num_warps=_NUM_WARPS)


@triton.jit
def _load_float(cell: tl.tensor) -> tl.tensor:
    return tl.load(cell).to(tl.float32, bitcast=True)


@triton.jit
def _block(row: tl.tensor, start: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    ids = start + tl.arange(0, _BLOCK)
    return ids, tl.load(row + ids, ids < vocab_size, -_INFINITY)


@triton.jit
def _adjust(
    scores: tl.tensor,
    words: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    vocab_size: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Applies penalties, bans and the mask. A logit that is not finite becomes NaN."""
    metadata = samples + tl.program_id(0) * METADATA.words
    if tl.load(metadata + METADATA.is_adjusted) == 0:
        return
    offset = tl.program_id(0).to(tl.int64) * stride
    lanes = tl.arange(0, _BLOCK)
    # The marks lie where the scores will. Integer atomics give one result in any order.
    marks = (scores + offset).to(tl.pointer_type(tl.int32))
    for start in range(0, vocab_size, _BLOCK):
        tl.store(marks + start + lanes, 0, start + lanes < vocab_size)
    tl.debug_barrier()
    history = words + tl.load(metadata + METADATA.history_at)
    num_prompt_tokens = tl.load(metadata + METADATA.num_prompt_tokens)
    num_output_tokens = tl.load(metadata + METADATA.history_length) - num_prompt_tokens
    banned = words + tl.load(metadata + METADATA.banned_at)
    _mark(marks, history, num_prompt_tokens, vocab_size, _IN_PROMPT)
    _mark(marks, history + num_prompt_tokens, num_output_tokens, vocab_size, 1)
    _mark(marks, banned, tl.load(metadata + METADATA.num_banned), vocab_size, _BANNED)
    tl.debug_barrier()

    presence = _load_float(metadata + METADATA.presence_penalty)
    frequency = _load_float(metadata + METADATA.frequency_penalty)
    repetition = _load_float(metadata + METADATA.repetition_penalty)
    mask_at, mask_length = (
        tl.load(metadata + METADATA.mask_at),
        tl.load(metadata + METADATA.mask_length),
    )
    for start in range(0, vocab_size, _BLOCK):
        ids, raw = _block(logits + offset, start, vocab_size)
        bias_at, num_biased = (
            tl.load(metadata + METADATA.bias_at),
            tl.load(metadata + METADATA.num_biased),
        )
        for at in range(bias_at, bias_at + num_biased):
            raw += tl.where(ids == tl.load(words + at), _load_float(words + at + num_biased), 0.0)
        # Atomics take effect in L2, so read from there.
        mark = tl.load(marks + ids, ids < vocab_size, 0, cache_modifier=".cg")
        count = (mark % _IN_PROMPT).to(tl.float32)
        x = tl.where(mark > 0, tl.where(raw > 0, raw / repetition, raw * repetition), raw)
        x -= tl.where(count > 0, count * frequency + presence, 0.0)
        x = tl.minimum(tl.maximum(x, -_FLOAT_MAX), _FLOAT_MAX)
        bits = tl.load(words + mask_at + ids // 32, ids // 32 < mask_length, 0)
        allowed = (mask_at < 0) | ((bits >> (ids % 32)) & 1 == 1)
        x = tl.where(allowed & (mark < _BANNED), x, -_INFINITY)
        x = tl.where(tl.abs(raw) < _INFINITY, x, float("nan"))
        tl.store(scores + offset + ids, x, ids < vocab_size)


@triton.jit
def _mark(
    marks: tl.tensor,
    token_ids: tl.tensor,
    count: tl.tensor,
    vocab_size: tl.tensor,
    MARK: tl.constexpr,
) -> None:
    for start in range(0, count, 1024):
        at = start + tl.arange(0, 1024)
        ids = tl.load(token_ids + at, at < count, -1)
        known = (ids >= 0) & (ids < vocab_size)
        if MARK == 1:
            tl.atomic_add(marks + ids, MARK, known, sem="relaxed")
        else:
            tl.atomic_or(marks + ids, MARK, known, sem="relaxed")


@triton.jit
def _sample(
    results: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    vocab_size: tl.tensor,
    stride: tl.tensor,
) -> None:
    metadata = samples + tl.program_id(0) * METADATA.words
    if tl.load(metadata + METADATA.is_real) == 0:
        return
    is_adjusted = tl.load(metadata + METADATA.is_adjusted) != 0
    offset = tl.program_id(0).to(tl.int64) * stride
    row = logits + offset
    if is_adjusted:
        row = scores + offset

    # Among adjusted scores, minus infinity is a token ruled out. Among logits it is a fault.
    peaks = tl.full([_BLOCK], -_INFINITY, tl.float32)
    peak_ids = tl.full([_BLOCK], 0, tl.int32)
    lows = tl.full([_BLOCK], _INFINITY, tl.float32)
    for start in range(0, vocab_size, _BLOCK):
        ids, x = _block(row, start, vocab_size)
        counts = (ids < vocab_size) & ~(is_adjusted & (x == -_INFINITY))
        lows = tl.where(counts, tl.where(x < _INFINITY, tl.minimum(lows, x), -_INFINITY), lows)
        peak_ids = tl.where(x > peaks, ids, peak_ids)
        peaks = tl.where(x > peaks, x, peaks)
    best, token_id = _first_peak(peaks, peak_ids)
    worst = tl.min(lows)

    sharpness, forced = (
        _load_float(metadata + METADATA.sharpness),
        tl.load(metadata + METADATA.forced),
    )
    if (worst == -_INFINITY) | (best == -_INFINITY):
        token_id = _NO_TOKEN
    elif forced >= 0:
        token_id = forced
    elif sharpness > 0:
        floor = tl.maximum(worst, best - _WEIGHT_BITS / sharpness)
        top_k, top_p = tl.load(metadata + METADATA.top_k), _load_float(metadata + METADATA.top_p)
        if top_k > 0:
            # With no sharpness, every token weighs 1.
            floor = _least_kept(row, vocab_size, floor, best, 0.0, top_k.to(tl.float32))
        if top_p < 1:
            mass, _, _ = _survey(row, vocab_size, floor, best, sharpness)
            floor = _least_kept(row, vocab_size, floor, best, sharpness, mass * top_p)
        min_p, uniform = (
            _load_float(metadata + METADATA.min_p),
            _load_float(metadata + METADATA.uniform),
        )
        token_id = _pick_token(row, vocab_size, floor, best, sharpness, min_p, uniform)
    tl.store(results + tl.program_id(0) * RESULT.words + RESULT.token_id, token_id)


@triton.jit
def _first_peak(peaks: tl.tensor, peak_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(peaks)
    return best, tl.min(tl.where(peaks == best, peak_ids, _NO_ID))


@triton.jit
def _weigh(x: tl.tensor, floor: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.where(x >= floor, tl.exp2(tl.maximum(x - best, -_FLOAT_MAX) * sharpness), 0.0)


@triton.jit
def _survey(
    row: tl.tensor, vocab_size: tl.tensor, pivot: tl.tensor, best: tl.tensor, sharpness: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the scores from `pivot` up, the least of them, and the greatest other."""
    mass = tl.full([_BLOCK], 0.0, tl.float32)
    above = tl.full([_BLOCK], _INFINITY, tl.float32)
    below = tl.full([_BLOCK], -_INFINITY, tl.float32)
    for start in range(0, vocab_size, _BLOCK):
        _, x = _block(row, start, vocab_size)
        mass += _weigh(x, pivot, best, sharpness)
        above = tl.where(x >= pivot, tl.minimum(above, x), above)
        below = tl.where(x < pivot, tl.maximum(below, x), below)
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _least_kept(
    row: tl.tensor,
    vocab_size: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """The highest score whose tokens, with all better ones, weigh `wanted`; at least `floor`.

    Each bound jumps to the nearest real score, so a peaked row takes only a few rounds.
    """
    low, high = floor, best
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        mass, above, below = _survey(row, vocab_size, pivot, best, sharpness)
        low = tl.where(mass >= wanted, above, low)
        high = tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _pick_token(
    row: tl.tensor,
    vocab_size: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    min_p: tl.tensor,
    uniform: tl.tensor,
) -> tl.tensor:
    """Picks a block by its weight, then a token within it."""
    blocks = tl.arange(0, _MAX_BLOCKS)
    masses = tl.full([_MAX_BLOCKS], 0.0, tl.float32)
    for start in range(0, vocab_size, _BLOCK):
        _, x = _block(row, start, vocab_size)
        weights = _weigh(x, floor, best, sharpness)
        mass = tl.sum(tl.where(weights >= min_p, weights, 0.0))
        masses = tl.where(blocks == start // _BLOCK, mass, masses)
    point = tl.sum(masses) * uniform
    block = _first_past(masses, blocks, point)
    point -= tl.sum(tl.where(blocks < block, masses, 0.0))
    ids, x = _block(row, block * _BLOCK, vocab_size)
    weights = _weigh(x, floor, best, sharpness)
    return _first_past(tl.where(weights >= min_p, weights, 0.0), ids, point)


@triton.jit
def _first_past(weights: tl.tensor, ids: tl.tensor, point: tl.tensor) -> tl.tensor:
    """If rounding leaves the running sum short of `point`, the last id that has any weight."""
    first = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > point), ids, _NO_ID))
    return tl.minimum(first, tl.max(tl.where(weights > 0, ids, 0)))


@triton.jit
def _describe(
    results: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    vocab_size: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Adds the logprobs of the sampled token and of the best few, for the rows that ask."""
    metadata = samples + tl.program_id(0) * METADATA.words
    result = results + tl.program_id(0) * RESULT.words
    num_top, token_id = tl.load(metadata + METADATA.num_top), tl.load(result + RESULT.token_id)
    if (tl.load(metadata + METADATA.is_real) == 0) | (num_top < 0) | (token_id < 0):
        return
    row = logits + tl.program_id(0).to(tl.int64) * stride
    best, rival_id = _next_best(row, vocab_size, _INFINITY, 0)
    masses = tl.full([_BLOCK], 0.0, tl.float32)
    for start in range(0, vocab_size, _BLOCK):
        _, x = _block(row, start, vocab_size)
        masses += tl.exp(x - best)
    log_mass = tl.log(tl.sum(masses))

    floats = result.to(tl.pointer_type(tl.float32))
    logit = tl.load(row + token_id, token_id < vocab_size, -_INFINITY)
    tl.store(floats + RESULT.logprob, logit - best - log_mass)
    rival = best
    for rank in range(num_top):
        if rank > 0:
            rival, rival_id = _next_best(row, vocab_size, rival, rival_id)
        tl.store(result + RESULT.top_ids + rank, tl.where(rival > -_INFINITY, rival_id, _NO_TOKEN))
        tl.store(floats + RESULT.top_logprobs + rank, rival - best - log_mass)


@triton.jit
def _next_best(
    row: tl.tensor, vocab_size: tl.tensor, last: tl.tensor, last_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """What follows `last` in the order of falling logit and then rising id."""
    peaks = tl.full([_BLOCK], -_INFINITY, tl.float32)
    peak_ids = tl.full([_BLOCK], 0, tl.int32)
    for start in range(0, vocab_size, _BLOCK):
        ids, x = _block(row, start, vocab_size)
        better = (x > peaks) & ((x < last) | ((x == last) & (ids > last_id)))
        peak_ids = tl.where(better, ids, peak_ids)
        peaks = tl.where(better, x, peaks)
    best, best_id = _first_peak(peaks, peak_ids)
    return best, best_id
