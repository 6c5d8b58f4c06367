# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Paged attention for prompt and output tokens alike.

A row's result has the same bits however the step is made up, because:

- one compiled kernel, with one tile shape, serves every row of every step;
- keys are read in tiles and splits that are anchored at absolute positions, and a key that a row
  cannot see adds an exact zero;
- each split is summed from nothing, and splits are folded in ascending order by `_fold`, whether
  in one program or, through memory, by `_merge`;
- the compiler may not fuse a product into a sum on its own, which it could do to one copy of a
  loop's body and not to another.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.card import Card
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import (
    LOG2_E,
    PAGE_SIZE,
    ROW,
    TASK,
    page_start,
    pointer_in,
    soft_cap,
)
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import AttentionSpec

_NO_WINDOW = 1 << 30
_NO_SCORE = tl.constexpr(-1e30)
"""The peak before any key is seen. Finite, so that the difference of two is no NaN."""
_SPLITS_AT_ONCE = tl.constexpr(4)


@dataclass(frozen=True, slots=True)
class _Tile:
    queries: int
    keys: int
    dims: int
    num_stages: int


def _tile(card: Card, spec: AttentionSpec) -> _Tile:
    """Sized so that two programs share a multiprocessor, and spill nothing in the inner loop."""
    dims = max(16, triton.next_power_of_2(spec.head_dim))
    num_stages = 3 if card.has_large_shared_memory or dims < 128 else 2
    if card.capability < 80:
        queries, keys, num_stages = 16, 32, 1
    elif dims > 128:
        queries, keys = 32, 32
    else:
        queries, keys = 64, 64 if dims < 128 or card.capability == 90 else 32
    group = triton.next_power_of_2(spec.num_heads // spec.num_kv_heads)
    return _Tile(max(queries, group), keys, dims, num_stages)


def rows_per_task(card: Card, spec: AttentionSpec) -> int:
    """A tile holds every query head of a group, for as many rows as fit."""
    return _tile(card, spec).queries // (spec.num_heads // spec.num_kv_heads)


def attend(
    device: Device,
    spec: AttentionSpec,
    split_keys: int,
    cache_cell: Tensor,
    queries: Tensor,
    step: Step,
) -> Tensor:
    """The step's own keys and values must be in the cache. Padding rows are left unwritten."""
    tile = _tile(device.card, spec)
    assert split_keys % tile.keys == 0
    group = spec.num_heads // spec.num_kv_heads
    out = device.empty(*queries.shape)
    sums = device.empty(step.max_partials, spec.num_heads, spec.head_dim, dtype=torch.float32)
    scales = device.empty(step.max_partials, spec.num_heads, 2, dtype=torch.float32)
    window = min(spec.window or _NO_WINDOW, _NO_WINDOW)
    shape = {
        "NUM_KV_HEADS": spec.num_kv_heads,
        "GROUP": group,
        "HEAD_DIM": spec.head_dim,
        "SPLIT": split_keys,
        "BLOCK_DIM": tile.dims,
        "enable_fp_fusion": False,
    }
    device.launch(
        _attend,
        (spec.num_kv_heads, len(step.tasks)),
        *(out, sums, scales, queries, cache_cell, step.tasks, step.words, window),
        SCALE=float(spec.scale),
        SOFT_CAP=float(spec.soft_cap or 0),
        BLOCK_QUERIES=tile.queries,
        BLOCK_KEYS=tile.keys,
        num_warps=4,
        num_stages=tile.num_stages,
        **shape,
    )
    block_group = triton.next_power_of_2(group)
    device.launch(
        _merge,
        (len(out), spec.num_kv_heads),
        *(out, sums, scales, step.rows, window),
        BLOCK_GROUP=block_group,
        num_warps=min(8, max(1, block_group * tile.dims // 256)),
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
        mass * old + split_mass * new,
        total * old[:, None] + split_total * new[:, None],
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
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program does one task for one key head. A lane is one query head of one row."""
    kv_head = tl.program_id(0)
    task = tasks + tl.program_id(1) * TASK.words
    num_rows = tl.load(task + TASK.num_rows)
    if num_rows == 0:
        return
    first_position = tl.load(task + TASK.first_position)
    first_partial = tl.load(task + TASK.first_partial)
    partials_per_row = tl.load(task + TASK.partials_per_row)
    pages = words + tl.load(task + TASK.pages_at)
    cache = pointer_in(cache_cell, queries)

    lanes, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    rows, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    live = rows < num_rows
    wanted = live[:, None] & (dims < HEAD_DIM)
    row_heads = (tl.load(task + TASK.first_row) + rows) * (NUM_KV_HEADS * GROUP) + heads
    query = tl.load(queries + row_heads[:, None] * HEAD_DIM + dims, wanted, 0.0)
    positions = (first_position + rows)[:, None]
    within_page = (tl.arange(0, BLOCK_KEYS) % PAGE_SIZE)[:, None] * HEAD_DIM + dims

    first_key, end_key = tl.maximum(first_position - window + 1, 0), first_position + num_rows
    first_split = tl.maximum(tl.load(task + TASK.first_split), first_key // SPLIT)
    peak, mass, total = _nothing_seen(BLOCK_QUERIES, BLOCK_DIM)
    for split in range(first_split, tl.load(task + TASK.end_split)):
        split_peak, split_mass, split_total = _nothing_seen(BLOCK_QUERIES, BLOCK_DIM)
        first_tile = tl.maximum(split * SPLIT, first_key) // BLOCK_KEYS
        end_tile = (tl.minimum((split + 1) * SPLIT, end_key) + (BLOCK_KEYS - 1)) // BLOCK_KEYS
        # Loaded in the loop below, page numbers would take up a stage of Triton's pipeline, and
        # no keys would be fetched during the arithmetic.
        nths = split * (SPLIT // PAGE_SIZE) + tl.arange(0, SPLIT // PAGE_SIZE)
        split_pages = tl.load(pages + nths, nths * PAGE_SIZE < end_key, 0)
        for tile in range(first_tile, end_tile):
            keys_at = tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            page = tl.gather(split_pages, keys_at % SPLIT // PAGE_SIZE, 0)
            offsets = page_start(page, kv_head, NUM_KV_HEADS, HEAD_DIM)[:, None] + within_page
            # Slots past the end may hold NaN, which a weight of zero would not cancel.
            readable = (keys_at < end_key)[:, None] & (dims < HEAD_DIM)
            keys = tl.load(cache + offsets, readable, 0.0)
            values = tl.load(cache + PAGE_SIZE * HEAD_DIM + offsets, readable, 0.0)

            scores = tl.dot(query, tl.trans(keys))
            if SOFT_CAP > 0:
                scores = soft_cap(scores * SCALE, SOFT_CAP) * LOG2_E
            else:
                scores *= SCALE * LOG2_E
            # Unsigned, a later key is further away than any window reaches.
            distances = (positions - keys_at[None, :]).to(tl.uint32)
            scores = tl.where(distances < window.to(tl.uint32), scores, -float("inf"))
            new_peak = tl.maximum(split_peak, tl.max(scores, axis=1))
            weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(split_peak - new_peak)
            split_peak = new_peak
            split_mass = split_mass * shrink + tl.sum(weights, axis=1)
            split_total = tl.dot(weights.to(values.dtype), values, split_total * shrink[:, None])

        if first_partial >= 0:
            partials = first_partial + rows * partials_per_row + split
            cells = partials * (NUM_KV_HEADS * GROUP) + heads
            tl.store(scales + 2 * cells, split_peak, live)
            tl.store(scales + 2 * cells + 1, split_mass, live)
            tl.store(sums + cells[:, None] * HEAD_DIM + dims, split_total, wanted)
        peak, mass, total = _fold(peak, mass, total, split_peak, split_mass, split_total)

    if first_partial < 0:
        tl.store(out + row_heads[:, None] * HEAD_DIM + dims, total * _inverse(mass), wanted)


@triton.jit(do_not_specialize=["window"])
def _merge(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    window: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Finishes the rows whose splits went to several tasks."""
    row = tl.program_id(0)
    first_partial = tl.load(rows + row * ROW.words + ROW.first_partial)
    position = tl.load(rows + row * ROW.words + ROW.position)
    if first_partial < 0:
        return
    members, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)[None, :]
    heads = tl.program_id(1) * GROUP + members
    end_split = position // SPLIT + 1
    peak, mass, total = _nothing_seen(BLOCK_GROUP, BLOCK_DIM)
    for first in range(tl.maximum(position - window + 1, 0) // SPLIT, end_split, _SPLITS_AT_ONCE):
        # Unrolled, so that the loads of several splits wait for memory together.
        for later in tl.static_range(_SPLITS_AT_ONCE):
            live = (members < GROUP) & (first + later < end_split)
            cells = (first_partial + first + later) * (NUM_KV_HEADS * GROUP) + heads
            split_peak = tl.load(scales + 2 * cells, live, _NO_SCORE)
            split_mass = tl.load(scales + 2 * cells + 1, live, 0.0)
            split_total = tl.load(
                sums + cells[:, None] * HEAD_DIM + dims, live[:, None] & (dims < HEAD_DIM), 0.0
            )
            peak, mass, total = _fold(peak, mass, total, split_peak, split_mass, split_total)
    row_heads = row * (NUM_KV_HEADS * GROUP) + heads
    wanted = (members < GROUP)[:, None] & (dims < HEAD_DIM)
    tl.store(out + row_heads[:, None] * HEAD_DIM + dims, total * _inverse(mass), wanted)


@triton.jit
def _inverse(mass: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass)[:, None]
