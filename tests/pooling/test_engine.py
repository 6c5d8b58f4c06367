"""The order in which texts run, on a model that the test lets through one pause at a time."""

from threading import Event, Thread
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.waiting import wait_until
from tokenmill.backends.cpu.turns import Turns
from tokenmill.backends.step import StepLimits
from tokenmill.engine.pooling import PoolingEngine
from tokenmill.errors import DeviceLostError, RequestError
from tokenmill.models.protocol import Text

FAULTY, LOST, NOT_FINITE, ENDLESS = -1, -2, -3, -4


class Model:
    """A text's result is its first token. The first step waits for `go`."""

    width, is_closed = 1, False
    info = SimpleNamespace(
        limits=StepLimits(max_tokens=8, max_sequences=4, max_logit_rows=4, free_rows=1)
    )

    def __init__(self):
        self.steps, self.go, self.has_begun = [], Event(), Event()

    def run(self, texts, pause):
        self.steps.append(firsts := [int(text.token_ids[0]) for text in texts])
        self.has_begun.set()
        assert self.go.wait(60)
        if FAULTY in firsts or LOST in firsts:
            raise DeviceLostError("The card is gone.") if LOST in firsts else ValueError
        while ENDLESS in firsts:
            pause()
            Event().wait(0.001)
        return np.array([[np.nan if each == NOT_FINITE else each] for each in firsts])

    def close(self):
        self.is_closed = True


def texts(*firsts, length=2):
    return [Text(np.full(length, each, np.int32), length) for each in firsts]


@pytest.fixture
def rig():
    model = Model()
    engine = PoolingEngine(model, max_queue=4)
    first = engine.submit(texts(0))
    assert model.has_begun.wait(60)
    yield model, engine
    model.go.set()
    engine.shutdown()
    assert first.done()
    assert model.is_closed


def test_requests_share_steps_and_a_small_one_does_not_wait_for_a_large(rig):
    model, engine = rig
    large, small = engine.submit(texts(*range(10, 22))), engine.submit(texts(1, 2))
    model.go.set()
    assert large.result(60)[:, 0].tolist() == [*range(10, 22)]
    assert small.result(60)[:, 0].tolist() == [1, 2]
    assert model.steps[1:3] == [[10, 1, 11, 2], [12, 13, 14, 15]]
    assert engine.stats().prompt_tokens == 30


def test_short_texts_run_in_the_pauses_of_a_long_one_which_a_cancel_ends(rig):
    model, engine = rig
    endless = engine.submit(texts(ENDLESS, 5, length=100))
    model.go.set()
    wait_until(lambda: [ENDLESS] in model.steps)
    long = engine.submit(texts(6, length=9))
    assert engine.submit(texts(7)).result(60).item() == 7
    assert not long.done()
    endless.cancel()
    assert long.result(60).item() == 6
    assert model.steps == [[0], [ENDLESS], [7], [6]]


@pytest.mark.parametrize("fault", [FAULTY, NOT_FINITE])
def test_a_text_that_fails_costs_only_its_own_request(rig, fault):
    model, engine = rig
    good, bad = engine.submit(texts(1, 2)), engine.submit(texts(fault, 3))
    model.go.set()
    assert good.result(60)[:, 0].tolist() == [1, 2]
    assert bad.exception(60).code == "E2000"
    assert engine.fault() is None


def test_a_lost_device_fails_everyone_and_the_health_check(rig):
    model, engine = rig
    futures = engine.submit(texts(LOST)), engine.submit(texts(*range(9)))
    model.go.set()
    assert [each.exception(60).code for each in futures] == ["E2000"] * 2
    assert engine.fault() == "The card is gone."
    with pytest.raises(RequestError, match="restart"):
        engine.submit(texts(1))


def test_a_step_that_hangs_fails_the_health_check(rig, monkeypatch):
    _, engine = rig
    assert engine.fault() is None
    monkeypatch.setattr("tokenmill.engine.pooling._STALL_SECONDS", 0)
    assert "stuck" in engine.fault()


def test_large_requests_cannot_fill_the_queue_for_small_ones(rig):
    _, engine = rig
    large = engine.submit(texts(*range(64)))
    with pytest.raises(RequestError, match="E2001"):
        engine.submit(texts(*range(17)))
    for _ in range(2):
        engine.submit(texts(*range(16)))
    with pytest.raises(RequestError, match="E2001"):
        engine.submit(texts(1))
    large.cancel()
    assert not engine.submit(texts(*range(17))).done()


def test_one_caller_takes_neither_another_s_places_nor_its_share(rig):
    model, engine = rig
    greedy = [engine.submit(texts(*[1] * 40), "greedy") for _ in range(2)]
    greedy += [engine.submit(texts(*[1] * 16), "greedy") for _ in range(2)]
    with pytest.raises(RequestError, match="E2001"):
        engine.submit(texts(1), "greedy")
    other = engine.submit(texts(*[2] * 40), "other")
    model.go.set()
    for each in (other, *greedy):
        each.result(60)
    assert 18 <= sum(step.count(2) for step in model.steps[1:11]) <= 22


def test_a_shutdown_fails_what_outlasts_its_grace(rig):
    model, engine = rig
    endless = engine.submit(texts(ENDLESS, length=9))
    model.go.set()
    wait_until(lambda: [ENDLESS] in model.steps)
    engine.shutdown(0.01)
    assert "shutting down" in endless.exception(60).detail


def test_turns_are_handed_over_in_the_order_of_asking():
    turns, order = Turns(), []

    def take(name):
        with turns as waited:
            order.append((name, waited > 0))

    with turns:
        for number in range(3):
            Thread(target=take, args=[number]).start()
            wait_until(lambda number=number: len(turns._line) == number + 2)
    take("again")
    assert [name for name, _ in order] == [0, 1, 2, "again"]
    assert all(has_waited for _, has_waited in order[:3])
