"""Steps are sized from measured speed."""

import pytest

from tests.support.toy_model import ToyModel
from tokenmill.engine.pacing import Pacer


def pacer_at(tokens_per_second):
    pacer = Pacer(ToyModel(max_tokens=100_000).info)
    pacer.record(tokens_per_second, True, 1.0)
    return pacer


def test_the_first_step_is_small_since_nothing_is_measured():
    assert Pacer(ToyModel(max_tokens=100_000).info).budget(has_decodes=False).work == 128


@pytest.mark.parametrize(("has_decodes", "seconds"), [(True, 0.12), (False, 0.25)])
def test_a_step_is_shorter_while_readers_wait_for_tokens(has_decodes, seconds):
    assert pacer_at(1000).budget(has_decodes).work == pytest.approx(1000 * seconds)


@pytest.mark.parametrize(("tokens_per_second", "work"), [(100, 64), (10, 20)])
def test_a_slow_machine_takes_longer_steps_to_stay_efficient_up_to_a_limit(tokens_per_second, work):
    assert pacer_at(tokens_per_second).budget(has_decodes=False).work == pytest.approx(work)


def test_half_of_a_budget_is_kept_whatever_the_other_half_spends():
    budget = pacer_at(100).budget(has_decodes=True)
    with budget.halved():
        budget.spend(0, budget.affordable(0), budget.logit_rows)
    assert budget.work - budget.work_spent == pytest.approx(6)
    assert (budget.rows, budget.logit_rows) == (100_000 - 16, 6)


def test_the_estimate_follows_a_change_of_speed_and_ignores_steps_of_decodes():
    pacer = pacer_at(1000)
    for _ in range(20):
        pacer.record(500, True, 1.0)
        pacer.record(1, False, 9.0)
    assert pacer.budget(has_decodes=True).work == pytest.approx(60, rel=1e-3)


def test_a_tiny_prefill_is_not_taken_for_a_slow_machine():
    assert pacer_at(1).budget(True).work == pacer_at(8).budget(True).work


@pytest.mark.parametrize("position", [0, 1000, 20_000])
def test_a_chunk_is_the_most_that_fits_with_its_attention(position):
    budget = pacer_at(10_000).budget(has_decodes=True)
    rows = budget.affordable(position)
    budget.spend(position, rows, 0)
    assert budget.work_spent <= budget.work
    budget.spend(position + rows, 1, 0)
    assert budget.work_spent > budget.work
    assert budget.affordable(0) == 0


def test_prefills_move_however_slow_the_decodes_are():
    budget = pacer_at(10).budget(has_decodes=True)
    budget.spend_on_decodes([0] * 50)
    assert budget.work == 2 * budget.work_spent
    assert budget.affordable(1_000_000) == 16


def test_steps_shrink_after_memory_has_run_out_and_grow_back():
    pacer = pacer_at(1000)
    pacer.shrink_below(100)
    assert pacer.budget(has_decodes=False).rows == 50
    for _ in range(200):
        pacer.record(1, False, 0.01)
    assert pacer.budget(has_decodes=False).rows == 100_000
