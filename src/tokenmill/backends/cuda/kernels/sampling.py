"""Logits to tokens, as `backends.sampler` defines it, in at most three passes over a row.

A pass gives each block of a row a program. The first notes the best score of each group of tokens,
which settles a greedy row. The second fills the histogram for `top_k` and `top_p`. The third weighs
what each group keeps, so that the random number picks a group and then a token in it. The later
passes leave out the groups whose best score is too low to matter.

Blocks have one size however many rows there are, so no row can affect another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends import step as steps
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import (
    FILTER,
    METADATA,
    RESULT,
    SUMMARY,
    as_floats,
    load_float,
)
from tokenmill.backends.cuda.kernels.logit_processors import finish_scores, patch_scores
from tokenmill.backends.cuda.kernels.logprobs import summarize, write_logprobs
from tokenmill.backends.cuda.kernels.top_k_top_p import (
    LIST_CHUNK,
    NUM_BINS,
    add_to_histogram,
    bin_of,
    choose_bins,
    find_cut,
    is_filtered,
    listed_gaps,
    start_filter,
    weigh,
    weightless_gap,
)
from tokenmill.backends.cuda.records import Step

_GROUP = tl.constexpr(128)
"""The tokens in a group, which are 16 bytes for each thread of a warp."""
_GROUPS_IN_BLOCK = tl.constexpr(32)
_NO_TOKEN = tl.constexpr(steps.NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


def sample_tokens(device: Device, logits: Tensor, step: Step) -> None:
    """Writes `step.results`. Rows of `logits` may be padded; they are left as they were."""
    (num_rows, vocab_size), stride = logits.shape, logits.stride(0)
    assert logits.dtype == torch.float32 and vocab_size <= 1 << 22
    num_blocks = triton.cdiv(vocab_size, _GROUP.value * _GROUPS_IN_BLOCK.value)
    max_blocks = triton.next_power_of_2(num_blocks)
    max_groups = max_blocks * _GROUPS_IN_BLOCK.value

    def scratch(width: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return device.empty(num_rows, width, dtype=dtype)

    scores, listed = scratch(stride, torch.float32), scratch(stride)
    patched, states = scratch(triton.cdiv(vocab_size, 32)), scratch(FILTER.words)
    peaks, kept = scratch(max_groups, torch.float32), scratch(max_groups, torch.int64)
    summaries = scratch(max_blocks * SUMMARY.words)
    histogram = scratch(NUM_BINS.value, torch.int64), scratch(NUM_BINS.value)

    rows, blocks = (num_rows,), (num_rows, num_blocks)
    results, samples, words = step.results, step.samples, step.words
    shared = (peaks, scores, logits, samples, stride, vocab_size, max_groups)
    patching = (scores, patched, listed, logits, samples, words, stride, vocab_size)
    picking = (results, kept, listed, states, *histogram, *shared[1:])
    scoring = (results, summaries, logits, samples, stride, num_blocks, vocab_size, max_blocks)
    device.launch(patch_scores, rows, *patching, num_warps=8)
    device.launch(_find_peaks, blocks, summaries, patched, words, *shared, num_warps=16)
    device.launch(_find_best, rows, results, states, *histogram, summaries, *shared, num_warps=8)
    # With any more registers, a multiprocessor would run only one of these at a time.
    device.launch(_fill_histogram, blocks, *histogram, states, *shared, num_warps=16, maxnreg=64)
    device.launch(choose_bins, rows, states, *histogram, samples, num_warps=8)
    device.launch(_weigh_groups, blocks, kept, listed, states, *shared, num_warps=8)
    device.launch(_pick_token, rows, *picking, num_warps=8)
    device.launch(write_logprobs, rows, *scoring, num_warps=8)


@triton.jit
def _own_block() -> tuple[tl.tensor, tl.tensor]:
    """This program's groups, and their token ids as `[group, token]`."""
    groups = tl.program_id(1) * _GROUPS_IN_BLOCK + tl.arange(0, _GROUPS_IN_BLOCK)
    return groups, groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]


