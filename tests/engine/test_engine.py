"""The engine with its threads: cancelling, limits, injected faults and shutdown."""

import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.generations import drain, ids_of
from tests.support.toy_model import ToyModel
from tests.support.waiting import wait_until
from tokenmill.backends.step import NO_TOKEN, Token
from tokenmill.engine import core
from tokenmill.engine.request import Request
from tokenmill.errors import DeviceLostError, RequestError, SetupError
from tokenmill.models.protocol import KVCacheSpec

PLAIN = Request((1, 2, 3), 30)
POISON = 99
POISONED = Request((1, POISON), 30)


class Gate:
    """Holds the model before each step until the test lets it through."""

    def __init__(self, model):
        self._passes = threading.Semaphore(0)
        self.reached = threading.Semaphore(0)
        self._is_open = False
        model.before_launch = self._wait

    def _wait(self, batch):
        self.reached.release()
        if not self._is_open:
            self._passes.acquire()

    def open(self):
        self._is_open = True
        self._passes.release()


def test_cancelling_one_request_ends_only_that_one(start):
    model = ToyModel()
    gate, engine = Gate(model), start(model)
    first, second = engine.submit(PLAIN), engine.submit(PLAIN)
    first.cancel()
    gate.open()
    assert drain(first) == ([], "cancelled")
    assert ids_of(second) == ids_of(start().submit(PLAIN))


def test_every_page_returns_after_cancels_at_every_stage(start):
    model = ToyModel(max_tokens=16)
    engine = start(model, kv_cache_tokens=128)
    for round_ in range(100):
        goal = len(model.batches) + round_ % 25
        generations = [engine.submit(Request((index,) * 20, 100)) for index in range(4)]
        wait_until(lambda goal=goal: len(model.batches) >= goal)
        for generation in generations:
            generation.cancel()
        wait_until(lambda: engine.stats().num_waiting == engine.stats().num_pages_in_use == 0)
    assert engine.stats().preemptions > 0
    assert engine.stats().num_running == 0


@pytest.mark.parametrize(("tokens", "served"), [(None, 256), (100, 100), (4096, 256)])
def test_the_served_context_is_one_that_the_pool_holds(start, tokens, served):
    engine = start(kv_cache_tokens=tokens)
    assert engine.context_length == served
    output, reason = drain(engine.submit(Request((1,) * (served - 1), 5)))
    assert (len(output), reason) == (1, "context")


def test_a_pool_larger_than_memory_is_refused_with_both_sizes(start):
    with pytest.raises(SetupError, match=r"TOKENMILL_KV_CACHE_TOKENS is 70000.*65536"):
        start(kv_cache_tokens=70000)


def test_a_full_queue_refuses_until_it_drains(start):
    model = ToyModel(max_sequences=1)
    gate, engine = Gate(model), start(model, max_queue=2)
    generations = [engine.submit(PLAIN)]
    gate.reached.acquire()
    generations += [engine.submit(PLAIN), engine.submit(PLAIN)]
    with pytest.raises(RequestError, match="E2001"):
        engine.submit(PLAIN)
    gate.open()
    assert [len(ids_of(each)) for each in generations] == [30] * 3
    assert len(ids_of(engine.submit(PLAIN))) == 30


def test_requests_submitted_together_are_all_admitted_or_none(start):
    model = ToyModel(max_sequences=1)
    gate, engine = Gate(model), start(model, max_queue=3)
    generations = [engine.submit(PLAIN)]
    gate.reached.acquire()
    generations += engine.submit_all([PLAIN] * 2)
    with pytest.raises(RequestError, match="E2001"):
        engine.submit_all([PLAIN] * 2)
    with pytest.raises(RequestError, match=r"E1.* 4 answers .* holds 3"):
        engine.submit_all([PLAIN] * 4)
    with pytest.raises(RequestError, match="E2000"):
        engine.submit_all([PLAIN, Request((1,), 1, new_matcher=lambda: 1 / 0)])
    assert engine.stats().num_waiting == 2
    gate.open()
    assert [len(ids_of(each)) for each in generations] == [30] * 3
    assert engine.stats().prompt_tokens == 9


