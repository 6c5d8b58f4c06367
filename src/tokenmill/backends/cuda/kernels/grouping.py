"""Groups a step's rows by expert or by adapter, on the card, and cuts the groups into tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import TAG
from tokenmill.backends.cuda.records import Groups

_BLOCK = tl.constexpr(2048)


def group(
    device: Device, choices: Tensor, count: int, tags: Tensor | None = None, num_slots: int = 1
) -> Groups:
    """`choices` is `[rows, k]`, with distinct groups or `NONE` in each row, and evenly spaced.

    With `tags`, each adapter's slot has its own `count` groups, and other rows are in none.
    """
    num_groups = num_slots * count
    counts = device.empty(num_groups, dtype=torch.int32)
    members = device.empty(num_groups, len(choices), dtype=torch.int32)
    device.launch(
        _group,
        (num_groups,),
        *(counts, members, choices, tags, len(choices), choices.numel()),
        STRIDE=choices.stride(0) // choices.shape[1],
        COUNT=0 if tags is None else count,
        PER_ROW=0 if tags is None else choices.shape[1],
    )
    return Groups(counts, members, choices.numel())


def max_tiles(groups: Groups, tile_rows: int) -> int:
    num_groups, num_rows = groups.members.shape
    ragged = min(groups.num_choices, num_groups + groups.num_choices // tile_rows)
    return min(ragged, num_groups * -(-num_rows // tile_rows))


@triton.jit(do_not_specialize=["num_rows", "num_choices"])
def _group(
    counts: tl.tensor,
    members: tl.tensor,
    choices: tl.tensor,
    tags: tl.tensor,
    num_rows: tl.tensor,
    num_choices: tl.tensor,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    PER_ROW: tl.constexpr,
) -> None:
    """A program lists the members of one group, in order."""
    own, count = tl.program_id(0), tl.full([], 0, tl.int32)
    for first in range(0, num_choices, _BLOCK):
        nths = first + tl.arange(0, _BLOCK)
        chosen = tl.load(choices + nths * STRIDE, nths < num_choices, -1)
        if tags is not None:
            slots = tl.load(tags + nths // PER_ROW * TAG.words + TAG.adapter, chosen >= 0, -1)
            chosen += slots * COUNT  # With no slot, that is negative.
        is_member = chosen == own
        places = count + tl.cumsum(is_member.to(tl.int32)) - 1
        tl.store(members + own * num_rows + places, nths, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + own, count)


@triton.jit
def find_tile(
    tile: tl.tensor, counts: tl.tensor, NUM_GROUPS: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's group, and the place in it of its first member. Spare tiles are past the last."""
    groups = tl.arange(0, triton.next_power_of_2(NUM_GROUPS))
    tiles = (tl.load(counts + groups, groups < NUM_GROUPS, 0) + BLOCK_ROWS - 1) // BLOCK_ROWS
    is_earlier = tl.cumsum(tiles) <= tile
    earlier_tiles = tl.sum(tl.where(is_earlier, tiles, 0))
    return tl.sum(is_earlier.to(tl.int32)), (tile - earlier_tiles) * BLOCK_ROWS


@triton.jit
def load_members(
    own: tl.tensor,
    first: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    num_rows: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's members, and which of them there are. Both are `[BLOCK_ROWS, 1]`."""
    places = first + tl.arange(0, BLOCK_ROWS)[:, None]
    live = places < tl.load(counts + own)
    return tl.load(members + own * num_rows + places, live, 0), live
