"""Chooses attention's tiles, and cuts a step into tasks that keep the whole card busy.

With batch-invariant tiles, the cut decides only who computes what, and changes no bit.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.cuda.card import Card, Sizes
from tokenmill.backends.cuda.choices import Candidate
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.records import NONE
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import Batch

_Longs = NDArray[np.int64]

_PROGRAMS_PER_MULTIPROCESSOR = 4
"""About two programs run at once, and a second wave evens out their lengths."""
_LAST_KEY = "last_key"
"""The last position that any row of a block may see. Tasks have no such field."""


@dataclass(frozen=True, slots=True)
class Tiles:
    """A tile's rows are lanes. A lane is one query head of one row, and a tile holds all heads of a
    group, for some rows."""

    decode: Candidate
    """Its depth is the length of a split, except on latents."""
    prefill: Candidate | None
    """None where the decode tile serves prompts too."""
    dims: int


def tiles_for(device: Device, sizes: Sizes, spec: AttentionSpec, batch_invariant: bool) -> Tiles:
    if spec.latent_dim:
        return _latent_tiles(device, sizes, spec, batch_invariant)
    card, dims = device.card, max(16, 1 << (spec.head_dim - 1).bit_length())
    heads = str(min(max(128, dims), 512))
    if spec.kv_cache_dtype == torch.int8:
        heads += " int8"
    elif dims <= 128 and (
        spec.window or spec.soft_cap or spec.is_bidirectional or spec.skips_first
    ):
        heads += " masked"  # These need registers that the longest tile has not got to spare.
    least_lanes = 1 << (spec.num_heads // spec.num_kv_heads - 1).bit_length()

    def fitted(tile: Candidate) -> Candidate:
        lanes, keys = max(tile.rows, least_lanes), min(tile.depth, sizes.split_keys)
        outputs = min(tile.outputs, dims) if tile.method == "running" else dims
        return replace(tile, rows=lanes, outputs=outputs, depth=keys)

    def arithmetic(tile: Candidate) -> tuple[str, int, bool]:
        tile = fitted(tile)
        return tile.method, tile.depth, card.uses_warpgroups(tile.rows, tile.num_warps)

    def may_decode(tile: Candidate) -> bool:
        """Batch-invariant prompts take the decode tile's instruction, so it must be a fast one."""
        return not batch_invariant or dims > 128 or arithmetic(tile)[2] == card.has_warpgroups

    def may_prefill(tile: Candidate) -> bool:
        is_allowed = not batch_invariant or arithmetic(tile) == arithmetic(decode)
        return tile.method == "decode" or (tile.rows >= least_lanes and is_allowed)

    decode = device.choose(f"decode {heads}", 1, may_decode)
    prefill = device.choose(f"prefill {heads}", sizes.limits.max_tokens, may_prefill)
    return Tiles(fitted(decode), None if prefill.method == "decode" else fitted(prefill), dims)


def _latent_tiles(
    device: Device, sizes: Sizes, spec: AttentionSpec, batch_invariant: bool
) -> Tiles:
    def may_prefill(tile: Candidate) -> bool:
        return tile.method == "decode" or not batch_invariant

    def may_decode(tile: Candidate) -> bool:
        return tile.rows < 2 * max(16, spec.num_heads)

    decode = device.choose("decode latent", 1, may_decode)
    prefill = device.choose("prefill latent", sizes.limits.max_tokens, may_prefill)
    return Tiles(decode, None if prefill.method == "decode" else prefill, spec.latent_dim)


def group_in(spec: AttentionSpec, tile: Candidate) -> int:
    """How many heads of a row a program takes. More may share a latent than a tile can hold."""
    sharing = spec.num_heads // spec.num_kv_heads
    return next(count for count in range(min(sharing, tile.rows), 0, -1) if sharing % count == 0)


