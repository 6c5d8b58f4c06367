"""However many requests of one kind are being validated, one of another kind goes past them."""

import asyncio
import json
from functools import partial
from threading import Event

import pytest

from tests.support.adapters import random_factors, write_adapter
from tokenmill import LLM
from tokenmill.processing import processor
from tokenmill.runtime.lanes import in_turn, lane_and_turns

SCHEMA = {"json_schema": {"enum": ["a"]}}
LONG_SCHEMA = {"json_schema": {"enum": ["a"], "title": "a" * 60_000}}


@pytest.fixture(scope="module")
def with_adapter(tiny, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    write_adapter(folder / "one", random_factors(tiny._service.model_info.adapter_shapes))
    with LLM(tiny_model, lora_dir=folder, kv_cache_tokens=256, threads=1) as llm:
        yield llm


@pytest.mark.parametrize(
    ("crowd", "other"),
    [(SCHEMA, {}), (LONG_SCHEMA, SCHEMA), (SCHEMA | {"lora": "one"}, {"lora": "one"})],
    ids=["plain", "short schema", "adapter"],
)
def test_a_crowd_takes_turns_and_holds_up_no_other_kind(with_adapter, monkeypatch, crowd, other):
    computing, may_go_on, read_inputs = [], Event(), processor.read_inputs

    def slowly(raw):
        if raw["prompt"] == "crowd":
            computing.append(raw)
            may_go_on.wait(60)
        return read_inputs(raw)

    async def run():
        ask = with_adapter.agenerate
        tasks = [asyncio.create_task(ask(prompt="crowd", **crowd)) for _ in range(200)]
        try:
            while len(computing) < 4:
                await asyncio.sleep(0.001)
            result = await ask(prompt="other", max_tokens=1, **other)
            return result.metrics["output_token_count"], len(computing)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            may_go_on.set()

    monkeypatch.setattr(processor, "read_inputs", slowly)
    assert asyncio.run(run()) == (1, 4)


PICTURE = [{"role": "user", "content": [{"image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    "slow",
    [
        {"json_schema": {"type": "object"}},
        {"tools": [{"name": "ring"}]},
        {"lora": "pirate"},
        {"messages": PICTURE},
        {"messages": json.dumps(PICTURE)},
        {"prompt": "a" * 100_000},
        {"prompt_token_ids": [1] * 100_000},
    ],
    ids=lambda inputs: lane_and_turns(inputs)[0],
)
def test_a_plain_request_does_not_wait_for_slow_validations(tiny, monkeypatch, slow):
    validate, released = tiny._service.generator.processor.validate, Event()

    def held(raw, *rest):
        if raw.get("prompt") != "Hi":
            released.wait()
        return validate({"prompt": "Hi", "dry_run": True}, *rest)

    async def crowd():
        waiting = [asyncio.ensure_future(tiny.agenerate(**slow)) for _ in range(200)]
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(tiny.agenerate(prompt="Hi"), 60)
        finally:
            released.set()
            await asyncio.gather(*waiting)

    monkeypatch.setattr(tiny._service.generator.processor, "validate", held)
    assert asyncio.run(crowd()).finish_reason == "dry_run"


def test_a_burst_of_slow_validations_leaves_the_event_loop_a_turn_between_any_two():
    async def burst():
        started, released = [], Event()
        work = [in_turn("media", lambda: started.append(0) or released.wait()) for _ in range(20)]
        ended = asyncio.gather(*work)
        for _ in range(5):
            await asyncio.sleep(0)
        early = len(started)
        while len(started) < 20:  # None waits for another's end.
            await asyncio.sleep(0.005)
        released.set()
        await ended
        return early

    assert asyncio.run(burst()) <= 3


def test_a_burst_of_slow_validations_does_not_go_before_another_callers():
    async def burst():
        started, released = [], Event()
        work = partial(in_turn, "media", lambda: started.append(0) or released.wait(), "ann")
        ended = asyncio.gather(*(work() for _ in range(60)))
        await asyncio.sleep(0)
        num_before = await in_turn("media", lambda: len(started), "bob")
        released.set()
        await ended
        return num_before

    assert asyncio.run(burst()) < 60
