"""A toy draft model, on a simulated clock. It is the served model again, but for its mistakes."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.rig import STEM, Rig, alone, assert_all_free, small_cache
from tests.engine.test_scheduling import requests, rigs
from tests.support.generations import drain
from tests.support.toy_model import VOCAB, ToyMatcher, ToyModel
from tokenmill.backends.step import SamplingParams, Token
from tokenmill.engine import core
from tokenmill.engine.engine import Engine
from tokenmill.engine.request import Request
from tokenmill.engine.speculation import draft_proposer, draft_runner
from tokenmill.engine.speculation.draft_proposer import DraftProposer
from tokenmill.engine.speculation.draft_runner import DraftModelRunner, SharedCacheRunner
from tokenmill.errors import SetupError
from tokenmill.models.protocol import KVCacheSpec

CLOCK = SimpleNamespace(now=0.0, monotonic=lambda: 0.0, perf_counter=lambda: CLOCK.now)


@pytest.fixture(autouse=True, scope="module")
def simulated_clock():
    with (
        patch.object(core, "time", CLOCK),
        patch.object(draft_proposer, "time", CLOCK),
        patch.object(draft_runner, "time", CLOCK),
    ):
        yield


def without_stale_history(batch, samples):
    """A draft's history lacks a token that is still unread, which the toy would refuse."""
    if callable(samples) or not batch.carried:
        return samples
    return [replace(each, history=None) if each.num_top == 0 else each for each in samples]


class Timed(ToyModel):
    def __init__(self, seconds, right=1.0, **shape):
        super().__init__(**shape)
        self.seconds, self.right = seconds, right

    def launch(self, batch, samples):
        result = super().launch(batch, without_stale_history(batch, samples))

        def timed():
            CLOCK.now += self.seconds * max(1, len(batch.token_ids) / 8)
            if hash((len(self.batches), 7)) % 100 < 100 * self.right:
                return result()
            return [Token((token.id + 1) % VOCAB) for token in result()]

        return timed


def drafting(draft, num_pages=64, draft_pages=64, prefix_cache=True, pools=None, **shape):
    runner = DraftModelRunner(draft, small_cache(draft, draft_pages, prefix_cache), VOCAB)
    proposer = DraftProposer(runner, VOCAB)
    rig = Rig(num_pages, prefix_cache, model=Timed(0.01, **shape), proposer=proposer, **pools or {})
    return rig, runner


class Sharing:
    """A drafter that runs the served toy itself, so the toy checks each page and state it reads."""

    is_ready = True

    def __init__(self, model, right=1.0):
        self._model, self._right = model, right
        self.unread, self.most_unread = 0, 0

    def launch(self, batch, samples):
        ToyModel.launch(self._model, batch, without_stale_history(batch, samples))
        tokens = self._model._sampled
        if hash((len(self._model.batches), 7)) % 100 >= 100 * self._right:
            tokens[:] = [Token((token.id + 1) % VOCAB) for token in tokens]
        self.unread += 1
        self.most_unread = max(self.most_unread, self.unread)

        def result():
            CLOCK.now += 0.001 * len(tokens) ** 2
            self.unread -= 1
            return tokens

        return result


def sharing(right=1.0, num_pages=64, prefix_cache=True, pools=None, **shape):
    drafter = Sharing(model := Timed(0.01, **shape), right)
    runner = SharedCacheRunner(drafter, model.info, None)
    proposer = DraftProposer(runner, VOCAB)
    rig = Rig(num_pages, prefix_cache, model=model, proposer=proposer, **pools or {})
    runner._cache = rig.cache
    return rig, drafter


def without_ngrams(rig):
    """The toy's five tokens repeat so much that n-grams would hide what the draft model does."""
    rig.proposer._ngrams.propose = lambda sequences, *_: [[] for _ in sequences]
    return rig


