"""Finds where `top_k` and `top_p` cut a row, with no sort.

A token's gap is the best score less its own. A histogram of the gaps shows which bins the cut can
lie in. The few tokens of those bins are listed, and bisection over the list finds the very token.
Weights are integers, as in `backends.sampler`, so no order of adding them changes a sum.
"""

import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import FILTER, METADATA, as_floats, load_float

NUM_BINS = tl.constexpr(2048)
_OUT_OF_REACH = tl.constexpr(NUM_BINS.value - 1)
"""The last bin, of tokens that are known not to be kept."""
_WEIGHT_BITS = tl.constexpr(40)
_UNITS = tl.constexpr(2.0**_WEIGHT_BITS.value)
"""The best token's weight."""
LIST_CHUNK = tl.constexpr(512)


@triton.jit
def weigh(gaps: tl.tensor, sharpness: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    ratios = tl.exp2(-gaps * sharpness)
    return (tl.where(ratios >= min_p, ratios, 0.0) * _UNITS).to(tl.int64)


@triton.jit
def weightless_gap(metadata: tl.tensor) -> tl.tensor:
    """The gap past which a token's weight is 0."""
    return 1 / load_float(metadata + METADATA.sharpness) * _WEIGHT_BITS


@triton.jit
def bin_of(gaps: tl.tensor, state: tl.tensor) -> tl.tensor:
    places = tl.minimum(gaps * load_float(state + FILTER.bins_per_gap), _OUT_OF_REACH - 1)
    # A wrong best score gives a gap below 0. Set-up must live to report that.
    bins = tl.maximum(places.to(tl.int32), 0)
    return tl.where(gaps <= load_float(state + FILTER.reach), bins, _OUT_OF_REACH)


@triton.jit
def is_filtered(metadata: tl.tensor) -> tl.tensor:
    return (tl.load(metadata + METADATA.top_k) > 0) | (load_float(metadata + METADATA.top_p) < 1)


@triton.jit
def start_filter(
    state: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    metadata: tl.tensor,
    peak_gaps: tl.tensor,
    widest_gap: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Bounds the gap of a kept token, so that most tokens never touch the histogram."""
    sharpness = load_float(metadata + METADATA.sharpness)
    top_k, top_p = tl.load(metadata + METADATA.top_k), load_float(metadata + METADATA.top_p)
    reach = tl.minimum(widest_gap, weightless_gap(metadata))
    if top_k > 0:
        if top_k <= peak_gaps.numel:
            reach = tl.minimum(reach, _kth_least(peak_gaps, top_k))
    elif top_p < 1:
        # All tokens past this together weigh less than half of what top_p cuts off.
        reach = tl.minimum(reach, tl.log2(2.0 * VOCAB_SIZE / (1 - top_p)) / sharpness)
    tl.store(as_floats(state) + FILTER.reach, reach)
    tl.store(as_floats(state) + FILTER.bins_per_gap, 1 / tl.maximum(reach, 1e-30) * _OUT_OF_REACH)
    tl.store(state + FILTER.num_listed, 0)
    tl.store(masses + tl.arange(0, NUM_BINS), 0)
    tl.store(counts + tl.arange(0, NUM_BINS), 0)


@triton.jit
def _kth_least(gaps: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Finds the gap a bit at a time, since floats without a sign are ordered as their bits are."""
    bits = tl.abs(gaps).to(tl.int32, bitcast=True)
    found, bit = tl.full([], 0, tl.int32), tl.full([], 1 << 30, tl.int32)
    while bit > 0:
        found = tl.where(tl.sum((bits < found + bit).to(tl.int32)) < k, found + bit, found)
        bit >>= 1
    return found.to(tl.float32, bitcast=True)


@triton.jit
def add_to_histogram(
    masses: tl.tensor, counts: tl.tensor, state: tl.tensor, metadata: tl.tensor, gaps: tl.tensor
) -> None:
    weights = weigh(gaps, load_float(metadata + METADATA.sharpness), 0.0)
    bins = bin_of(gaps, state)
    tl.atomic_add(masses + bins, weights, bins < _OUT_OF_REACH, sem="relaxed")
    if tl.load(metadata + METADATA.top_k) > 0:
        tl.atomic_add(counts + bins, 1, bins < _OUT_OF_REACH, sem="relaxed")
    else:
        rest = tl.sum(tl.where(bins < _OUT_OF_REACH, 0, weights))
        tl.atomic_add(masses + _OUT_OF_REACH, rest, sem="relaxed")


@triton.jit
def _share(mass: tl.tensor, metadata: tl.tensor) -> tl.tensor:
    """The weight that `top_p` keeps of `mass`, at the least."""
    top_p = load_float(metadata + METADATA.top_p).to(tl.float64)
    return tl.maximum(tl.minimum(tl.ceil(mass.to(tl.float64) * top_p).to(tl.int64), mass), 1)


@triton.jit
def _sum_before(histogram: tl.tensor, end: tl.tensor) -> tl.tensor:
    bins = tl.arange(0, NUM_BINS)
    return tl.sum(tl.load(histogram + bins, bins < end, 0))


@triton.jit
def choose_bins(
    states: tl.tensor, bin_masses: tl.tensor, bin_counts: tl.tensor, samples: tl.tensor
) -> None:
    row = tl.program_id(0)
    state, metadata = states + row * FILTER.words, samples + row * METADATA.words
    if tl.load(state + FILTER.is_random) == 0:
        return
    first_bin, last_bin = (
        tl.full([], _OUT_OF_REACH, tl.int32),
        tl.full([], _OUT_OF_REACH - 1, tl.int32),
    )
    top_k_bin = tl.full([], -1, tl.int32)
    if is_filtered(metadata):
        bins, top_k = tl.arange(0, NUM_BINS), tl.load(metadata + METADATA.top_k)
        masses = tl.load(bin_masses + row * NUM_BINS + bins)
        least = tl.sum(masses)
        most = least
        if top_k > 0:
            running_count = tl.cumsum(tl.load(bin_counts + row * NUM_BINS + bins), 0)
            top_k_bin = tl.minimum(tl.sum((running_count < top_k).to(tl.int32)), _OUT_OF_REACH - 1)
            # top_p is a share of what top_k keeps, which is only known to lie between these.
            least = tl.sum(tl.where(bins < top_k_bin, masses, 0))
            most = tl.sum(tl.where(bins <= top_k_bin, masses, 0))
        running = tl.cumsum(masses, 0)
        first_bin = tl.sum((running < _share(least, metadata)).to(tl.int32))
        last_bin = tl.sum((running < _share(most, metadata)).to(tl.int32))
    tl.store(state + FILTER.first_bin, first_bin)
    tl.store(state + FILTER.last_bin, last_bin)
    tl.store(state + FILTER.top_k_bin, top_k_bin)


@triton.jit
def listed_gaps(
    listed: tl.tensor, scores: tl.tensor, state: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk of the list's ids and gaps. Past its end the gaps are infinite."""
    at = start + tl.arange(0, LIST_CHUNK)
    inside = at < tl.load(state + FILTER.num_listed)
    ids = tl.load(listed + at, inside, 0)
    return ids, load_float(state + FILTER.best) - tl.load(scores + ids, inside, float("-inf"))


@triton.jit
def find_cut(
    listed: tl.tensor,
    scores: tl.tensor,
    state: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    metadata: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """The widest gap that is kept."""
    cut, sharpness = load_float(state + FILTER.reach), load_float(metadata + METADATA.sharpness)
    top_k = tl.minimum(tl.load(metadata + METADATA.top_k), VOCAB_SIZE)
    if top_k > 0:
        top_k_bin = tl.load(state + FILTER.top_k_bin)
        # With no sharpness, every token weighs as much as the best.
        wanted = (top_k - _sum_before(counts, top_k_bin)).to(tl.int64) << _WEIGHT_BITS
        cut = _bisect(listed, scores, state, top_k_bin, cut, 0.0, wanted)
        total, _, _ = _split(listed, scores, state, top_k_bin, cut, sharpness)
        total += _sum_before(masses, top_k_bin)
    else:
        total = _sum_before(masses, NUM_BINS)
    first_bin = tl.load(state + FILTER.first_bin)
    wanted = _share(total, metadata) - _sum_before(masses, first_bin)
    return _bisect(listed, scores, state, first_bin, cut, sharpness, wanted)


@triton.jit
def _bisect(
    listed: tl.tensor,
    scores: tl.tensor,
    state: tl.tensor,
    first_bin: tl.tensor,
    high: tl.tensor,
    sharpness: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """The least gap within which the listed tokens from `first_bin` on weigh `wanted`, or `high`.

    Each bound jumps to the nearest real gap, so the rounds grow with the log of the list's length.
    """
    low = tl.full([], 0.0, tl.float32)
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((middle > low) & (middle < high), middle, low)
        mass, below, above = _split(listed, scores, state, first_bin, pivot, sharpness)
        low = tl.where(mass >= wanted, low, above)
        high = tl.where(mass >= wanted, below, high)
    return high


@triton.jit
def _split(
    listed: tl.tensor,
    scores: tl.tensor,
    state: tl.tensor,
    first_bin: tl.tensor,
    pivot: tl.tensor,
    sharpness: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the gaps up to `pivot`, the widest of them, and the least of the others."""
    mass = tl.full([LIST_CHUNK], 0, tl.int64)
    below = tl.full([LIST_CHUNK], 0.0, tl.float32)
    above = tl.full([LIST_CHUNK], float("inf"), tl.float32)
    for start in range(0, tl.load(state + FILTER.num_listed), LIST_CHUNK):
        _, gaps = listed_gaps(listed, scores, state, start)
        gaps = tl.where(bin_of(gaps, state) >= first_bin, gaps, float("inf"))
        mass += tl.where(gaps <= pivot, weigh(gaps, sharpness, 0.0), 0)
        below = tl.where(gaps <= pivot, tl.maximum(below, gaps), below)
        above = tl.where(gaps <= pivot, above, tl.minimum(above, gaps))
    return tl.sum(mass), tl.max(below), tl.min(above)
