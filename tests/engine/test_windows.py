"""Sliding windows. The toy model complains of any position in a window that is not in place."""

import pytest

from tests.engine.rig import STEM, Rig
from tokenmill.engine.request import Request


def cached(rig, token_ids):
    return rig.run(Request(tuple(token_ids), 1)).generation.num_cached_tokens


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_sequence_holds_only_its_window(async_scheduling):
    rig = Rig(window=32, async_scheduling=async_scheduling, speculation=False)
    sequence, held = rig.add(Request(STEM * 2, 110)), []
    while not sequence.is_finished:
        rig.step()
        held.append(rig.cache.windows.pool.num_held)
    assert max(held[:10]) <= 6
    assert max(held[10:]) <= 4


def test_a_window_pool_much_smaller_than_the_texts_serves_them_all_at_once():
    rig = Rig(window=20, num_window_pages=20)
    for first in range(4):
        rig.add(Request((first, *STEM), 180))
    rig.step(60)
    assert rig.pool.num_held > 20
    assert len(rig.scheduler.running) == 4
    rig.finish()
    assert rig.scheduler.stats.preemptions == 0


def test_the_next_turn_hits_whether_or_not_the_answer_was_rewritten():
    rig = Rig(num_pages=128, window=20, num_window_pages=12, context=1024)
    history = rig.run(Request(STEM, 600)).tokens
    assert cached(rig, [*history, 4]) == 656
    assert cached(rig, [*STEM[:-3], *[3] * 20]) == 64


def test_a_prefix_whose_window_is_gone_is_computed_again_and_then_kept():
    rig = Rig(num_pages=256, window=20, num_window_pages=30, context=1024)
    first, second, third = (cached(rig, [*STEM * 6, *[own] * 500]) for own in range(3))
    assert first <= second < third == 416


def test_sequences_share_the_window_of_a_common_prefix():
    rig = Rig(window=128, speculation=False)
    for own in range(4):
        rig.add(Request((*STEM, own), 9))
        rig.step(3 if own == 0 else 1)
    assert rig.cache.windows.pool.num_held == 4 + 4