def test_only_a_request_for_no_tokens_may_fill_the_context(start):
    engine, prompt = start(), (1,) * 256
    assert drain(engine.submit(Request(prompt, 0))) == ([], "length")
    with pytest.raises(ValueError, match="not validated"):
        engine.submit(Request(prompt, 1))


def test_a_loop_with_nothing_to_run_sleeps_and_is_reported(start):
    engine, attempts = start(stall_seconds=0.2), []
    engine._cache.admit = lambda *_: attempts.append(time.monotonic())
    with pytest.raises(RequestError, match=r"E2000.*stuck"):
        drain(engine.submit(PLAIN))
    assert len(attempts) <= 2 + (attempts[-1] - attempts[0]) / 0.04


def test_a_time_limit_keeps_the_output_so_far_and_ends_a_wait_too(start, monkeypatch):
    model = ToyModel(max_sequences=1)
    steps = SimpleNamespace(monotonic=lambda: len(model.batches), perf_counter=lambda: 0.0)
    monkeypatch.setattr(core, "time", steps)
    gate, engine = Gate(model), start(model, speculation=False)
    running = engine.submit(Request((1,), 200, deadline=50))
    queued = engine.submit(Request((2,), 200, deadline=5))
    gate.open()
    assert drain(queued) == ([], "time_limit")
    tokens, reason = drain(running)
    assert (len(tokens), reason) == (50, "time_limit")


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("hook", ["before_launch", "before_result"])
@pytest.mark.parametrize(("fault", "code"), [(KeyError, "E2000"), (MemoryError, "E2002")])
def test_a_fault_in_one_requests_step_fails_it_alone(
    start, caplog, async_scheduling, hook, fault, code
):
    model = ToyModel(async_scheduling=async_scheduling)
    engine = start(model)
    expected = ids_of(engine.submit(PLAIN))

    def fail_on_poison(batch):
        if POISON in batch.token_ids:
            raise fault

    setattr(model, hook, fail_on_poison)
    before, poisoned, after = map(engine.submit, (PLAIN, POISONED, PLAIN))
    with pytest.raises(RequestError, match=rf"^{code} \w+: The server .* running the model"):
        drain(poisoned)
    assert ids_of(before) == ids_of(after) == expected
    assert "fail_on_poison" in caplog.text
    assert engine.fault() is None


def test_a_step_too_large_for_memory_is_retried_smaller(start):
    model = ToyModel(max_tokens=64)

    def small_memory(batch):
        if len(batch.token_ids) > 10:
            raise MemoryError

    model.before_launch = small_memory
    request = Request((1, 2) * 50, 20)
    assert ids_of(start(model).submit(request)) == ids_of(start().submit(request))


def test_non_finite_logits_are_an_error(start):
    model = ToyModel()
    model.launch = lambda batch, samples: lambda: [Token(NO_TOKEN)] * len(samples)
    with pytest.raises(RequestError, match=r"E2000.*not finite"):
        drain(start(model).submit(PLAIN))


@pytest.mark.parametrize("method", ["allowed", "accept", "is_complete"])
def test_a_failing_constraint_fails_its_request_and_is_not_quoted(start, caplog, method):
    secret = "the caller's " + "words"

    def fail(*_):
        raise ValueError(secret)

    class Matcher:
        def allowed(self):
            return np.array([-1], np.int32)

        def accept(self, token_id):
            pass

        def is_complete(self):
            return False

    setattr(Matcher, method, fail)
    engine = start()
    broken, plain = engine.submit(Request((1,), 5, new_matcher=Matcher)), engine.submit(PLAIN)
    with pytest.raises(RequestError, match="E2000") as caught:
        drain(broken)
    assert len(ids_of(plain)) == 30
    assert "ValueError" in caplog.text
    assert secret not in caplog.text + str(caught.value)