@dataclass(frozen=True, slots=True)
class TaskPlanner:
    """A step's table of tasks has `max_merges` rows to merge, and then the decode tile's tasks.
    The prefill tile's run backwards from its end."""

    split_keys: int
    decode_rows: int
    prefill_rows: int
    """The rows of one task, for each tile."""
    longest_decode: int
    """A sequence with more rows than this in a step gets the prefill tile."""
    tasks_to_fill_card: int

    @property
    def max_merges(self) -> int:
        """How many rows may have their splits shared among tasks. A step of single rows never
        wants half as many."""
        return 2 * self.tasks_to_fill_card

    def max_prefill_tasks(self, num_rows: int) -> int:
        num_sequences = num_rows // (self.longest_decode + 1)
        return num_sequences and num_sequences + num_rows // self.prefill_rows

    def max_tasks(self, num_rows: int, max_sequences: int) -> int:
        blocks = min(num_rows, max_sequences + num_rows // self.decode_rows)
        return self.max_merges + blocks + self.tasks_to_fill_card + self.max_prefill_tasks(num_rows)

    def plan(
        self, batch: Batch, pages_at: _Longs, max_partials: int, tasks: NDArray[np.void]
    ) -> None:
        """Fills `tasks`, which holds `max_tasks` records of zeros, but for `window_pages_at`."""
        starts = batch.row_starts.astype(np.int64)
        counts = starts[1:] - starts[:-1]
        # A block is as many rows of one sequence as fit a task.
        if counts.max() <= min(self.decode_rows, self.longest_decode):
            blocks = _blocks(batch, starts[:-1], counts, pages_at)
        else:
            is_long = counts > self.longest_decode
            blocks = _cut(batch, starts, counts * is_long, pages_at, self.prefill_rows)
            self._plan_whole(blocks, tasks[::-1])
            blocks = _cut(batch, starts, counts * ~is_long, pages_at, self.decode_rows)

        # A block with more than a fair share of the work is shared out.
        num_splits = self._num_splits(blocks)
        share = -(-int(num_splits.sum()) // self.tasks_to_fill_card)
        if num_splits.max(initial=0) <= share:
            self._plan_whole(blocks, tasks[self.max_merges :])
        else:
            self._plan_shared(blocks, share, max_partials, tasks)

    def _num_splits(self, blocks: dict[str, _Longs]) -> _Longs:
        return blocks[_LAST_KEY] // self.split_keys + 1

    def _plan_whole(self, blocks: dict[str, _Longs], tasks: NDArray[np.void]) -> None:
        num_splits = self._num_splits(blocks)
        # The card starts tasks in order, so the longest go first.
        order = (-num_splits).argsort(kind="stable")
        _write(tasks, blocks | {"end_split": num_splits}, order)
        tasks["first_partial"][: len(order)] = NONE

    def _plan_shared(
        self, blocks: dict[str, _Longs], share: int, max_partials: int, tasks: NDArray[np.void]
    ) -> None:
        num_splits = self._num_splits(blocks)
        num_merges = blocks["num_rows"] * (num_splits > share)
        num_partials = num_merges * num_splits
        # Where there is no room for all, those that ask for least get it.
        smallest_first = num_partials.argsort(kind="stable")
        end_partial, end_merge = np.empty((2, len(num_splits)), np.int64)
        end_partial[smallest_first] = num_partials[smallest_first].cumsum()
        end_merge[smallest_first] = num_merges[smallest_first].cumsum()
        has_room = (end_partial <= max_partials) & (end_merge <= self.max_merges)
        is_shared = (num_merges > 0) & has_room
        first_partial = np.where(is_shared, end_partial - num_partials, NONE)
        splits_per_task = np.where(is_shared, share, num_splits)

        block, nth = _expand(-(-num_splits // splits_per_task))
        first_split = nth * splits_per_task[block]
        end_split = np.minimum(first_split + splits_per_task[block], num_splits[block])
        order = (first_split - end_split).argsort(kind="stable")
        shared = {"first_partial": first_partial, "partials_per_row": num_splits}
        decodes = tasks[self.max_merges :]
        _write(decodes, blocks | shared, block[order])
        _write(decodes, {"first_split": first_split, "end_split": end_split}, order)

        block, nth = _expand(num_merges * is_shared)
        merges = tasks[: len(block)]
        merges["num_rows"] = 1
        merges["first_row"] = blocks["first_row"][block] + nth
        merges["first_position"] = blocks["first_position"][block] + nth
        merges["end_split"] = num_splits[block]
        merges["first_partial"] = first_partial[block] + nth * num_splits[block]


def planner_for(card: Card, sizes: Sizes, spec: AttentionSpec, tiles: Tiles) -> TaskPlanner:
    """Layers with equal planners share one table of tasks."""
    group, prefill = group_in(spec, tiles.decode), tiles.prefill
    num_programs = _PROGRAMS_PER_MULTIPROCESSOR * card.num_multiprocessors
    return TaskPlanner(
        split_keys=2 * sizes.split_keys if spec.latent_dim else tiles.decode.depth,
        decode_rows=tiles.decode.rows // group,
        prefill_rows=prefill.rows // group_in(spec, prefill) if prefill else 1,
        longest_decode=sizes.longest_decode if prefill else sizes.limits.max_tokens,
        tasks_to_fill_card=-(-num_programs * group // spec.num_heads),
    )


def _blocks(
    batch: Batch, first_row: _Longs, num_rows: _Longs, pages_at: _Longs
) -> dict[str, _Longs]:
    last_row = first_row + num_rows - 1
    last_key = batch.positions[last_row].astype(np.int64)
    if batch.last_visible is not None:
        seen_rows = np.arange(len(batch.positions)) + batch.last_visible - batch.positions
        last_key += np.maximum.accumulate(seen_rows)[last_row] - last_row
    return {
        _LAST_KEY: last_key,
        "first_row": first_row,
        "num_rows": num_rows,
        "first_position": batch.positions[first_row].astype(np.int64),
        "pages_at": pages_at,
    }


def _cut(
    batch: Batch, starts: _Longs, counts: _Longs, pages_at: _Longs, size: int
) -> dict[str, _Longs]:
    sequence, nth = _expand(-(-counts // size))
    num_rows = np.minimum(counts[sequence] - nth * size, size)
    return _blocks(batch, starts[sequence] + nth * size, num_rows, pages_at[sequence])


def _write(tasks: NDArray[np.void], fields: dict[str, _Longs], order: _Longs) -> None:
    for name, values in fields.items():
        if name != _LAST_KEY:
            tasks[name][: len(order)] = values[order]


def _expand(counts: _Longs) -> tuple[_Longs, _Longs]:
    """For `counts[i]` items of each `i`: every item's `i`, and its place among those."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
