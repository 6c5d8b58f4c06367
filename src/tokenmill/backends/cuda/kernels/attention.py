"""Paged attention, with a tile for decode and one for prefill.

The method `running` keeps one sum for all keys, which leaves registers for wide heads. With the
method `folded` in both tiles, a row has the same bits however the step is made up, because:

- keys are read in splits that are anchored at absolute positions, and a key that a row cannot see
  adds an exact zero;
- each split is summed from nothing, and splits are folded in ascending order by `fold`, whether
  in one program or, through memory, by `merge_splits`;
- both tiles multiply with the same tensor-core instruction, over the same keys and dimensions;
- the other reductions, a maximum and a sum of integers, are exact in any order;
- the compiler may not fuse a product into a sum on its own, which it could do in one build and
  not in another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.choices import Candidate
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import (
    LOG2_E,
    PAGE_SIZE,
    ROW,
    TASK,
    as_floats,
    cache_in,
    page_start,
    soft_cap,
)
from tokenmill.backends.cuda.kernels.dequantize import from_bits
from tokenmill.backends.cuda.kernels.latent import attend_to_latents
from tokenmill.backends.cuda.kernels.rotary import latent_shape
from tokenmill.backends.cuda.kernels.softmax import (
    NO_SCORE,
    fold,
    merge_splits,
    normalized,
    nothing_seen,
    sum_in_any_order,
)
from tokenmill.backends.cuda.planning import TaskPlanner, Tiles, group_in
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.specs import AttentionSpec

_NO_WINDOW = 1 << 30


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
    out = device.empty(len(queries), spec.num_heads * spec.value_dim)
    sums = device.empty(step.max_partials, spec.num_heads, spec.value_dim, dtype=torch.float32)
    scales = device.empty(step.max_partials, spec.num_heads, 2, dtype=torch.float32)
    window = min(spec.window or _NO_WINDOW, _NO_WINDOW)
    shape = {
        "NUM_HEADS": spec.num_heads,
        "HEAD_DIM": spec.value_dim,
        "BLOCK_DIM": tiles.dims,
        "enable_fp_fusion": False,
    }

    def on_latents(tasks: Tensor, tile: Candidate, is_prefill: bool) -> None:
        assert spec.rotary
        device.launch(
            attend_to_latents,
            (spec.num_heads // group_in(spec, tile), len(tasks)),
            *(out, sums, scales, queries, cache_cell, tasks, step.words),
            *(spec.rotary.cos, spec.rotary.sin),
            SCALE=float(spec.scale),
            GROUP=group_in(spec, tile),
            SPLIT=planner.split_keys,
            SKIPS_FIRST=spec.skips_first,
            IS_PREFILL=is_prefill,
            LANES=tile.rows,
            BLOCK_KEYS=tile.depth,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            enable_fp_fusion=False,
            **latent_shape(spec),
        )

    def on_heads(tasks: Tensor, tile: Candidate, is_prefill: bool) -> None:
        device.launch(
            _attend,
            (spec.num_kv_heads * tiles.dims // tile.outputs, len(tasks)),
            *(out, sums, scales, queries, cache_cell, tasks, step.words, spec.sinks),
            *(step.rows if spec.is_bidirectional else None, window),
            HAS_WINDOW=bool(spec.window),
            SKIPS_FIRST=spec.skips_first,
            IS_INT8=spec.kv_cache_dtype == torch.int8,
            SCALE=float(spec.scale),
            SOFT_CAP=float(spec.soft_cap or 0),
            NUM_KV_HEADS=spec.num_kv_heads,
            IS_PREFILL=is_prefill,
            # Before Hopper, a branch between the products makes Triton lay them out badly.
            SKIPS_MASKS=is_prefill and device.card.capability == 90,
            IS_RUNNING=tile.method == "running",
            LANES=tile.rows,
            SPLIT=tile.depth,
            BLOCK_VALUES=tile.outputs,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **shape,
        )

    tasks, launch = step.tasks[planner], on_latents if spec.latent_dim else on_heads
    first_prefill = len(tasks) - planner.max_prefill_tasks(len(out))
    if tiles.prefill and first_prefill < len(tasks):
        launch(tasks[first_prefill:], tiles.prefill, is_prefill=True)
    launch(tasks[planner.max_merges : first_prefill], tiles.decode, is_prefill=False)
    merges = tasks[: min(len(out), planner.max_merges)]
    device.launch(
        merge_splits,
        (spec.num_heads, len(merges)),
        *(out, sums, scales, merges, spec.sinks, window),
        SPLIT=planner.split_keys,
        num_warps=max(1, tiles.dims // 64),
        **shape,
    )
    return out


@triton.jit
def _read(
    cached: tl.tensor,
    scales: tl.tensor,
    is_cached: tl.tensor,
    readable: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    x = tl.load(cached, readable, 0.0)
    if x.dtype == tl.uint8:
        scale = tl.load(scales, is_cached[:, None], 0.0)
        x = (from_bits(x.to(tl.int32), 0, 128) * scale).to(DTYPE)
    return x


@triton.jit
def _pages_of(
    pages: tl.tensor, split: tl.tensor, end_key: tl.tensor, SPLIT: tl.constexpr
) -> tl.tensor:
    """The page of each key of a split."""
    nths = tl.arange(0, SPLIT)[:, None] // PAGE_SIZE
    return tl.load(
        pages + split * (SPLIT // PAGE_SIZE) + nths, nths * PAGE_SIZE < end_key - split * SPLIT, 0
    )


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["tasks"])
def _attend(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    cache_cell: tl.tensor,
    tasks: tl.tensor,
    words: tl.tensor,
    sinks: tl.tensor,
    records: tl.tensor,
    window: tl.tensor,
    HAS_WINDOW: tl.constexpr,
    SKIPS_FIRST: tl.constexpr,
    IS_INT8: tl.constexpr,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    IS_PREFILL: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    IS_RUNNING: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program does one task for one key head, and `BLOCK_VALUES` dimensions of its values.

    With the rows' `records`, they may see ahead.
    """
    PARTS: tl.constexpr = BLOCK_DIM // BLOCK_VALUES
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    TO_BASE_2: tl.constexpr = LOG2_E if SOFT_CAP > 0 else SCALE * LOG2_E
    kv_head, nth = tl.program_id(0) // PARTS, tl.program_id(1)
    task = tasks + (tl.num_programs(1) - 1 - nth if IS_PREFILL else nth) * TASK.words
    num_rows = tl.load(task + TASK.num_rows)
    if num_rows == 0:
        return
    first_position = tl.load(task + TASK.first_position)
    first_partial = -1 if IS_PREFILL else tl.load(task + TASK.first_partial)
    partials_per_row = tl.load(task + TASK.partials_per_row)
    pages = words + tl.load(task + (TASK.window_pages_at if HAS_WINDOW else TASK.pages_at))
    cache = cache_in(cache_cell, queries, IS_INT8)

    lanes, dims = tl.arange(0, LANES), tl.arange(0, BLOCK_DIM)[None, :]
    rows, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    live = rows < num_rows
    wanted = live[:, None] & (dims < HEAD_DIM)
    first_cell = (tl.load(task + TASK.first_row) * NUM_HEADS + kv_head * GROUP) * HEAD_DIM
    lane_cells = (rows * NUM_HEADS + lanes % GROUP)[:, None] * HEAD_DIM
    query = tl.load(queries + first_cell + (lane_cells + dims), wanted, 0.0)
    own_dims = tl.program_id(0) % PARTS * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    slots = tl.arange(0, SPLIT)
    first_page = tl.full([], 0, tl.int32)
    cache += page_start(first_page, kv_head, NUM_KV_HEADS, HEAD_DIM, IS_INT8)
    first_keys = cache + ((slots % PAGE_SIZE)[:, None] * HEAD_DIM + dims)
    first_values = cache + ((slots % PAGE_SIZE)[:, None] * HEAD_DIM + own_dims)
    first_scales = cache + 2 * PAGE_SIZE * HEAD_DIM + 4 * (slots % PAGE_SIZE)[:, None]

    end_key, ahead = first_position + num_rows, 0
    if records is not None:
        own = records + (tl.load(task + TASK.first_row) + rows) * ROW.words
        ahead = tl.load(own + ROW.ahead, live, 0)
        end_key = first_position + tl.max(tl.where(live, rows + ahead, 0)) + 1
        ahead = ahead[:, None]
    start_key = tl.maximum(first_position - window + 1, 0)
    first_split = tl.maximum(start_key // SPLIT, tl.load(task + TASK.first_split))
    next_pages = _pages_of(pages, first_split, end_key, SPLIT)
    end_split = (end_key + SPLIT - 1) // SPLIT if IS_PREFILL else tl.load(task + TASK.end_split)
    peak, mass, total = nothing_seen(LANES, BLOCK_VALUES)
    for split in range(first_split, end_split):
        first_key = split * SPLIT
        starts = page_start(next_pages, 0, NUM_KV_HEADS, HEAD_DIM, IS_INT8)
        key_scales = as_floats(first_scales + starts)
        # Slots past the end, or before the window, may hold NaN, which a weight of zero would
        # not cancel.
        is_cached = slots // PAGE_SIZE * PAGE_SIZE < end_key - first_key - slots % PAGE_SIZE
        if HAS_WINDOW:
            is_cached &= slots // PAGE_SIZE * PAGE_SIZE >= start_key - first_key - slots % PAGE_SIZE
        readable = is_cached[:, None] & (dims < HEAD_DIM)
        keys = _read(first_keys + starts, key_scales, is_cached, readable, query.dtype)
        cached = first_values + starts + PAGE_SIZE * HEAD_DIM
        readable = is_cached[:, None] & (own_dims < HEAD_DIM)
        values = _read(cached, key_scales + PAGE_SIZE, is_cached, readable, query.dtype)
        # Loaded in the turn that uses them, page numbers would take up a stage of Triton's
        # pipeline, and no keys would be fetched during the arithmetic.
        next_pages = _pages_of(pages, split + 1, end_key, SPLIT)

        scores = tl.dot(query, tl.trans(keys))
        if SOFT_CAP > 0:
            scores = soft_cap(scores * SCALE, SOFT_CAP)
        # Only a split on the diagonal or at the window's edge hides a key from some row.
        hides_keys = (first_key + SPLIT - 1 > first_position) | (end_key - first_key > window)
        if hides_keys if SKIPS_MASKS and not SKIPS_FIRST else True:
            # Bits 1 and 2 of a slot are its thread's. The others are constants, in no register.
            distances = (first_position - first_key + rows)[:, None] + ahead - (slots & 6)[None, :]
            distances -= (slots & ~6)[None, :]
            # Unsigned, a later key is further away than any window reaches.
            is_seen = distances.to(tl.uint32) < (window + ahead).to(tl.uint32)
            if SKIPS_FIRST:
                is_seen &= distances < tl.maximum(first_position + rows, 1)[:, None]
            scores = tl.where(is_seen, scores, -float("inf"))
        split_peak = tl.maximum(tl.max(scores, axis=1) * TO_BASE_2, NO_SCORE)
        if IS_RUNNING:
            split_peak = tl.maximum(peak, split_peak)
            weights = tl.exp2(tl.fma(scores, TO_BASE_2, -split_peak[:, None]))
            peak, old = split_peak, tl.exp2(peak - split_peak)
            mass = tl.fma(mass, old, tl.sum(weights, axis=1))
            total = tl.dot(weights.to(values.dtype), values, total * old[:, None])
        else:
            weights = tl.exp2(tl.fma(scores, TO_BASE_2, -split_peak[:, None]))
            split_mass = sum_in_any_order(weights)
            # No mass is negative. Unless the product waits for the sum, ptxas puts the sum after
            # it, and spills to keep the unrounded weights that long.
            weights = tl.where((split_mass < 0)[:, None] & (slots & ~6 == 0)[None, :], 0.0, weights)
            split_total = tl.dot(weights.to(values.dtype), values)

            if first_partial >= 0:
                cells = (first_partial + rows * partials_per_row + split) * NUM_HEADS + heads
                tl.store(scales + 2 * cells, split_peak, live)
                tl.store(scales + 2 * cells + 1, split_mass, live)
                tl.store(sums + cells[:, None] * HEAD_DIM + dims, split_total, wanted)
            peak, mass, total = fold(peak, mass, total, split_peak, split_mass, split_total)

    if first_partial < 0:
        result = normalized(peak, mass, total, sinks, heads)
        is_own = live[:, None] & (own_dims < HEAD_DIM)
        tl.store(out + first_cell + (lane_cells + own_dims), result, is_own)