def test_a_lost_device_fails_everyone_and_the_health_check(start):
    model = ToyModel(max_sequences=1)
    gate, engine = Gate(model), start(model)
    generations = [engine.submit(PLAIN) for _ in range(3)]

    def lose(batch):
        raise DeviceLostError("The card is gone.")

    model.before_result = lose
    gate.open()
    for generation in generations:
        with pytest.raises(RequestError, match=r"E2000.*The card is gone"):
            drain(generation)
    assert engine.fault() == "The card is gone."
    with pytest.raises(RequestError, match="E2000"):
        engine.submit(PLAIN)


def test_a_death_while_idle_turns_the_health_check_red(start):
    model = ToyModel()
    engine = start(model)
    assert engine.fault() is None
    model.death = "A rank has died."
    assert engine.fault() == "A rank has died."


def test_a_stuck_step_fails_its_callers(start):
    model = ToyModel()
    gate, engine = Gate(model), start(model, stall_seconds=0.2)
    with pytest.raises(RequestError, match=r"E2000.*stuck"):
        drain(engine.submit(PLAIN))
    assert "stuck" in engine.fault()
    gate.open()


def test_a_reader_that_never_reads_holds_no_pages_and_delays_nobody(start):
    engine = start(ToyModel(max_sequences=1))
    unread = engine.submit(Request((1,), 200))
    assert len(ids_of(engine.submit(PLAIN))) == 30
    assert engine.stats().num_pages_in_use == 0
    assert [len(update.tokens) for update in unread] == [200]


@pytest.mark.parametrize("grace_seconds", [0, 30])
def test_shutdown_finishes_or_fails_requests_and_leaves_no_thread(start, grace_seconds):
    threads_before = set(threading.enumerate())
    model = ToyModel()
    engine = start(model)
    model.before_launch = lambda batch: wait_until(
        lambda: engine._refusal if grace_seconds else engine._has_stopped
    )
    generation = engine.submit(PLAIN)
    engine.shutdown(grace_seconds)
    if grace_seconds:
        assert len(ids_of(generation)) == 30
    else:
        with pytest.raises(RequestError, match=r"E2000.*shutting down"):
            drain(generation)
    with pytest.raises(RequestError, match="shutting down"):
        engine.submit(PLAIN)
    assert model.closed.is_set()
    assert set(threading.enumerate()) <= threads_before


@pytest.mark.parametrize(
    ("spec", "seconds"), [(KVCacheSpec.FULL_ATTENTION, 120), (KVCacheSpec.STATE, 1200)]
)
def test_a_model_that_keeps_states_gets_longer_for_a_long_prompt(start, spec, seconds):
    model = ToyModel(kv_cache_spec=spec, context=4096)
    gate, engine = Gate(model), start(model)
    generation = engine.submit(Request((1,) * 2560, 1))
    gate.reached.acquire()
    allowed = engine._stall_seconds()
    generation.cancel()
    gate.open()
    assert allowed == seconds


@pytest.mark.parametrize(("limit", "cached"), [(None, 20 * 96), (400, 4 * 96 + 16), (0, 0)])
def test_idle_pages_hold_no_more_than_the_setting(start, limit, cached):
    model = ToyModel(has_lazy_pages=True, max_sequences=16)
    engine = start(model, prefix_cache_tokens=limit)
    requests = [Request(divmod(number, 8) * 50, 1) for number in range(20)]
    for request in requests:
        drain(engine.submit(request))
    touched = 1 + max(batch.page_table.max() for batch in model.batches)
    assert 0 < touched - cached // 16 <= 7
    assert sum(engine._cache.num_cached_tokens(engine._new_sequence(r)) for r in requests) == cached


def test_one_group_cannot_fill_the_queue_for_others(start):
    model, go_on = ToyModel(), threading.Event()
    model.before_launch = lambda _: go_on.wait()
    engine = start(model, max_queue=64)
    try:
        for _ in range(4):
            engine.submit_all([replace(PLAIN, group="one")] * 16)
        assert engine.num_queued() <= 32
        for _ in range(32):
            engine.submit(PLAIN)
        with pytest.raises(RequestError, match="E2001"):
            engine.submit_all([PLAIN] * 16)
    finally:
        go_on.set()
