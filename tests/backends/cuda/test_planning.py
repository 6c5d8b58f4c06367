"""The host's side of a step, at the sizes of a real card."""

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.cards import CARDS
from tests.backends.cuda.support.probe import batch_of
from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.packing import Bucket, bucket_sizes
from tokenmill.backends.cuda.planning import TaskPlanner
from tokenmill.backends.cuda.records import NONE, ROW, TASK

SIZES = sizes_for(CARDS[90])
LIMITS, SPLIT = SIZES.limits, SIZES.split_keys


def plan(spans, rows_per_task=16):
    """The rows and the real tasks, as a kernel would find them."""
    batch = batch_of(spans, np.zeros((len(spans), 1 << 12), np.int32))
    size = next(size for size in bucket_sizes(LIMITS) if size[0] >= len(batch.positions))
    planner = TaskPlanner(rows_per_task, SPLIT, tasks_to_fill_card=66)
    bucket = Bucket(size, LIMITS.max_sequences, SIZES.max_partials, planner)
    words = torch.zeros(1 << 21, dtype=torch.int32)
    bucket.pack(batch, torch.bfloat16, words.numpy())
    step = bucket.step(words, words)
    for table in (step.rows, step.logit_rows, step.tasks, step.samples):
        assert table.data_ptr() % 16 == 0
    rows, tasks = step.rows.numpy().view(ROW)[:, 0], step.tasks.numpy().view(TASK)[:, 0]
    return rows[: len(batch.positions)], tasks[tasks["num_rows"] > 0]


@pytest.mark.parametrize("seed", range(12))
def test_every_split_of_every_row_is_done_once_and_has_its_own_place(seed):
    random = np.random.default_rng(seed)
    spans, room = {}, LIMITS.max_tokens
    for sequence in range(random.choice([1, 3, 40, LIMITS.max_sequences])):
        num_later = LIMITS.max_sequences - sequence - 1
        count = min(random.choice([1, 1, 1, 4, 17, 300]), room - num_later)
        start = random.integers(random.choice([1, 3000, 60000], p=[0.3, 0.5, 0.2]))
        spans[sequence], room = (start, start + count), room - count
    rows, tasks = plan(spans, rows_per_task=random.choice([1, 9, 16, 64]))

    done = np.zeros((len(rows), 128), int)
    places = []
    for task in tasks:
        splits = range(task["first_split"], task["end_split"])
        for nth in range(task["num_rows"]):
            row = task["first_row"] + nth
            assert rows[row]["position"] == task["first_position"] + nth
            done[row, splits.start : splits.stop] += 1
            if task["first_partial"] == NONE:
                assert rows[row]["first_partial"] == NONE and splits.start == 0
                assert splits.stop > rows[row]["position"] // SPLIT
            else:
                first = task["first_partial"] + nth * task["partials_per_row"]
                assert rows[row]["first_partial"] == first
                places += [first + split for split in splits]
    assert (done[np.arange(128) <= rows["position"][:, None] // SPLIT] == 1).all()
    assert len(set(places)) == len(places) and max(places, default=0) < SIZES.max_partials


def test_one_long_sequence_fills_the_card_and_many_short_ones_need_no_merge():
    _, tasks = plan({0: (32767, 32768)})
    assert len(tasks) == 64
    rows, tasks = plan(dict.fromkeys(range(256), (700, 701)))
    assert len(tasks) == 256 and (rows["first_partial"] == NONE).all()


@pytest.mark.parametrize("capability", CARDS)
def test_buckets_are_few_waste_little_and_reach_the_limits(capability):
    limits = sizes_for(CARDS[capability]).limits
    sizes = bucket_sizes(limits)
    assert len(sizes) <= 64 and sizes[-1] == (limits.max_tokens, limits.max_logit_rows)
    rows = np.unique([size[0] for size in sizes])
    wanted = np.arange(32, limits.max_tokens + 1)
    assert (wanted / rows[rows.searchsorted(wanted)]).min() > 0.8