def gain(rig, requests):
    """Over plain steps, for requests that come one after another."""
    plain = Rig(
        speculation=False,
        model=Timed(0.01, async_scheduling=rig.model.info.limits.async_scheduling),
    )
    times = []
    for each in (plain, without_ngrams(rig)):
        started = CLOCK.now
        for request in requests:
            each.run(request)
        times.append(CLOCK.now - started)
    return times[0] / times[1]


drafts = st.fixed_dictionaries(
    {
        "right": st.sampled_from([0.5, 1.0]),
        "context": st.sampled_from([64, 256]),
        "kv_cache_spec": st.sampled_from([KVCacheSpec.FULL_ATTENTION, KVCacheSpec.RECURRENT]),
        "window": st.sampled_from([None, 20]),
        "async_scheduling": st.booleans(),
    }
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    rigs.filter(lambda shape: shape["kv_cache_spec"] is not KVCacheSpec.STATE),
    drafts,
    st.sampled_from([6, 64]),
    st.lists(st.tuples(requests, st.integers(0, 30), st.booleans()), min_size=1, max_size=4),
    st.sets(st.integers(0, 40), max_size=2),
)
def test_a_draft_changes_no_output_and_leaks_nothing(shape, draft, draft_pages, arrivals, faults):
    del shape["speculation"]
    pools = {name: shape.pop(name) for name in ("num_window_pages", "num_states")}
    model = Timed(0.001, **draft)
    rig, runner = drafting(model, draft_pages=draft_pages, pools=pools, **shape)

    def passing_fault(batch):
        if len(rig.model.batches) in faults and len(batch.page_table) > 1:
            faults.remove(len(rig.model.batches))
            raise ValueError

    rig.model.before_result = passing_fault
    kept = []
    with patch.object(draft_proposer.logger, "warning") as warned_of_a_fault:
        for request, pause, is_cancelled in arrivals:
            sequence = rig.add(replace(request, spans=()))
            rig.step(pause)
            rig.core.drop(sequence) if is_cancelled else kept.append(sequence)
        rig.finish()
    assert not model.complaints
    assert not warned_of_a_fault.called
    assert_all_free(runner.cache)
    assert all(drain(each.generation) == alone(each.request, rig.context) for each in kept)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    rigs.filter(lambda shape: shape["kv_cache_spec"] is not KVCacheSpec.STATE),
    st.sampled_from([0.7, 1.0]),
    st.lists(st.tuples(requests, st.integers(0, 12), st.booleans()), min_size=1, max_size=4),
)
def test_a_drafter_in_the_same_cache_spoils_no_page_or_state(shape, right, arrivals):
    del shape["speculation"]
    pools = {name: shape.pop(name) for name in ("num_window_pages", "num_states")}
    rig, _ = sharing(right, pools=pools, **shape)
    kept = []
    with patch.object(draft_proposer.logger, "warning") as warned_of_a_fault:
        for request, pause, is_cancelled in arrivals:
            sequence = without_ngrams(rig).add(replace(request, spans=(), adapter=None))
            rig.step(pause)
            rig.core.drop(sequence) if is_cancelled else kept.append(sequence)
        rig.finish()
    assert not warned_of_a_fault.called
    assert all(drain(each.generation) == alone(each.request, rig.context) for each in kept)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("new_matcher", [None, ToyMatcher])
@pytest.mark.parametrize("shape", [{"window": 20}, {"kv_cache_spec": KVCacheSpec.RECURRENT}])
def test_a_drafter_with_the_same_scores_is_always_right(async_scheduling, new_matcher, shape):
    rig, drafter = sharing(async_scheduling=async_scheduling, **shape)
    request = Request(STEM, 30, sampling=SamplingParams(1.0), new_matcher=new_matcher)
    assert drain(without_ngrams(rig).run(request).generation) == alone(request, 256)
    assert rig.scheduler.stats.accepted_tokens == rig.scheduler.stats.drafted_tokens > 20
    assert drafter.most_unread == 1 + (async_scheduling and not new_matcher)


