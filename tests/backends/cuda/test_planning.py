"""The host's side of a step, at the sizes of a real card."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.cards import ATTENTION_8B, CARDS, MATRICES_8B
from tests.backends.cuda.support.probe import batch_of
from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.linear import linear
from tokenmill.backends.cuda.packing import Bucket, Needs, bucket_sizes
from tokenmill.backends.cuda.planning import planner_for, tiles_for
from tokenmill.backends.cuda.precompile import DryDevice
from tokenmill.backends.cuda.records import NONE, ROW, TASK

H100 = CARDS[90]
SIZES = sizes_for(H100)
DEVICE = DryDevice(H100)
LIMITS, SPLIT = SIZES.limits, tiles_for(DEVICE, SIZES, ATTENTION_8B, True).decode.depth


def plan(spans, spec=ATTENTION_8B):
    """The rows, and the real merges, decode tasks and prefill tasks, as kernels would find them."""
    batch = batch_of(spans, np.zeros((len(spans), 1 << 12), np.int32))
    size = next(size for size in bucket_sizes(LIMITS) if size[0] >= len(batch.positions))
    planner = planner_for(H100, SIZES, spec, tiles_for(DEVICE, SIZES, spec, True))
    bucket = Bucket(size, LIMITS.max_sequences, SIZES.max_partials, Needs((planner,)))
    words = torch.zeros(1 << 21, dtype=torch.int32)
    bucket.pack(batch, torch.bfloat16, words.numpy())
    step = bucket.step(words, words)
    for table in (step.rows, step.logit_rows, step.tasks[planner], step.samples):
        assert table.data_ptr() % 16 == 0
    rows, tasks = step.rows.numpy().view(ROW)[:, 0], step.tasks[planner].numpy().view(TASK)[:, 0]
    first_prefill = len(tasks) - planner.max_prefill_tasks(size[0])
    merges, decodes, prefills = np.split(tasks, [planner.max_merges, first_prefill])
    assert not merges["num_rows"][size[0] :].any()
    assert decodes["num_rows"].max() <= planner.decode_rows
    assert prefills["num_rows"].max(initial=0) <= planner.prefill_rows
    real = (each[each["num_rows"] > 0] for each in (merges, decodes, prefills[::-1]))
    return rows[: len(batch.positions)], *real


@pytest.mark.parametrize("seed", range(24))
def test_every_split_of_every_row_is_done_once_and_has_its_own_place(seed):
    random = np.random.default_rng(seed)
    spans, room = {}, LIMITS.max_tokens
    for sequence in range(random.choice([1, 3, 40, LIMITS.max_sequences])):
        num_later = LIMITS.max_sequences - sequence - 1
        count = min(random.choice([1, 1, 1, 4, 17, 256, 257]), room - num_later)
        start = random.integers(random.choice([1, 3000, 60000], p=[0.3, 0.5, 0.2]))
        spans[sequence], room = (start, start + count), room - count
    num_heads, num_kv_heads = [(32, 8), (28, 4), (12, 12), (4, 1), (71, 1)][seed % 5]
    spec = replace(ATTENTION_8B, num_heads=num_heads, num_kv_heads=num_kv_heads)
    rows, merges, decodes, prefills = plan(spans, spec)
    assert (prefills["first_partial"] == NONE).all()
    assert (rows["position"][merges["first_row"]] == merges["first_position"]).all()
    merged_from = dict(zip(merges["first_row"], merges["first_partial"], strict=True))
    assert len(merged_from) == len(merges)

    done = np.zeros((len(rows), 1024), int)
    places = []
    for task in np.concatenate([decodes, prefills]):
        splits = range(task["first_split"], task["end_split"])
        for nth in range(task["num_rows"]):
            row = task["first_row"] + nth
            assert rows[row]["position"] == task["first_position"] + nth
            done[row, splits.start : splits.stop] += 1
            if task["first_partial"] == NONE:
                assert row not in merged_from and splits.start == 0
                assert splits.stop > rows[row]["position"] // SPLIT
            else:
                first = task["first_partial"] + nth * task["partials_per_row"]
                assert merged_from[row] == first
                places += [first + split for split in splits]
    assert (done[np.arange(1024) <= rows["position"][:, None] // SPLIT] == 1).all()
    assert len(set(places)) == len(places) and max(places, default=0) < SIZES.max_partials


@pytest.mark.parametrize("length", [300, 2200, 8192, 65536])
def test_one_stream_fills_the_card_or_has_a_program_for_each_split(length):
    _, merges, tasks, _ = plan({0: (length - 1, length)})
    assert len(merges) == 1
    if length < 2200:
        assert len(tasks) == -(-length // SPLIT)
    else:
        assert len(tasks) * ATTENTION_8B.num_kv_heads >= H100.num_multiprocessors


def test_many_streams_need_no_merge():
    _, merges, decodes, prefills = plan(dict.fromkeys(range(256), (700, 701)))
    assert (len(merges), len(decodes), len(prefills)) == (0, 256, 0)


def test_a_prompt_among_streams_gets_the_prefill_tile_longest_first():
    _, _, decodes, prefills = plan({0: (50, 51), 1: (0, 2048), 2: (60, 61)})
    assert len(decodes) == 2 and prefills["num_rows"].tolist() == [32] * 64
    assert (np.diff(prefills["end_split"]) <= 0).all()


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("width", "depth"), MATRICES_8B)
def test_the_matmul_fills_the_card_at_every_size(width, depth, batch_invariant):
    def launch(kernel, grid, *arguments, **settings):
        launches.append((math.prod(grid), settings))

    device = DryDevice(H100)
    device.launch, empty = launch, device.empty
    for num_rows in dict(bucket_sizes(LIMITS)):
        launches, x, weight = [], empty(num_rows, depth), empty(width, depth)
        if batch_invariant:
            weight, shifts = DeviceWeight(weight, width, depth), None
        else:  # As an int8 table, which cuBLAS never takes.
            weight, shifts = DeviceWeight(weight.char(), width, depth, empty(width)), x
        linear(device, empty(num_rows, width), x, weight, shifts, batch_invariant)
        num_programs, tile = launches[0]
        # Large tiles take a multiprocessor each, and one nearly full wave of them is best.
        assert num_programs >= H100.num_multiprocessors * (1 if num_rows <= 64 else 0.9), num_rows
        if num_rows >= 512:
            assert len(launches) == 1 and min(tile["BLOCK_ROWS"], tile["BLOCK_OUTPUTS"]) >= 128


@pytest.mark.parametrize("capability", CARDS)
def test_buckets_are_few_waste_little_and_reach_the_limits(capability):
    limits = sizes_for(CARDS[capability]).limits
    sizes = bucket_sizes(limits)
    assert len(sizes) <= 64 and sizes[-1] == (limits.max_tokens, limits.max_logit_rows)
    rows = np.unique([size[0] for size in sizes])
    wanted = np.arange(32, limits.max_tokens + 1)
    assert (wanted / rows[rows.searchsorted(wanted)]).min() > 0.8
