"""Short requests among long ones, on a model that only moves a simulated clock."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.rig import Rig
from tests.support.toy_model import ToyModel
from tokenmill.backends.step import CacheBudget, Token
from tokenmill.engine import core
from tokenmill.engine.request import Request
from tokenmill.models.protocol import KVCacheSpec


class TimedModel(ToyModel):
    """As slow as a 135M model on two cores: 1000 tokens/s at position 0, and half that at 3000."""

    def __init__(self, believed_break_even=3000, decode_cost=1, **shape):
        super().__init__(**{"context": 8192, "max_tokens": 512, "max_sequences": 64} | shape)
        self.info = replace(self.info, attention_break_even=believed_break_even)
        self.now = self._busy_until = 0.0
        self._decode_cost = decode_cost

    def cache_budget(self):
        return CacheBudget(1 << 16, 1)

    def open_cache(self, *sizes):
        pass

    def launch(self, batch, samples):
        limits = self.info.limits
        assert len(batch.page_table) <= limits.max_sequences
        assert len(samples) <= limits.max_logit_rows
        self.batches.append(batch)
        work = max(len(batch.token_ids), limits.free_rows) + batch.positions.sum() / 3000
        decodes = batch.positions[batch.row_starts[:-1][np.diff(batch.row_starts) == 1]]
        work += (self._decode_cost - 1) * decodes.sum() / 3000
        self._busy_until = done = max(self.now, self._busy_until) + work / 1000

        def result():
            self.now = max(self.now, done)
            return [Token(1, -1.0)] * len(samples)

        return result


@pytest.fixture
def timed_rig(monkeypatch):
    def make(num_pages=8192, prefix_cache=True, **shape):
        model = TimedModel(**shape)
        clock = SimpleNamespace(monotonic=lambda: model.now, perf_counter=lambda: model.now)
        monkeypatch.setattr(core, "time", clock)
        return Rig(num_pages, prefix_cache, speculation=False, model=model)

    return make


def prompt(number, length):
    return (number, *[1] * (length - 1))


def add_long(rig, count, max_tokens=1, length=4000, **options):
    return [rig.add(Request(prompt(i, length), max_tokens, **options)) for i in range(count)]


def seconds_to_first_token(rig, token_ids):
    """For a request that arrives at the worst time: just as a step begins."""
    arrived = rig.model.now
    rig.core.step()
    sequence = rig.add(Request(token_ids, 3))
    while len(sequence.tokens) == len(token_ids):
        rig.core.step()
    seconds = rig.model.now - arrived
    while not sequence.is_finished:
        rig.core.step()
    return seconds


@pytest.mark.parametrize(
    ("shape", "long"),
    [
        pytest.param({}, {}, id="prefills"),
        pytest.param({"believed_break_even": 1500}, {}, id="attention is cheaper than thought"),
        pytest.param({"believed_break_even": 6000}, {}, id="attention is dearer than thought"),
        pytest.param({}, {"max_tokens": 300}, id="prefills and decodes"),
        pytest.param({}, {"prompt_logprobs": 0, "length": 1000}, id="scored prompts"),
        pytest.param({"async_scheduling": True}, {"max_tokens": 100}, id="async scheduling"),
        pytest.param({"max_sequences": 4, "spare_logit_rows": 0}, {"max_tokens": 100}, id="places"),
        pytest.param({"max_sequences": 1}, {"max_tokens": 20}, id="one place"),
        pytest.param({"num_pages": 770}, {"max_tokens": 200}, id="pages"),
        pytest.param(
            {"num_pages": 770, "async_scheduling": True}, {"max_tokens": 200}, id="pages, ahead"
        ),
        pytest.param(
            {"kv_cache_spec": KVCacheSpec.STATE, "max_sequences": 4},
            {"max_tokens": 99},
            id="states",
        ),
    ],
)
def test_a_short_request_starts_within_a_second_whenever_it_arrives(timed_rig, shape, long):
    rig = timed_rig(**shape)
    sequences, waits = add_long(rig, 16, **long), []
    while not all(each.is_finished for each in sequences):
        waits.append(seconds_to_first_token(rig, prompt(100 + len(waits), 35)))
    assert len(waits) > 40
    assert max(waits) <= 1.0
    rig.finish()


def test_a_turn_of_a_cached_conversation_counts_as_short(timed_rig):
    rig, history = timed_rig(), prompt(99, 3000)
    rig.run(Request(history, 1))
    add_long(rig, 16)
    rig.step(5)
    assert seconds_to_first_token(rig, history + (2,) * 35) <= 1.0


def test_a_middling_prompt_does_not_sit_out_the_long_ones(timed_rig):
    rig = timed_rig()
    first, *_ = add_long(rig, 16)
    seconds_to_first_token(rig, prompt(99, 1000))
    assert not first.is_finished


@pytest.mark.parametrize("length", [35, 1000])
@pytest.mark.parametrize(
    "shape", [{}, {"max_sequences": 1}, {"max_sequences": 4}, {"num_pages": 251}], ids=str
)
def test_an_endless_flow_of_shorter_requests_leaves_long_ones_about_half_the_time(
    timed_rig, shape, length
):
    rig = timed_rig(**shape)
    add_long(rig, 3)
    rig.finish()
    undisturbed = rig.model.now

    rig = timed_rig(**shape)
    sequences, number = add_long(rig, 3), 100
    while not all(each.is_finished for each in sequences):
        while len(rig.scheduler.waiting) < 20:
            rig.add(Request(prompt(number := number + 1, length), 2))
        rig.step()
        # The smallest chunk, of 16 tokens, may overdraw the shorter ones' half of about 60.
        assert rig.model.now < 2.4 * undisturbed


def test_prompts_of_like_length_end_in_the_order_of_their_arrival(timed_rig):
    rig = timed_rig()
    sequences = [rig.add(Request(prompt(i, 1000 - 50 * i), 1)) for i in range(8)]
    while not rig.core.is_idle:
        rig.step()
        started = [each.is_finished or each.num_computed > 0 for each in sequences]
        assert sum(started) <= 1 + sum(each.is_finished for each in sequences)
        assert started == sorted(started, reverse=True)


def test_a_lone_prompt_gets_whole_steps(timed_rig):
    rig = timed_rig()
    rig.run(Request(prompt(0, 4000), 1))
    assert min(len(batch.token_ids) for batch in rig.model.batches[:-1]) > 100


def test_sequences_that_outnumber_a_step_miss_steps_in_turn(timed_rig):
    rig = timed_rig(max_sequences=4)
    sequences = add_long(rig, 4, max_tokens=1000, length=600)
    rig.step(40)
    sequences.append(rig.add(Request(prompt(99, 35), 1000)))
    rig.step()
    before = [len(each.tokens) for each in sequences]
    rig.step(50)
    assert [len(s.tokens) - count for s, count in zip(sequences, before, strict=True)] == [40] * 5


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_short_request_preempts_the_youngest_long_one_when_no_page_is_left(
    timed_rig, async_scheduling
):
    rig = timed_rig(num_pages=100, async_scheduling=async_scheduling)
    oldest, youngest = add_long(rig, 2, max_tokens=200, length=640)
    while rig.pool.num_available > 3:
        rig.step()
    assert seconds_to_first_token(rig, prompt(99, 35)) < 0.1
    assert (list(rig.scheduler.running), list(rig.scheduler.waiting)) == ([oldest], [youngest])
    rig.finish()


def test_a_short_request_gets_the_pages_of_the_only_long_one(timed_rig):
    rig = timed_rig(num_pages=100)
    rig.add(Request(prompt(98, 35), 800))
    add_long(rig, 1, max_tokens=500, length=1000)
    while rig.pool.num_available > 3:
        rig.step()
    for number in (100, 101):
        assert seconds_to_first_token(rig, prompt(number, 35)) < 0.1
    rig.finish()


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_short_requests_that_outgrow_the_pool_do_not_starve_long_ones(
    timed_rig, seed, async_scheduling
):
    rig, rng = (
        timed_rig(100, prefix_cache=False, async_scheduling=async_scheduling),
        random.Random(seed),
    )
    rig.add(Request(prompt(99, 35), 200))
    rig.step(3)
    sequences = add_long(rig, 2, max_tokens=250, length=640)
    # Enough steps for the three to run in turn, with one wait for the short ones to end.
    while (step := len(rig.model.batches)) < 1000:
        while len(rig.scheduler.waiting) < 12:
            rig.add(Request(prompt(100 + step, rng.randint(10, 200)), rng.randint(1, 200)))
        rig.step()
    assert all(each.is_finished for each in sequences)
    assert rig.scheduler.stats.preemptions


def add_group(rig, num_prompts, n, length, max_tokens):
    """As one request to /v1/completions brings them."""
    requests = (Request(prompt(i, length), max_tokens, group="one") for i in range(num_prompts))
    return [sequence for request in requests for sequence in rig.add_all([request] * n)]


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(
    ("shape", "group"),
    [
        pytest.param({}, (64, 16, 4, 500), id="places"),
        pytest.param({}, (64, 16, 2000, 100), id="long prompts"),
        pytest.param({}, (1024, 1, 100, 1), id="prompts alone"),
        pytest.param({"num_pages": 100}, (64, 16, 35, 500), id="pages"),
        pytest.param({"max_sequences": 4}, (1, 16, 35, 2000), id="one prompt"),
        pytest.param({"max_sequences": 256}, (64, 16, 35, 500), id="large steps"),
    ],
)
def test_a_short_request_starts_at_once_beside_a_large_group(
    timed_rig, shape, group, async_scheduling
):
    rig = timed_rig(async_scheduling=async_scheduling, **shape)
    sequences = add_group(rig, *group)
    waits = [seconds_to_first_token(rig, prompt(2000 + i, 35)) for i in range(40)]
    assert max(waits) <= (1.0 if async_scheduling else 0.5)
    assert not sequences[-1].is_finished


def test_a_stream_keeps_its_pace_beside_a_large_group_whose_sequences_take_turns(timed_rig):
    rig = timed_rig(max_sequences=256)
    sequences = add_group(rig, 16, 16, 200, 500)
    rig.step(100)
    stream = rig.add(Request(prompt(99, 35), 500))
    rig.step(2)
    running = [each for each in sequences if each in rig.scheduler.running]
    started, before = rig.model.now, [len(each.tokens) for each in [stream, *running]]
    rig.step(100)
    own, *others = (len(s.tokens) - n for s, n in zip([stream, *running], before, strict=True))
    assert own == 100
    assert rig.model.now - started < 100 * 0.06
    assert min(others) >= max(others) - 1 > 0


@pytest.mark.parametrize("group", [(1, 16, 7000), (3, 16, 2000), (8, 1, 7000)], ids=str)
def test_nobody_waits_long_beside_a_group_whose_decodes_are_dearer_than_prefills(timed_rig, group):
    rig = timed_rig(decode_cost=8)
    stream = rig.add(Request(prompt(99, 35), 8000))
    sequences = add_group(rig, *group, 1000)
    while len(sequences[-1].tokens) < group[-1] + 3:
        rig.step()
    for _ in range(20):
        started, length = rig.model.now, len(stream.tokens)
        rig.step()
        assert len(stream.tokens) == length + 1
        assert rig.model.now - started < 0.25
        assert seconds_to_first_token(rig, prompt(100 + length, 35)) < 0.5


@pytest.mark.parametrize("shape", [{}, {"max_sequences": 4}, {"num_pages": 30}], ids=str)
def test_a_group_ends_in_an_endless_flow_of_others(timed_rig, shape):
    rig, number = timed_rig(**shape), 100
    sequences = add_group(rig, 8, 4, 35, 20)
    while not all(each.is_finished for each in sequences):
        while len(rig.scheduler.waiting) < 20:
            rig.add(Request(prompt(number := number + 1, 35), 20))
        rig.step()
        assert number < 2000
    rig.finish()