def test_a_budget_for_thinking_makes_drafts_wait_for_the_host_only_near_its_end():
    class Budget(ToyMatcher):
        def allowed(self):
            return super().allowed() if len(self.tokens) >= 20 else None

    rig, drafter = sharing(async_scheduling=True)
    request = Request(STEM, 30, new_matcher=Budget, free_tokens=20)
    assert drain(without_ngrams(rig).run(request).generation) == alone(request, 256)
    assert rig.scheduler.stats.accepted_tokens == rig.scheduler.stats.drafted_tokens > 20
    assert drafter.most_unread == 2


def test_losses_in_a_small_crowd_do_not_stop_the_drafts_of_a_lone_request():
    rig, _ = sharing()
    without_ngrams(rig).add_all([Request((first, 1), 60) for first in range(4)])
    rig.finish()
    assert gain(rig, [Request((2, 3), 40)]) > 2


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(1.0, presence_penalty=1.0)])
@pytest.mark.parametrize("spec", [KVCacheSpec.FULL_ATTENTION, KVCacheSpec.RECURRENT])
def test_a_draft_model_with_the_same_scores_is_always_right_even_when_sampling(sampling, spec):
    rig, _ = drafting(Timed(0.001, kv_cache_spec=spec))
    without_ngrams(rig).run(Request(STEM, 150, sampling=sampling, seed=5))
    assert rig.scheduler.stats.accepted_tokens == rig.scheduler.stats.drafted_tokens > 110


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(
    ("seconds", "right", "least"), [(0.001, 0.7, 1.7), (0.001, 0.0, 0.97), (0.012, 0.9, 0.97)]
)
def test_it_gains_where_it_can_and_backs_off_elsewhere(async_scheduling, seconds, right, least):
    rig, _ = drafting(Timed(seconds, right), async_scheduling=async_scheduling)
    assert gain(rig, [Request((first, *STEM[:20]), 120) for first in range(5)]) > least


def test_it_comes_back_once_it_pays_again():
    draft = Timed(0.001, right=0.0)
    rig, _ = drafting(draft)
    gain(rig, [Request((1, 2), 200)])
    draft.right = 0.9
    assert gain(rig, [Request((first, 3), 200) for first in range(2)]) > 1.5


def test_short_answers_do_not_pay_for_the_reading_of_long_prompts():
    rig, _ = drafting(Timed(0.002))
    assert gain(rig, [Request((*divmod(n, 5), *STEM * 3), 5) for n in range(12)]) > 0.97


def test_a_crowd_never_runs_the_draft_model():
    draft = Timed(0.001)
    rig, _ = drafting(draft, max_tokens=128)
    rig.add_all([Request((first % VOCAB, 1), 40) for first in range(8)])
    rig.finish()
    assert not draft.batches


def test_the_draft_model_has_a_prefix_cache_too():
    draft = Timed(0.001)
    rig, _ = drafting(draft)
    history = without_ngrams(rig).run(Request(STEM, 60)).tokens
    draft.batches.clear()
    rig.run(Request((*history, 1), 60))
    assert draft.batches[0].positions[0] >= 112


def test_a_draft_model_that_fails_costs_no_request_anything():
    draft = Timed(0.001)
    rig, runner = drafting(draft)
    draft.before_result = lambda batch: 1 / (len(draft.batches) < 5)
    request = Request(STEM, 100)
    assert drain(without_ngrams(rig).run(request).generation) == alone(request, 256)
    assert len(draft.batches) == 5
    assert_all_free(runner.cache)


def test_the_engine_closes_its_draft_model_and_refuses_one_that_cannot_go_back():
    draft = ToyModel()
    Engine(ToyModel(), draft=draft).shutdown()
    assert draft.closed.is_set()
    with pytest.raises(SetupError, match="the draft model runs one request at a time"):
        Engine(ToyModel(), draft=ToyModel(kv_cache_spec=KVCacheSpec.STATE))
