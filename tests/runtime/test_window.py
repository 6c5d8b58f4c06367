import asyncio
import itertools
from contextlib import closing

import pytest

from tokenmill.runtime.window import map_in_order


def test_results_keep_their_order_and_the_concurrency_is_used_but_not_passed():
    running, most = set(), 0

    async def work(item):
        nonlocal most
        running.add(item)
        most = max(most, len(running))
        while most < 8:
            await asyncio.sleep(0.001)
        for _ in range(item * 7 % 13):
            await asyncio.sleep(0)
        running.remove(item)
        return -item

    assert list(map_in_order(work, range(300), 8)) == [-item for item in range(300)]
    assert most == 8


def test_others_pass_a_slow_item_until_the_window_is_full():
    taken, is_full = [], asyncio.Event()

    def items():
        for item in itertools.count():
            taken.append(item)
            yield item

    async def work(item):
        if item == 0:
            await is_full.wait()
            await asyncio.sleep(0.05)  # Time to take too many.
        elif item == 499:
            is_full.set()
        return item

    with closing(map_in_order(work, items(), 4, lambda _: 10, window_bytes=5000)) as results:
        assert (next(results), len(taken)) == (0, 500)
        assert list(itertools.islice(results, 1000)) == list(range(1, 1001))


def test_a_fault_is_raised_in_its_turn_and_cancels_the_rest():
    has_failed, started, cancelled = asyncio.Event(), [], []

    async def work(item):
        started.append(item)
        if item == 3:
            while len(started) < 5:
                await asyncio.sleep(0.001)
            has_failed.set()
            raise KeyError(item)
        await has_failed.wait()
        try:
            await asyncio.sleep(600 if item == 4 else 0)
        except asyncio.CancelledError:
            cancelled.append(item)
            raise
        return item

    results = map_in_order(work, itertools.count(), 5)
    assert list(itertools.islice(results, 3)) == [0, 1, 2]
    with pytest.raises(KeyError):
        next(results)
    assert (started, cancelled) == ([0, 1, 2, 3, 4], [4])


def test_it_runs_where_an_event_loop_does_already():
    async def notebook():
        return list(map_in_order(lambda item: asyncio.sleep(0, item), "ab", 2))

    assert asyncio.run(notebook()) == ["a", "b"]
