"""LoRA adapters in the engine. The toy model has two slots, and its adapters change its output."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.rig import STEM, Rig, adapter, alone
from tests.support.generations import drain
from tokenmill.engine.request import Request
from tokenmill.errors import RequestError


def request(number, max_tokens=20, scale=1.0, prompt=(1, 2)):
    return Request(prompt, max_tokens, adapter=adapter(number, scale) if number else None)


def test_different_adapters_and_none_share_a_step():
    rig = Rig()
    sequences = [rig.add(request(*each)) for each in [(1,), (0,), (2,), (1, 20, 0.5)]]
    rig.finish()
    first = rig.model.batches[0]
    assert first.adapter_slots.tolist() == [0, -1, 1, 0]
    assert first.adapter_scales[[0, 2, 3]].tolist() == [1, 1, 0.5]
    outputs = [drain(each.generation) for each in sequences]
    assert outputs == [alone(each.request, 256) for each in sequences]
    assert len(set(map(str, outputs))) == 4


def test_a_step_without_adapters_says_so():
    rig = Rig()
    rig.add(request(1, max_tokens=2))
    rig.run(request(0))
    assert rig.model.batches[-1].adapter_slots is None


def test_the_prefix_cache_follows_content_and_scale():
    rig = Rig()
    asked = [(0, 1), (1, 1), (2, 1), (1, 0.5), (3, 1), (4, 1), (1, 1.0), (0, 1)]
    runs = [rig.run(request(number, 1, scale, STEM)) for number, scale in asked]
    assert [each.generation.num_cached_tokens for each in runs] == [0] * 6 + [64] * 2


def test_an_adapter_that_waits_holds_up_one_slot_and_not_the_base_model():
    rig = Rig(speculation=False)
    for number in (1, 1, 2):
        rig.add(request(number, 50))
    rig.step()
    later = [rig.add(request(number)) for number in (3, 2, 1, 0)]
    rig.step()
    assert [each.has_started for each in later] == [False, False, True, True]
    rig.core.drop(later[0])
    rig.step()
    assert later[1].has_started


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(2, 9)), min_size=3, max_size=12))
def test_no_adapter_starves_however_busy_the_others_are(callers):
    """Each caller asks again as soon as it has its answer."""
    rig = Rig(speculation=False, max_sequences=16)
    asked = [(rig.add(request(*each)), 0) for each in callers]
    for now in range(120):
        rig.step()
        for index, (sequence, since) in enumerate(asked):
            assert now - since <= 5 * 10
            if sequence.is_finished:
                asked[index] = rig.add(request(*callers[index])), now
    rig.finish()


def test_an_adapter_is_loaded_once_and_one_that_cannot_be_fails_only_its_requests():
    rig, loaded = Rig(), []
    load = rig.model.load_adapter

    def load_or_fail(slot, number):
        if number == 2:
            raise MemoryError
        loaded.append(number)
        load(slot, number)

    rig.model.load_adapter = load_or_fail
    bad, *others = [rig.add(request(number)) for number in (2, 0, 1, 3, 1)]
    rig.finish()
    with pytest.raises(RequestError, match="E2002"):
        drain(bad.generation)
    assert all(drain(each.generation) == alone(each.request, 256) for each in others)
    assert loaded == [1, 3]