@triton.jit
def _own_scores(
    scores: tl.tensor, logits: tl.tensor, metadata: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    if tl.load(metadata + METADATA.is_adjusted) != 0:
        logits = scores
    return logits + tl.program_id(0).to(tl.int64) * stride


@triton.jit
def _find_peaks(
    summaries: tl.tensor,
    patched: tl.tensor,
    words: tl.tensor,
    peaks: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    metadata = samples + row * METADATA.words
    if tl.load(metadata + METADATA.is_real) == 0:
        return
    groups, ids = _own_block()
    offset = row.to(tl.int64) * stride
    raw = tl.load(logits + offset + ids, ids < VOCAB_SIZE, -_INFINITY)
    x = raw
    if tl.load(metadata + METADATA.is_adjusted) != 0:
        x = finish_scores(scores + offset, patched, raw, ids, metadata, words, VOCAB_SIZE)
    tl.store(peaks + row * MAX_GROUPS + groups, tl.max(x, 1))

    # Among scores, minus infinity is a token ruled out. Among logits it is a fault.
    lows = tl.where(x > -_INFINITY, x, _INFINITY)
    lows = tl.where((tl.abs(raw) < _INFINITY) | (ids >= VOCAB_SIZE), lows, -_INFINITY)
    summary = (
        summaries + (row * (MAX_GROUPS // _GROUPS_IN_BLOCK) + tl.program_id(1)) * SUMMARY.words
    )
    tl.store(as_floats(summary) + SUMMARY.low, tl.min(lows))
    num_top = tl.load(metadata + METADATA.num_top)
    if num_top >= 0:
        summarize(summary, raw, ids, num_top)


@triton.jit
def _find_best(
    results: tl.tensor,
    states: tl.tensor,
    bin_masses: tl.tensor,
    bin_counts: tl.tensor,
    summaries: tl.tensor,
    peaks: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
) -> None:
    """Gives every row its token, but for those that need a random one."""
    row = tl.program_id(0)
    state, metadata = states + row * FILTER.words, samples + row * METADATA.words
    if tl.load(metadata + METADATA.is_real) == 0:
        tl.store(state + FILTER.is_random, 0)
        return
    groups = tl.arange(0, MAX_GROUPS)
    own_peaks = tl.load(peaks + row * MAX_GROUPS + groups, groups * _GROUP < VOCAB_SIZE, -_INFINITY)
    max_blocks: tl.constexpr = MAX_GROUPS // _GROUPS_IN_BLOCK
    blocks = tl.arange(0, max_blocks)
    lows = as_floats(summaries) + (row * max_blocks + blocks) * SUMMARY.words + SUMMARY.low
    worst = tl.min(tl.load(lows, blocks * _GROUPS_IN_BLOCK * _GROUP < VOCAB_SIZE, _INFINITY))
    best = tl.max(own_peaks)

    is_usable = (worst > -_INFINITY) & (best > -_INFINITY)
    token_id = tl.where(is_usable, tl.load(metadata + METADATA.forced), _NO_TOKEN)
    is_open = is_usable & (token_id < 0)
    is_random = is_open & (load_float(metadata + METADATA.sharpness) > 0)
    if is_random:
        masses, counts = bin_masses + row * NUM_BINS, bin_counts + row * NUM_BINS
        start_filter(state, masses, counts, metadata, best - own_peaks, best - worst, VOCAB_SIZE)
    elif is_open:
        group = tl.min(tl.where(own_peaks == best, groups, MAX_GROUPS))
        ids = group * _GROUP + tl.arange(0, _GROUP)
        own = _own_scores(scores, logits, metadata, stride)
        x = tl.load(own + ids, ids < VOCAB_SIZE, -_INFINITY)
        token_id = tl.min(tl.where(x == best, ids, VOCAB_SIZE))
    tl.store(state + FILTER.is_random, is_random.to(tl.int32))
    tl.store(as_floats(state) + FILTER.best, best)
    tl.store(results + row * RESULT.words + RESULT.token_id, token_id)


@triton.jit
def _fill_histogram(
    bin_masses: tl.tensor,
    bin_counts: tl.tensor,
    states: tl.tensor,
    peaks: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    state, metadata = states + row * FILTER.words, samples + row * METADATA.words
    if (tl.load(state + FILTER.is_random) == 0) | ~is_filtered(metadata):
        return
    groups, ids = _own_block()
    best, reach = load_float(state + FILTER.best), load_float(state + FILTER.reach)
    if tl.load(metadata + METADATA.top_k) == 0:
        # top_p is then a share of the whole row's weight.
        reach = weightless_gap(metadata)
    matters = best - tl.load(peaks + row * MAX_GROUPS + groups) <= reach
    own = _own_scores(scores, logits, metadata, stride)
    gaps = best - tl.load(own + ids, matters[:, None] & (ids < VOCAB_SIZE), -_INFINITY)
    add_to_histogram(
        bin_masses + row * NUM_BINS, bin_counts + row * NUM_BINS, state, metadata, gaps
    )


@triton.jit
def _weigh_groups(
    kept: tl.tensor,
    listed: tl.tensor,
    states: tl.tensor,
    peaks: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
) -> None:
    """Sums the tokens that are sure to be kept, and lists in any order those that are in doubt."""
    row = tl.program_id(0)
    state, metadata = states + row * FILTER.words, samples + row * METADATA.words
    if tl.load(state + FILTER.is_random) == 0:
        return
    groups, ids = _own_block()
    best, top_k_bin = load_float(state + FILTER.best), tl.load(state + FILTER.top_k_bin)
    first_bin, last_bin = tl.load(state + FILTER.first_bin), tl.load(state + FILTER.last_bin)
    peak_bins = bin_of(best - tl.load(peaks + row * MAX_GROUPS + groups), state)
    matters = peak_bins <= tl.maximum(last_bin, top_k_bin)
    own = _own_scores(scores, logits, metadata, stride)
    gaps = best - tl.load(own + ids, matters[:, None] & (ids < VOCAB_SIZE), -_INFINITY)
    bins, sharpness = bin_of(gaps, state), load_float(metadata + METADATA.sharpness)
    weights = weigh(gaps, sharpness, load_float(metadata + METADATA.min_p))
    tl.store(kept + row * MAX_GROUPS + groups, tl.sum(tl.where(bins < first_bin, weights, 0), 1))

    in_doubt = ((bins >= first_bin) & (bins <= last_bin)) | (bins == top_k_bin)
    counter = state + FILTER.num_listed + tl.zeros_like(ids)
    places = tl.atomic_add(counter, 1, in_doubt, sem="relaxed")
    tl.store(listed + row.to(tl.int64) * stride + places, ids, in_doubt)


@triton.jit
def _pick_token(
    results: tl.tensor,
    kept: tl.tensor,
    listed: tl.tensor,
    states: tl.tensor,
    bin_masses: tl.tensor,
    bin_counts: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    state, metadata = states + row * FILTER.words, samples + row * METADATA.words
    if tl.load(state + FILTER.is_random) == 0:
        return
    own = _own_scores(scores, logits, metadata, stride)
    kept, listed = kept + row * MAX_GROUPS, listed + row.to(tl.int64) * stride
    sharpness, min_p = (
        load_float(metadata + METADATA.sharpness),
        load_float(metadata + METADATA.min_p),
    )
    cut = load_float(state + FILTER.reach)
    if is_filtered(metadata):
        masses, counts = bin_masses + row * NUM_BINS, bin_counts + row * NUM_BINS
        cut = find_cut(listed, own, state, masses, counts, metadata, VOCAB_SIZE)
    for start in range(0, tl.load(state + FILTER.num_listed), LIST_CHUNK):
        found, gaps = listed_gaps(listed, own, state, start)
        tl.atomic_add(
            kept + found // _GROUP, weigh(gaps, sharpness, min_p), gaps <= cut, sem="relaxed"
        )
    tl.debug_barrier()

    # Atomics take effect in L2, so read from there.
    groups = tl.arange(0, MAX_GROUPS)
    by_group = tl.load(kept + groups, groups * _GROUP < VOCAB_SIZE, 0, cache_modifier=".cg")
    total, uniform = tl.sum(by_group), load_float(metadata + METADATA.uniform)
    point = tl.minimum((total.to(tl.float64) * uniform.to(tl.float64)).to(tl.int64), total - 1)
    is_passed = tl.cumsum(by_group, 0) <= point
    point -= tl.sum(tl.where(is_passed, by_group, 0))
    first_id = tl.sum(is_passed.to(tl.int32)) * _GROUP
    ids = first_id + tl.arange(0, _GROUP)
    own_gaps = load_float(state + FILTER.best) - tl.load(own + ids, ids < VOCAB_SIZE, -_INFINITY)
    running = tl.cumsum(tl.where(own_gaps <= cut, weigh(own_gaps, sharpness, min_p), 0), 0)
    token_id = first_id + tl.sum((running <= point).to(tl.int32))
    tl.store(results + row * RESULT.words + RESULT.token_id, token_id)
