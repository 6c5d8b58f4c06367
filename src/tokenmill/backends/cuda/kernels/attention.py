# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Paged attention, with a tile for decode and one for prefill.

A row's result has the same bits however the step is made up, because:

- keys are read in splits that are anchored at absolute positions, and a key that a row cannot see
  adds an exact zero;
- each split is summed from nothing, and splits are folded in ascending order by `_fold`, whether
  in one program or, through memory, by `_merge`;
- both tiles multiply with the same tensor-core instruction, over the same keys and dimensions;
- the other reductions, a maximum and a sum of integers, are exact in any order;
- the compiler may not fuse a product into a sum on its own, which it could do in one build and
  not in another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import (
    LOG2_E,
    PAGE_SIZE,
    TASK,
    page_start,
    pointer_in,
    soft_cap,
)
from tokenmill.backends.cuda.planning import TaskPlanner, Tile, Tiles
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import AttentionSpec

_NO_WINDOW = 1 << 30
_NO_SCORE = tl.constexpr(-1e30)
"""The peak before any key is seen. Finite, so that the difference of two is no NaN."""
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_SPLITS_AT_ONCE = tl.constexpr(16)


def attend(
    device: Device,
    spec: AttentionSpec,
    tiles: Tiles,
    planner: TaskPlanner,
    cache_cell: Tensor,
    queries: Tensor,
    step: Step,
) -> Tensor:
    """The step's own keys and values must be in the cache. Padding rows are left unwritten."""
    out = device.empty(*queries.shape)
    sums = device.empty(step.max_partials, spec.num_heads, spec.head_dim, dtype=torch.float32)
    scales = device.empty(step.max_partials, spec.num_heads, 2, dtype=torch.float32)
    window = min(spec.window or _NO_WINDOW, _NO_WINDOW)
    shape = {
        "NUM_HEADS": spec.num_heads,
        "HEAD_DIM": spec.head_dim,
        "SPLIT": tiles.keys,
        "BLOCK_DIM": tiles.dims,
        "enable_fp_fusion": False,
    }

    def launch(tasks: Tensor, tile: Tile, is_prefill: bool) -> None:
        device.launch(
            _attend,
            (spec.num_kv_heads, len(tasks)),
            *(out, sums, scales, queries, cache_cell, tasks, step.words, window),
            SCALE=float(spec.scale),
            SOFT_CAP=float(spec.soft_cap or 0),
            NUM_KV_HEADS=spec.num_kv_heads,
            IS_PREFILL=is_prefill,
            # Before Hopper, a branch between the products makes Triton lay them out badly.
            SKIPS_MASKS=is_prefill and device.card.capability == 90,
            LANES=tile.lanes,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **shape,
        )

    first_prefill = len(step.tasks) - planner.max_prefill_tasks(len(out))
    if tiles.prefill and first_prefill < len(step.tasks):
        launch(step.tasks[first_prefill:], tiles.prefill, is_prefill=True)
    launch(step.tasks[planner.max_merges : first_prefill], tiles.decode, is_prefill=False)
    device.launch(
        _merge,
        (spec.num_heads, min(len(out), planner.max_merges)),
        *(out, sums, scales, step.tasks, window),
        num_warps=max(1, tiles.dims // 64),
        **shape,
    )
    return out


@triton.jit
def _nothing_seen(
    LANES: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest score, and the sums of weights and of weighted values, both relative to it."""
    return (
        tl.full([LANES], _NO_SCORE, tl.float32),
        tl.full([LANES], 0.0, tl.float32),
        tl.full([LANES, BLOCK_DIM], 0.0, tl.float32),
    )


@triton.jit
def _fold(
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
def _sum_in_any_order(weights: tl.tensor) -> tl.tensor:
    """Of up to 128 weights in [0, 1] for each lane. They are added as whole multiples of 2**-23,
    which is exact, so the way in which a tile is spread over threads cannot change the sum."""
    multiples = (weights + 1.0).to(tl.int32, bitcast=True) - _BITS_OF_ONE
    return tl.sum(multiples, axis=1).to(tl.float32) * 2.0**-23


@triton.jit
def _pages_of(
    pages: tl.tensor, split: tl.tensor, end_key: tl.tensor, SPLIT: tl.constexpr
) -> tl.tensor:
    """The page of each key of a split."""
    nths = tl.arange(0, SPLIT)[:, None] // PAGE_SIZE
    return tl.load(
        pages + split * (SPLIT // PAGE_SIZE) + nths, nths * PAGE_SIZE < end_key - split * SPLIT, 0
    )


@triton.jit(do_not_specialize=["window"])
def _attend(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    cache_cell: tl.tensor,
    tasks: tl.tensor,
    words: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    IS_PREFILL: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program does one task for one key head."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    TO_BASE_2: tl.constexpr = LOG2_E if SOFT_CAP > 0 else SCALE * LOG2_E
    kv_head, nth = tl.program_id(0), tl.program_id(1)
    task = tasks + (tl.num_programs(1) - 1 - nth if IS_PREFILL else nth) * TASK.words
    num_rows = tl.load(task + TASK.num_rows)
    if num_rows == 0:
        return
    first_position = tl.load(task + TASK.first_position)
    first_partial = -1 if IS_PREFILL else tl.load(task + TASK.first_partial)
    partials_per_row = tl.load(task + TASK.partials_per_row)
    pages = words + tl.load(task + TASK.pages_at)
    cache = pointer_in(cache_cell, queries)

    lanes, dims = tl.arange(0, LANES), tl.arange(0, BLOCK_DIM)[None, :]
    rows, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    live = rows < num_rows
    wanted = live[:, None] & (dims < HEAD_DIM)
    first_cell = (tl.load(task + TASK.first_row) * NUM_HEADS + kv_head * GROUP) * HEAD_DIM
    lane_cells = (rows * NUM_HEADS + lanes % GROUP)[:, None] * HEAD_DIM + dims
    query = tl.load(queries + first_cell + lane_cells, wanted, 0.0)
    slots = tl.arange(0, SPLIT)
    in_first_page = cache + page_start(tl.full([], 0, tl.int32), kv_head, NUM_KV_HEADS, HEAD_DIM)
    in_first_page += (slots % PAGE_SIZE)[:, None] * HEAD_DIM + dims

    end_key = first_position + num_rows
    first_split = tl.maximum(first_position - window + 1, 0) // SPLIT
    first_split = tl.maximum(first_split, tl.load(task + TASK.first_split))
    next_pages = _pages_of(pages, first_split, end_key, SPLIT)
    peak, mass, total = _nothing_seen(LANES, BLOCK_DIM)
    for split in range(first_split, tl.load(task + TASK.end_split)):
        first_key = split * SPLIT
        cached = in_first_page + page_start(next_pages, 0, NUM_KV_HEADS, HEAD_DIM)
        # Slots past the end may hold NaN, which a weight of zero would not cancel.
        is_cached = slots // PAGE_SIZE * PAGE_SIZE < end_key - first_key - slots % PAGE_SIZE
        readable = is_cached[:, None] & (dims < HEAD_DIM)
        keys = tl.load(cached, readable, 0.0)
        values = tl.load(cached + PAGE_SIZE * HEAD_DIM, readable, 0.0)
        # Loaded in the turn that uses them, page numbers would take up a stage of Triton's
        # pipeline, and no keys would be fetched during the arithmetic.
        next_pages = _pages_of(pages, split + 1, end_key, SPLIT)

        scores = tl.dot(query, tl.trans(keys))
        if SOFT_CAP > 0:
            scores = soft_cap(scores * SCALE, SOFT_CAP)
        # Only a split on the diagonal or at the window's edge hides a key from some row.
        hides_keys = (first_key + SPLIT - 1 > first_position) | (end_key - first_key > window)
        if hides_keys if SKIPS_MASKS else True:
            # Bits 1 and 2 of a slot are its thread's. The others are constants, in no register.
            distances = (first_position - first_key + rows)[:, None] - (slots & 6)[None, :]
            distances -= (slots & ~6)[None, :]
            # Unsigned, a later key is further away than any window reaches.
            is_seen = distances.to(tl.uint32) < window.to(tl.uint32)
            scores = tl.where(is_seen, scores, -float("inf"))
        split_peak = tl.maximum(tl.max(scores, axis=1) * TO_BASE_2, _NO_SCORE)
        weights = tl.exp2(tl.fma(scores, TO_BASE_2, -split_peak[:, None]))
        split_mass = _sum_in_any_order(weights)
        # No mass is negative. Unless the product waits for the sum, ptxas puts the sum after it,
        # and spills to keep the unrounded weights that long.
        weights = tl.where((split_mass < 0)[:, None] & (slots & ~6 == 0)[None, :], 0.0, weights)
        split_total = tl.dot(weights.to(values.dtype), values)

        if first_partial >= 0:
            cells = (first_partial + rows * partials_per_row + split) * NUM_HEADS + heads
            tl.store(scales + 2 * cells, split_peak, live)
            tl.store(scales + 2 * cells + 1, split_mass, live)
            tl.store(sums + cells[:, None] * HEAD_DIM + dims, split_total, wanted)
        peak, mass, total = _fold(peak, mass, total, split_peak, split_mass, split_total)

    if first_partial < 0:
        tl.store(out + first_cell + lane_cells, total * _inverse(mass), wanted)


@triton.jit(do_not_specialize=["window"])
def _merge(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    merges: tl.tensor,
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
    first_partial = tl.load(merge + TASK.first_partial)
    head, dims = tl.program_id(0), tl.arange(0, BLOCK_DIM)[None, :]
    end_split = position // SPLIT + 1
    peak, mass, total = _nothing_seen(1, BLOCK_DIM)
    for first in range(tl.maximum(position - window + 1, 0) // SPLIT, end_split, _SPLITS_AT_ONCE):
        # Unrolled, so that the loads of several splits wait for memory together.
        for later in tl.static_range(_SPLITS_AT_ONCE):
            live = first + later < end_split
            cell = (first_partial + first + later) * NUM_HEADS + head
            split_peak = tl.load(scales + 2 * cell, live, _NO_SCORE)
            split_mass = tl.load(scales + 2 * cell + 1, live, 0.0)
            split_total = tl.load(sums + cell * HEAD_DIM + dims, live & (dims < HEAD_DIM), 0.0)
            peak, mass, total = _fold(peak, mass, total, split_peak, split_mass, split_total)
    row_head = tl.load(merge + TASK.first_row) * NUM_HEADS + head
    tl.store(out + row_head * HEAD_DIM + dims, total * _inverse(mass), dims < HEAD_DIM)


@triton.jit
def _inverse(mass: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass)[:, None]
