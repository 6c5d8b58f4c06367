"""Turns logits into scores: logit_bias, penalties, bans and the mask.

All but the mask name few tokens, so one program for each row patches just those. The sampler's
first pass then takes every other score from the logits.
"""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import METADATA, load_float

_CHUNK = tl.constexpr(1024)
_FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def patch_scores(
    scores: tl.tensor,
    patched: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Sets a bit of `patched` for each score that it writes. `counts` is scratch."""
    metadata = samples + tl.program_id(0) * METADATA.words
    if tl.load(metadata + METADATA.is_adjusted) == 0:
        return
    offset = tl.program_id(0).to(tl.int64) * stride
    scores, counts, logits = scores + offset, counts + offset, logits + offset
    num_words: tl.constexpr = (VOCAB_SIZE + 31) // 32
    patched += tl.program_id(0) * num_words
    lanes = tl.arange(0, _CHUNK)
    history = words + tl.load(metadata + METADATA.history_at)
    history_length = tl.load(metadata + METADATA.history_length)
    biased = words + tl.load(metadata + METADATA.bias_at)
    num_biased = tl.load(metadata + METADATA.bias_length) // 2

    for start in range(0, num_words, _CHUNK):
        tl.store(patched + start + lanes, 0, start + lanes < num_words)
    for start in range(0, history_length, _CHUNK):
        ids, known = _ids_at(history, start, history_length, VOCAB_SIZE)
        tl.store(scores + ids, tl.load(logits + ids, known), known)
        tl.store(counts + ids, 0, known)
    tl.debug_barrier()

    for start in range(0, num_biased, _CHUNK):
        ids, known = _ids_at(biased, start, num_biased, VOCAB_SIZE)
        bias = tl.load(biased + num_biased + start + lanes, known, 0).to(tl.float32, bitcast=True)
        tl.store(scores + ids, tl.load(logits + ids, known) + bias, known)
    for start in range(tl.load(metadata + METADATA.num_prompt_tokens), history_length, _CHUNK):
        ids, known = _ids_at(history, start, history_length, VOCAB_SIZE)
        tl.atomic_add(counts + ids, 1, known, sem="relaxed")
    tl.debug_barrier()

    presence = load_float(metadata + METADATA.presence_penalty)
    frequency = load_float(metadata + METADATA.frequency_penalty)
    repetition = load_float(metadata + METADATA.repetition_penalty)
    for start in range(0, history_length, _CHUNK):
        ids, known = _ids_at(history, start, history_length, VOCAB_SIZE)
        # A token may occur many times. Whichever lane sets its bit applies the penalties, once.
        is_first = _set_bits(patched, ids, known)
        # Atomics take effect in L2, so read from there.
        count = tl.load(counts + ids, is_first, 0, cache_modifier=".cg").to(tl.float32)
        x = tl.load(scores + ids, is_first, 0.0, cache_modifier=".cg")
        x = tl.where(x > 0, x / repetition, x * repetition)
        x -= tl.where(count > 0, count * frequency + presence, 0.0)
        tl.store(scores + ids, tl.minimum(tl.maximum(x, -_FLOAT_MAX), _FLOAT_MAX), is_first)
    tl.debug_barrier()

    for start in range(0, num_biased, _CHUNK):
        ids, known = _ids_at(biased, start, num_biased, VOCAB_SIZE)
        _set_bits(patched, ids, known)
    banned = words + tl.load(metadata + METADATA.banned_at)
    num_banned = tl.load(metadata + METADATA.num_banned)
    for start in range(0, num_banned, _CHUNK):
        ids, known = _ids_at(banned, start, num_banned, VOCAB_SIZE)
        _set_bits(patched, ids, known)
        tl.store(scores + ids, float("-inf"), known)


@triton.jit
def _ids_at(
    token_ids: tl.tensor, start: tl.tensor, end: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = start + tl.arange(0, _CHUNK)
    ids = tl.load(token_ids + at, at < end, -1)
    return ids, (ids >= 0) & (ids < VOCAB_SIZE)


@triton.jit
def _set_bits(bitmap: tl.tensor, ids: tl.tensor, known: tl.tensor) -> tl.tensor:
    """Gives the lanes that found their bit clear."""
    bits = 1 << (ids & 31)
    before = tl.atomic_or(bitmap + (ids >> 5), bits, known, sem="relaxed")
    return known & (before & bits == 0)


@triton.jit
def _get_bits(bitmap: tl.tensor, ids: tl.tensor, num_words: tl.tensor) -> tl.tensor:
    return (tl.load(bitmap + (ids >> 5), ids >> 5 < num_words, 0) >> (ids & 31)) & 1 == 1


@triton.jit
def finish_scores(
    scores: tl.tensor,
    patched: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    metadata: tl.tensor,
    words: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """Writes and gives the scores of `ids`, whose `logits` are loaded. `scores` is their row."""
    num_words: tl.constexpr = (VOCAB_SIZE + 31) // 32
    is_patched = _get_bits(patched + tl.program_id(0) * num_words, ids, num_words)
    x = tl.where(is_patched, tl.load(scores + ids, is_patched, 0.0), logits)
    mask_at = tl.load(metadata + METADATA.mask_at)
    if mask_at >= 0:
        allowed = _get_bits(words + mask_at, ids, tl.load(metadata + METADATA.mask_length))
        x = tl.where(allowed, x, float("-inf"))
    tl.store(scores + ids, x, ids < VOCAB_SIZE)
    return x
