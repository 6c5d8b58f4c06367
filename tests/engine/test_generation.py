"""Reading a generation under asyncio."""

import asyncio
import threading

import pytest

from tests.support.generations import ids_of
from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update, deliver_all
from tokenmill.engine.request import Request
from tokenmill.errors import Code, RequestError


def new_generation():
    return Generation(lambda _: None)


async def read(generation):
    return [update async for update in generation]


def test_a_thousand_readers_get_their_tokens_with_no_thread_of_their_own(start):
    engine = start()
    requests = [Request((first, 1), 5) for first in range(5)]
    expected = [ids_of(engine.submit(request)) for request in requests]
    threads = set(threading.enumerate())

    async def read_all():
        results = await asyncio.gather(*map(read, engine.submit_all(requests * 200)))
        assert set(threading.enumerate()) <= threads
        return [[token.id for update in each for token in update.tokens] for each in results]

    assert asyncio.run(read_all()) == expected * 200


def test_one_step_wakes_a_loop_once():
    async def count_wakeups():
        loop, wakeups = asyncio.get_running_loop(), []
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *call: wakeups.append(wake(*call))
        generations = [new_generation() for _ in range(1000)]
        readers = asyncio.gather(*map(read, generations))
        await asyncio.sleep(0)
        deliver_all([(each, Update([Token(1)], "length")) for each in generations])
        assert await readers == [[Update([Token(1)], "length")]] * 1000
        return len(wakeups)

    assert asyncio.run(count_wakeups()) == 1


def test_tokens_that_wait_are_joined_and_come_before_an_error():
    generation, seen = new_generation(), []
    for event in Update([Token(1)]), Update([Token(2)]), RequestError(Code.ENGINE_ERROR, "No."):
        generation.deliver(event)

    async def read_until_error():
        async for update in generation:
            seen.append(update)

    with pytest.raises(RequestError, match="E2000"):
        asyncio.run(read_until_error())
    assert seen == [Update([Token(1), Token(2)])]


def test_a_cancel_from_another_thread_wakes_the_reader_and_all_who_wait_for_the_end():
    async def cancel_while_waiting():
        generation = new_generation()
        waiting = asyncio.gather(
            read(generation), generation.wait_for_end_async(), generation.wait_for_end_async(3600)
        )
        await asyncio.sleep(0)
        await asyncio.to_thread(generation.cancel)
        await generation.wait_for_end_async()
        return (await waiting)[0]

    assert asyncio.run(cancel_while_waiting()) == [Update([], "cancelled")]


def test_only_the_end_or_its_timeout_ends_a_pause():
    async def pause():
        generation = new_generation()
        endless = asyncio.create_task(generation.wait_for_end_async())
        await asyncio.sleep(0)
        generation.deliver(Update([Token(1)]))
        await generation.wait_for_end_async(0.001)
        return endless.done()

    assert not asyncio.run(pause())


def test_a_reader_whose_loop_has_closed_costs_the_others_nothing():
    abandoned, other, loop = new_generation(), new_generation(), asyncio.new_event_loop()
    updates = aiter(abandoned)

    async def start_reading():
        anext(updates).send(None)

    loop.run_until_complete(start_reading())
    loop.close()
    deliver_all([(each, Update([Token(1)], "length")) for each in (abandoned, other)])
    assert ids_of(other) == [1]
