"""Cuts a step's attention into tasks that keep the whole card busy.

The cut decides only who computes what. The kernel gives the same bits for any of them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cuda.records import NONE
from tokenmill.backends.step import Batch

_Longs = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class TaskPlanner:
    rows_per_task: int
    split_keys: int
    tasks_to_fill_card: int

    def max_tasks(self, num_rows: int, max_sequences: int) -> int:
        blocks = min(num_rows, max_sequences + num_rows // self.rows_per_task)
        return blocks + self.tasks_to_fill_card

    def plan(
        self,
        batch: Batch,
        pages_at: _Longs,
        max_partials: int,
        tasks: NDArray[np.void],
        rows: NDArray[np.void],
    ) -> None:
        """Fills the leading `tasks`, and `first_partial` of the `rows` that are split."""
        # A block is as many rows of one sequence as fit a task.
        starts = batch.row_starts.astype(np.int64)
        sequence, nth = _expand(-(-np.diff(starts) // self.rows_per_task))
        first_row = starts[sequence] + nth * self.rows_per_task
        num_rows = np.minimum(starts[sequence + 1] - first_row, self.rows_per_task)
        first_position = batch.positions[first_row]
        num_splits = -(-(first_position + num_rows) // self.split_keys)

        # A block with more than a fair share of the work is shared out, while its results fit.
        share = max(1, -(-int(num_splits.sum()) // self.tasks_to_fill_card))
        num_partials = np.where(num_splits > share, num_splits * num_rows, 0)
        smallest_first = num_partials.argsort(kind="stable")
        end_partial = np.empty_like(num_partials)
        end_partial[smallest_first] = num_partials[smallest_first].cumsum()
        is_shared = (num_partials > 0) & (end_partial <= max_partials)
        first_partial = np.where(is_shared, end_partial - num_partials, NONE)
        splits_per_task = np.where(is_shared, share, num_splits)

        # The card starts tasks in order, so the longest go first.
        block, nth = _expand(-(-num_splits // splits_per_task))
        first_split = nth * splits_per_task[block]
        end_split = np.minimum(first_split + splits_per_task[block], num_splits[block])
        order = (first_split - end_split).argsort(kind="stable")
        block = block[order]
        tasks = tasks[: len(block)]
        tasks["first_row"] = first_row[block]
        tasks["num_rows"] = num_rows[block]
        tasks["first_position"] = first_position[block]
        tasks["pages_at"] = pages_at[sequence[block]]
        tasks["first_split"] = first_split[order]
        tasks["end_split"] = end_split[order]
        tasks["first_partial"] = first_partial[block]
        tasks["partials_per_row"] = num_splits[block]

        block, nth = _expand(num_rows * is_shared)
        row_partials = first_partial[block] + nth * num_splits[block]
        rows["first_partial"][first_row[block] + nth] = row_partials


def _expand(counts: _Longs) -> tuple[_Longs, _Longs]:
    """For `counts[i]` items of each `i`: every item's `i`, and its place among those."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
