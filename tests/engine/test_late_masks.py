"""A mask that comes late holds up its own sequence alone, and changes no token."""

import random
from concurrent.futures import Future
from dataclasses import replace

import pytest

from tests.engine.rig import STEM, Rig, alone
from tests.support.generations import drain
from tests.support.toy_model import ToyMatcher
from tokenmill.engine import core
from tokenmill.engine.request import Request
from tokenmill.models.protocol import KVCacheSpec

PLAIN = Request(STEM[:20], max_tokens=40)
CONSTRAINED = replace(PLAIN, new_matcher=ToyMatcher)
SHAPES = [{}, {"window": 32}, {"kv_cache_spec": KVCacheSpec.RECURRENT}, {"num_pages": 5}]


class LateMatcher(ToyMatcher):
    def __init__(self, is_late=lambda: True):
        super().__init__()
        self._is_late, self.future = is_late, None

    def accept(self, token_id):
        super().accept(token_id)
        self.future = Future()
        if not self._is_late():
            self.arrive()
        return self.future

    def arrive(self):
        if self.future and not self.future.done():
            self.future.set_result(None)

    def allowed(self):
        assert not self.future or self.future.done(), "the engine would wait"
        return super().allowed()


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_others_go_on_while_a_mask_does_not_come(async_scheduling):
    rig = Rig(async_scheduling=async_scheduling)
    stuck, plain = rig.add(replace(PLAIN, new_matcher=LateMatcher)), rig.add(PLAIN)
    for _ in range(60):
        rig.core.step()
    assert plain.is_finished
    assert len(stuck.tokens) == len(PLAIN.token_ids) + 1


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("seed", range(5))
def test_the_output_is_the_same_whenever_masks_come(monkeypatch, async_scheduling, shape, seed):
    monkeypatch.setattr(core, "_MASK_SECONDS", 0)
    rng, rig = random.Random(seed), Rig(async_scheduling=async_scheduling, **shape)
    requests = [
        replace(CONSTRAINED, token_ids=STEM[i : i + 20], max_tokens=29 + i) for i in range(3)
    ]
    late = [
        rig.add(replace(each, new_matcher=lambda: LateMatcher(lambda: rng.random() < 0.2)))
        for each in requests
    ]
    plain = rig.add(PLAIN)
    while not rig.core.is_idle:
        assert rig.core.step() or rig.core.awaits_masks or rig.core.is_idle
        rng.choice(late).matcher.arrive()
    rig.finish()
    assert not rig.model.complaints
    for sequence, request in zip([*late, plain], [*requests, PLAIN], strict=True):
        assert drain(sequence.generation) == alone(request, rig.context)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_tokens_are_drafted_before_and_after_the_masks_begin(async_scheduling):
    class Budget(ToyMatcher):
        def allowed(self):
            return super().allowed() if len(self.tokens) >= 24 else None

    request = Request((0, 1, 2, 3, 4) * 8, max_tokens=40, new_matcher=Budget)
    rig = Rig(async_scheduling=async_scheduling)
    output = drain(rig.run(replace(request, free_tokens=24)).generation)
    assert output == alone(request, rig.context)
    assert rig.scheduler.stats.drafted_tokens
