"""Adds each row's own adapter to a product: `x @ A.T`, and then that times `B.T`.

A slot is a row of 16-bit numbers: a header whose first word is the rank, then the A of each part,
then B for all outputs, and, if the header's second word is set, their gains and shifts. The rank
is a multiple of 16, so the work follows the adapter and not the largest allowed. Every size of
step has the same tile and splits, and so the same bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import ROW, TAG, load_float
from tokenmill.backends.cuda.kernels.embedding import token_of
from tokenmill.backends.cuda.kernels.grouping import find_tile, load_members, max_tiles
from tokenmill.backends.cuda.records import Groups, Step

HEADER = tl.constexpr(64)
RANK_MULTIPLE = tl.constexpr(16)
BLOCK_OUTPUTS = tl.constexpr(256)
_ROWS = tl.constexpr(16)
_RANKS = tl.constexpr(32)
_SPLIT = tl.constexpr(1024)
"""The matrix A has too few rows to fill the card, so its depth is shared among programs."""


def add_adapters(
    device: Device,
    out: Tensor,
    x: Tensor | None,
    slots: Tensor,
    shape: tuple[tuple[int, ...], int],
    max_rank: int,
    blocks: Tensor,
    step: Step,
    groups: Groups,
) -> None:
    """`shape` is the parts' widths and the depth. With no `x`, each row's token is looked up in A.

    `blocks` has (part, first output, end of the part) for each `BLOCK_OUTPUTS` of a part.
    `groups` has the rows of `out` for each of `slots`. Among experts those rows are choices, so
    that neighbours share a tag, and may share a row of `x`.
    """
    num_rows, (widths, depth) = len(out), shape
    num_splits, num_ranks = 1 if x is None else -(-depth // _SPLIT.value), len(widths) * max_rank
    shrunk = device.empty(num_rows, num_splits, num_ranks, dtype=torch.float32)
    num_tiles, num_blocks = max_tiles(groups, _ROWS.value), -(-num_ranks // _RANKS.value)
    shared = (shrunk, slots, groups.counts, groups.members, groups.members.shape[1])
    has_tensor_cores = device.card.capability >= 80
    table = {"SLOT_SIZE": slots.shape[1], "MAX_RANK": max_rank, "DEPTH": depth}
    sizes = table | {
        "NUM_SPLITS": num_splits,
        "NUM_SLOTS": len(slots),
        "NUM_PARTS": len(widths),
        "num_stages": 3 if has_tensor_cores else 1,
    }
    if x is None:
        tokens = step.rows, step.results, step.tags
        device.launch(_look_up, (num_rows, num_blocks), shrunk, slots, *tokens, **table)
    else:
        grid, block_depth = (num_splits, num_blocks, num_tiles), 128 if has_tensor_cores else 32
        own = {"BLOCK_DEPTH": block_depth, "PER_INPUT": num_rows // len(x)}
        device.launch(_shrink, grid, x, *shared, **own, **sizes)
    device.launch(
        _expand,
        (len(blocks), num_tiles),
        *(out, blocks, step.tags, *shared),
        WIDTH=out.shape[1],
        PER_TAG=num_rows // groups.members.shape[1],
        NUM_OUTPUTS=sum(widths),
        ALIGNMENT=math.gcd(16, *widths),
        **sizes,
    )


@triton.jit
def _rank_of(slot: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(slot.to(tl.pointer_type(tl.int32))), RANK_MULTIPLE)


@triton.jit
def _look_up(
    shrunk: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    results: tl.tensor,
    tags: tl.tensor,
    SLOT_SIZE: tl.constexpr,
    MAX_RANK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, ranks = tl.program_id(0), tl.program_id(1) * _RANKS + tl.arange(0, _RANKS)
    index = tl.load(tags + row * TAG.words + TAG.adapter)
    if index < 0:
        return
    slot, record = slots + index.to(tl.int64) * SLOT_SIZE, rows + row * ROW.words
    token_id, inside = token_of(record, results), ranks < _rank_of(slot)
    known = (token_id >= 0) & (token_id < DEPTH) & (tl.load(record + ROW.embedding_at) < 0)
    low = tl.load(slot + HEADER + ranks * DEPTH + token_id, inside & known, 0.0)
    tl.store(shrunk + row * MAX_RANK + ranks, low.to(tl.float32), inside)


@triton.jit(do_not_specialize=["num_rows"])
def _shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    num_rows: tl.tensor,
    BLOCK_DEPTH: tl.constexpr,
    PER_INPUT: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> None:
    index, first = find_tile(tl.program_id(2), counts, NUM_SLOTS, _ROWS)
    if index >= NUM_SLOTS:
        return
    slot = slots + index.to(tl.int64) * SLOT_SIZE
    split, first_rank = tl.program_id(0), tl.program_id(1) * _RANKS
    num_ranks = NUM_PARTS * _rank_of(slot)
    if first_rank >= num_ranks:
        return
    rows, live = load_members(index, first, counts, members, num_rows, _ROWS)
    ranks = first_rank + tl.arange(0, _RANKS)[None, :]
    total = tl.full([_ROWS, _RANKS], 0.0, tl.float32)
    for done in range(split * _SPLIT, tl.minimum((split + 1) * _SPLIT, DEPTH), BLOCK_DEPTH):
        inputs = done + tl.arange(0, BLOCK_DEPTH)
        inside = inputs < DEPTH
        left = tl.load(x + rows // PER_INPUT * DEPTH + inputs[None, :], live & inside[None, :], 0.0)
        a = slot + HEADER + ranks * DEPTH + inputs[:, None]
        total = tl.dot(left, tl.load(a, (ranks < num_ranks) & inside[:, None], 0.0), total)
    cells = shrunk + (rows * NUM_SPLITS + split) * (NUM_PARTS * MAX_RANK) + ranks
    tl.store(cells, total, live & (ranks < num_ranks))


@triton.jit(do_not_specialize=["num_rows"])
def _expand(
    out: tl.tensor,
    blocks: tl.tensor,
    tags: tl.tensor,
    shrunk: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    PER_TAG: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> None:
    index, first = find_tile(tl.program_id(1), counts, NUM_SLOTS, _ROWS)
    if index >= NUM_SLOTS:
        return
    slot = slots + index.to(tl.int64) * SLOT_SIZE
    rank = _rank_of(slot)
    if rank == 0:
        return
    rows, live = load_members(index, first, counts, members, num_rows, _ROWS)
    block = blocks + 3 * tl.program_id(0)
    outputs = tl.multiple_of(tl.load(block + 1), ALIGNMENT) + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    inside = outputs < tl.multiple_of(tl.load(block + 2), ALIGNMENT)
    sums = shrunk + rows * (NUM_SPLITS * NUM_PARTS * MAX_RANK) + tl.load(block) * rank
    b = slot + HEADER + (NUM_PARTS * DEPTH + outputs) * rank
    total = tl.full([_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    for done in range(0, rank, RANK_MULTIPLE):
        ranks = done + tl.arange(0, RANK_MULTIPLE)
        left = tl.full([_ROWS, RANK_MULTIPLE], 0.0, tl.float32)
        for split in tl.static_range(NUM_SPLITS):
            left += tl.load(sums + split * (NUM_PARTS * MAX_RANK) + ranks[None, :], live, 0.0)
        right = tl.load(b + ranks[:, None], inside, 0.0)
        total = tl.dot(left.to(right.dtype), right, total)
    cells = out + rows.to(tl.int64) * WIDTH + outputs
    scales = load_float(tags + rows // PER_TAG * TAG.words + TAG.adapter_scale)
    base = tl.load(cells, live & inside, 0.0).to(tl.float32)
    if tl.load(slot.to(tl.pointer_type(tl.int32)) + 1) != 0:
        gains = slot + HEADER + (NUM_PARTS * DEPTH + NUM_OUTPUTS) * rank + outputs
        total += base * tl.load(gains, inside, 0.0).to(tl.float32)
        total += tl.load(gains + NUM_OUTPUTS, inside, 0.0).to(tl.float32)
    tl.store(cells, base + total * scales, live & inside)
