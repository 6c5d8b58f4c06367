"""Recurrent states. The toy model complains of any state that is not exactly the one it needs."""

from dataclasses import replace

import pytest

from tests.engine.rig import STEM, Rig, alone
from tests.support.generations import drain
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.request import Request
from tokenmill.models.protocol import KVCacheSpec


def hybrid(**shape):
    return Rig(kv_cache_spec=KVCacheSpec.RECURRENT, **shape)


def cached(rig, token_ids, max_tokens=1):
    return rig.run(Request(tuple(token_ids), max_tokens)).generation.num_cached_tokens


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("speculation", [False, True])
def test_the_next_turn_goes_on_from_the_last_page_of_the_answer(async_scheduling, speculation):
    rig = hybrid(async_scheduling=async_scheduling, speculation=speculation)
    history = rig.run(Request(STEM, 100)).tokens
    assert rig.cache.states.pool.count_idle(range(32)) == 2
    assert cached(rig, [*history, 4, 4]) == 160


@pytest.mark.parametrize("length", [64, 65, 66, 70, 79])
def test_the_next_turn_hits_when_the_template_has_rewritten_the_last(length):
    rig, prompt = hybrid(), (STEM * 2)[:length]
    rig.run(Request(prompt, 60))
    assert cached(rig, [*prompt[:-5], *[3] * 40]) == 48


def test_a_system_prompt_is_saved_where_two_requests_part():
    rig = hybrid()
    assert [cached(rig, [*STEM, *[own] * 60]) for own in range(3)] == [0, 0, 64]


def test_a_second_question_about_a_long_text_hits():
    rig = hybrid(num_pages=256, context=1024, max_tokens=256)
    assert [cached(rig, [*STEM * 12, *[own] * 60]) for own in range(2)] == [0, 640]


def test_a_snapshot_costs_no_step():
    rig = hybrid(max_tokens=128)
    rig.run(Request(STEM, 1))
    assert len(rig.model.batches) == 1


def test_rejected_drafts_are_taken_back_and_accepted_ones_save_steps():
    rig, request = hybrid(), Request(STEM, 150)
    assert drain(rig.run(request).generation) == alone(request, 256)
    stats = rig.scheduler.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert len(rig.model.batches) == 3 + 149 - stats.accepted_tokens


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_answers_to_one_prompt_share_its_snapshot(prefix_cache):
    rig = hybrid(prefix_cache=prefix_cache)
    request = Request(STEM, 1, sampling=SamplingParams(1.0))
    rig.add_all([replace(request, seed=seed) for seed in range(4)])
    rig.step(20)
    assert rig.num_rows == 48 + 4 * (len(STEM) - 48)
    assert rig.cache.states.pool.count_idle(range(32)) == prefix_cache


def test_as_many_sequences_run_as_there_are_slots():
    rig = hybrid(num_states=4, max_tokens=64)
    sequences = [rig.add(Request((first % 5, first // 5), 60)) for first in range(6)]
    rig.step(30)
    assert len(rig.scheduler.running) == 4
    rig.finish()
    assert rig.scheduler.stats.preemptions == 0
    assert all(drain(each.generation) == alone(each.request, 256) for each in sequences)
