"""Attention on a latent cache, `[page, slot, dimension]`, in which a key ends in its own value.

It takes the tasks of `attention.py`, and the same reasons give a row the same bits in any step.
A split is long here, since its partial sums, one for each head, would else outweigh its keys.
"""

import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import LOG2_E, PAGE_SIZE, TASK, pointer_in
from tokenmill.backends.cuda.kernels.rotary import turn
from tokenmill.backends.cuda.kernels.softmax import fold, normalized, nothing_seen


@triton.jit
def _attend_to_keys(
    turned_query: tl.tensor,
    latent_query: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SKIPS_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    LANES: tl.constexpr = latent_query.shape[0]
    LATENT: tl.constexpr = latent_query.shape[1]
    slots, turned_dims = tl.arange(0, BLOCK_KEYS), tl.arange(0, turned_query.shape[1])[None, :]
    peak, mass, total = nothing_seen(LANES, LATENT)
    first_position = tl.min(positions)
    next_pages = tl.load(pages + (start + slots) // PAGE_SIZE, start + slots < end, 0)
    for first in range(start, end, BLOCK_KEYS):
        places = next_pages.to(tl.int64) * PAGE_SIZE + slots % PAGE_SIZE
        keys = cache + places[:, None] * (TURNED + LATENT)
        # Slots past the end may hold NaN, which a weight of zero would not cancel.
        is_cached = (first + slots < end)[:, None]
        turned = tl.load(keys + turned_dims, is_cached & (turned_dims < TURNED), 0.0)
        latents = tl.load(keys + TURNED + tl.arange(0, LATENT)[None, :], is_cached, 0.0)
        # Loaded a turn early, so that Triton fetches the next keys during the arithmetic.
        later = first + BLOCK_KEYS + slots
        next_pages = tl.load(pages + later // PAGE_SIZE, later < end, 0)

        # On Hopper, both warpgroups compute all of a product that Triton sees feeding another.
        # It does not see through a scaled sum, or a branch.
        scores = tl.dot(turned_query, tl.trans(turned)) * (SCALE * LOG2_E)
        scores = tl.fma(tl.dot(latent_query, tl.trans(latents)), SCALE * LOG2_E, scores)
        hides_keys = (first + BLOCK_KEYS > first_position) | (first == 0)
        if hides_keys if LANES >= 64 else True:
            is_seen = (first + slots)[None, :] <= positions[:, None]
            if SKIPS_FIRST:
                is_seen &= (first + slots > 0)[None, :] | (positions == 0)[:, None]
            scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        peak, old = new_peak, tl.exp2(peak - new_peak)
        mass = tl.fma(mass, old, tl.sum(weights, axis=1))
        total = tl.dot(weights.to(latents.dtype), latents, total * old[:, None])
    return peak, mass, total


@triton.jit(do_not_specialize_on_alignment=["tasks"])
def attend_to_latents(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    qk: tl.tensor,
    cache_cell: tl.tensor,
    tasks: tl.tensor,
    words: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    SCALE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    LATENT: tl.constexpr,
    SPLIT: tl.constexpr,
    SKIPS_FIRST: tl.constexpr,
    IS_PREFILL: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_TURNED: tl.constexpr,
) -> None:
    """A program does one task for a `GROUP` of heads. Neighbours share its keys through L2."""
    nth = tl.program_id(1)
    task = tasks + (tl.num_programs(1) - 1 - nth if IS_PREFILL else nth) * TASK.words
    num_rows = tl.load(task + TASK.num_rows)
    if num_rows == 0:
        return
    first_position = tl.load(task + TASK.first_position)
    pages, cache = words + tl.load(task + TASK.pages_at), pointer_in(cache_cell, qk)
    lanes, dims = tl.arange(0, LANES), tl.arange(0, LATENT)[None, :]
    rows, heads = lanes // GROUP, tl.program_id(0) * GROUP + lanes % GROUP
    live, positions, end_key = rows < num_rows, first_position + rows, first_position + num_rows
    step_rows = tl.load(task + TASK.first_row) + rows
    queries = qk + ((step_rows * (NUM_HEADS + 1) + heads) * (2 * PAIRS + LATENT))[:, None]
    latent = tl.load(queries + 2 * PAIRS + dims, live[:, None], 0.0)
    turned = turn(queries, positions[:, None], live[:, None], cos, sin, PAIRS, BLOCK_TURNED)
    turned = turned.to(latent.dtype)

    first_partial = -1
    if IS_PREFILL:
        peak, mass, total = _attend_to_keys(
            turned,
            latent,
            positions,
            cache,
            pages,
            0,
            end_key,
            SCALE,
            2 * PAIRS,
            BLOCK_KEYS,
            SKIPS_FIRST,
        )
    else:
        first_partial = tl.load(task + TASK.first_partial)
        first_cells = first_partial + rows * tl.load(task + TASK.partials_per_row)
        peak, mass, total = nothing_seen(LANES, LATENT)
        for split in range(tl.load(task + TASK.first_split), tl.load(task + TASK.end_split)):
            start, end = split * SPLIT, tl.minimum((split + 1) * SPLIT, end_key)
            split_peak, split_mass, split_total = _attend_to_keys(
                turned,
                latent,
                positions,
                cache,
                pages,
                start,
                end,
                SCALE,
                2 * PAIRS,
                BLOCK_KEYS,
                SKIPS_FIRST,
            )
            if first_partial >= 0:
                cells = (first_cells + split) * NUM_HEADS + heads
                tl.store(scales + 2 * cells, split_peak, live)
                tl.store(scales + 2 * cells + 1, split_mass, live)
                tl.store(sums + cells[:, None] * LATENT + dims, split_total, live[:, None])
            peak, mass, total = fold(peak, mass, total, split_peak, split_mass, split_total)
    if first_partial < 0:
        cells = (step_rows * NUM_HEADS + heads)[:, None] * LATENT + dims
        tl.store(out + cells, normalized(peak, mass, total, None, heads), live[:, None])
