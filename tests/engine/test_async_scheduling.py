"""A model that runs ahead gets each step before the last one's tokens are read."""

from dataclasses import replace

import pytest

from tests.engine.rig import STEM, Rig, alone
from tests.support.generations import drain
from tests.support.toy_model import ToyMatcher
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.request import Request
from tokenmill.errors import DeviceLostError, RequestError

PLAIN = Request(STEM[:8], 20)
PENALIZED = replace(PLAIN, sampling=SamplingParams(1.0, presence_penalty=1.0))
CONSTRAINED = replace(PLAIN, max_tokens=50, new_matcher=ToyMatcher)


def rig_with(*requests):
    rig = Rig(async_scheduling=True, speculation=False, max_tokens=64)
    return rig, [rig.add(request) for request in requests]


def is_unharmed(sequence):
    return drain(sequence.generation) == alone(sequence.request, 256)


@pytest.mark.parametrize(
    ("other", "order"),
    [
        (PLAIN, ["forward", "sampling", "result"]),
        (PENALIZED, ["forward", "result", "sampling"]),
        (CONSTRAINED, ["forward", "result", "sampling"]),
    ],
)
def test_the_forward_pass_is_queued_before_the_last_result_is_read(other, order):
    rig, sequences = rig_with(PLAIN, other)
    events = []
    rig.model.before_launch = lambda batch: events.append("forward")
    rig.model.before_sampling = lambda batch: events.append("sampling")
    rig.model.before_result = lambda batch: events.append("result")
    rig.finish()
    assert events[2:59] == order * 19
    assert all(len(batch.carried) == 2 for batch in rig.model.batches[1:20])
    assert all(map(is_unharmed, sequences))


def test_a_sequence_that_ends_under_a_queued_forward_pass_gets_no_further_token():
    rig, sequences = rig_with(CONSTRAINED, replace(PENALIZED, max_tokens=50))
    rig.finish()
    assert sum(sequences[0].id in batch.sequence_ids for batch in rig.model.batches) == 31
    assert len(sequences[0].matcher.tokens) == 30
    assert all(map(is_unharmed, sequences))


@pytest.mark.parametrize("method", ["allowed", "accept"])
def test_a_constraint_that_fails_under_a_queued_forward_pass_costs_no_other_a_step(method):
    rig, (broken, other) = rig_with(CONSTRAINED, PENALIZED)
    rig.step(5)
    setattr(broken.matcher, method, lambda *_: 1 / 0)
    rig.finish()
    with pytest.raises(RequestError, match="E2000"):
        drain(broken.generation)
    assert is_unharmed(other)
    assert len(rig.model.batches) == 20


@pytest.mark.parametrize("hook", ["before_sampling", "before_result"])
def test_a_fault_beside_a_queued_forward_pass_feeds_no_matcher_twice(hook):
    rig, sequences = rig_with(CONSTRAINED, PENALIZED)
    rig.step(5)

    def fail_once(batch):
        setattr(rig.model, hook, lambda batch: None)
        raise ValueError

    setattr(rig.model, hook, fail_once)
    rig.finish()
    assert sequences[0].matcher.tokens == sequences[0].tokens[8:]
    assert all(map(is_unharmed, sequences))


def test_a_device_that_is_lost_under_a_queued_forward_pass_is_not_retried():
    rig, _ = rig_with(CONSTRAINED, PENALIZED)
    rig.step(5)

    def lose(batch):
        raise DeviceLostError("The card is gone.")

    rig.model.before_result = lose
    with pytest.raises(DeviceLostError):
        rig.step()


def test_drafts_are_tried_where_there_is_one_for_each_sequence():
    rig = Rig(async_scheduling=True)
    assert is_unharmed(rig.run(Request(STEM, 150)))
    assert rig.scheduler.stats.accepted_tokens > 20


def test_one_sequences_draft_neither_holds_up_the_others_nor_is_proposed_twice_a_step():
    rig, calls = Rig(async_scheduling=True), []
    sequences = [rig.add(Request((first,), 40)) for first in range(4)]

    def propose(asked, *_):
        calls.append(len(rig.model.batches))
        return [[1] * 3 * (each is sequences[0]) for each in asked]

    rig.proposer.propose = propose
    rig.finish()
    assert all(batch.carried for batch in rig.model.batches[1:])
    assert len(calls) == len(set(calls)) > 30
