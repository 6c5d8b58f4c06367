"""Attention's running softmax: how the splits of a row's keys become one result."""

import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import LOG2_E, TASK

NO_SCORE = tl.constexpr(-1e30)
"""The peak before any key is seen. Finite, so that the difference of two is no NaN."""
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_SPLITS_AT_ONCE = tl.constexpr(16)


@triton.jit
def nothing_seen(
    LANES: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest score, and the sums of weights and of weighted values, both relative to it."""
    return (
        tl.full([LANES], NO_SCORE, tl.float32),
        tl.full([LANES], 0.0, tl.float32),
        tl.full([LANES, BLOCK_DIM], 0.0, tl.float32),
    )


@triton.jit
def fold(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    split_peak: tl.tensor,
    split_mass: tl.tensor,
    split_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, split_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak)
    return (
        new_peak,
        tl.fma(split_mass, new, mass * old),
        tl.fma(split_total, new[:, None], total * old[:, None]),
    )


@triton.jit
def sum_in_any_order(weights: tl.tensor) -> tl.tensor:
    """Sums up to 128 weights in [0, 1] for each lane. They are added as whole multiples of 2**-23,
    which is exact, so the way in which a tile is spread over threads cannot change the sum."""
    multiples = (weights + 1.0).to(tl.int32, bitcast=True) - _BITS_OF_ONE
    return tl.sum(multiples, axis=1).to(tl.float32) * 2.0**-23


@triton.jit
def normalized(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        mass += tl.exp2(tl.fma(tl.load(sinks + heads), LOG2_E, -peak))
    return total * tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass)[:, None]


@triton.jit(do_not_specialize=["window"])
def merge_splits(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    merges: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program finishes one head of a row whose splits went to several tasks."""
    merge = merges + tl.program_id(1) * TASK.words
    if tl.load(merge + TASK.num_rows) == 0:
        return
    position = tl.load(merge + TASK.first_position)
    first_partial, end_split = tl.load(merge + TASK.first_partial), tl.load(merge + TASK.end_split)
    head, dims = tl.program_id(0), tl.arange(0, BLOCK_DIM)[None, :]
    peak, mass, total = nothing_seen(1, BLOCK_DIM)
    for first in range(tl.maximum(position - window + 1, 0) // SPLIT, end_split, _SPLITS_AT_ONCE):
        # Unrolled, so that the loads of several splits wait for memory together.
        for later in tl.static_range(_SPLITS_AT_ONCE):
            live = first + later < end_split
            cell = (first_partial + first + later) * NUM_HEADS + head
            split_peak = tl.load(scales + 2 * cell, live, NO_SCORE)
            split_mass = tl.load(scales + 2 * cell + 1, live, 0.0)
            split_total = tl.load(sums + cell * HEAD_DIM + dims, live & (dims < HEAD_DIM), 0.0)
            peak, mass, total = fold(peak, mass, total, split_peak, split_mass, split_total)
    row_head = tl.load(merge + TASK.first_row) * NUM_HEADS + head
    result = normalized(peak, mass, total, sinks, head + tl.arange(0, 1))
    tl.store(out + row_head * HEAD_DIM + dims, result, dims < HEAD_DIM)
