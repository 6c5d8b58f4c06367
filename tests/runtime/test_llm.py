"""`LLM`, as a program uses it."""

import asyncio
import gc
import json
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.doc_examples import code_blocks
from tests.support.hub import model_folder
from tests.support.server import run_tokenmill
from tests.support.waiting import wait_until
from tokenmill import LLM, RequestError, SetupError

SEEDED = {"prompt": "Tell me a story.", "seed": 7, "temperature": 1.2, "max_tokens": 12}
ENDLESS = {"prompt": "Hi", "min_tokens": 60_000, "max_tokens": 60_000}


def wait_until_cancelled(llm, tokens_before):
    stats = llm._service.generator.engine.stats
    wait_until(lambda: not (stats().num_running or stats().num_waiting or stats().num_pages_in_use))
    assert stats().output_tokens - tokens_before < ENDLESS["max_tokens"]


def output_tokens(llm):
    return llm._service.generator.engine.stats().output_tokens


def test_a_result(llm):
    result = llm.generate(prompt="What is the capital of France?", temperature=0)
    assert result.text == "The capital of France is Paris."
    assert (result.finish_reason, result.tool_calls, result.reasoning) == ("eos", [], "")
    assert (result.error, result.metrics["output_token_count"]) == (None, 8)


def test_every_method_gives_the_same_bytes(tiny):
    async def both():
        pieces = [piece async for piece in tiny.astream(**SEEDED)]
        return "".join(pieces), pieces[-1].result.text, (await tiny.agenerate(**SEEDED)).text

    text = tiny.generate(**SEEDED).text
    pieces = list(tiny.stream(**SEEDED))
    assert text == "".join(pieces) == pieces[-1].result.text != ""
    assert asyncio.run(both()) == (text,) * 3
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: tiny.generate(**SEEDED).text, range(8))) == {text}


def test_the_plain_methods_work_under_a_running_loop_as_in_a_notebook(tiny):
    async def cell():
        return tiny.generate(**SEEDED).text, tiny.batch([SEEDED])[0].text

    assert asyncio.run(cell()) == (tiny.generate(**SEEDED).text,) * 2


def test_a_bad_request_raises_its_code(llm):
    with pytest.raises(RequestError) as caught:
        llm.generate(prompt="word " * 600)
    assert caught.value.code == "E1002"
    assert json.dumps(caught.value.code) == '"E1002"'
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(RequestError, match="There is no input named 'max_token'"):
        list(llm.stream(prompt="Hi", max_token=1))


def test_a_batch_keeps_its_order_and_goes_on_past_bad_requests(tiny):
    good = [SEEDED | {"seed": seed, "max_tokens": 1 + seed % 7} for seed in range(200)]
    results = tiny.batch(iter([{}, *good, "Hi"]))
    assert [results[0].error.code, results[-1].error.code] == ["E1001", "E1100"]
    assert [result.metrics["seed"] for result in results[1:-1]] == list(range(200))
    assert all(results[i + 1].text == tiny.generate(**good[i]).text for i in (0, 99, 199))


def test_more_tasks_than_a_server_would_queue_all_wait_their_turn(tiny):
    async def crowd():
        inputs = {"prompt_token_ids": [5], "max_tokens": 1}
        return await asyncio.gather(*(tiny.agenerate(**inputs) for _ in range(1300)))

    assert {result.metrics["output_token_count"] for result in asyncio.run(crowd())} == {1}


def test_leaving_a_stream_cancels_it(tiny):
    before = output_tokens(tiny)
    for _ in tiny.stream(**ENDLESS):
        break
    wait_until_cancelled(tiny, before)


def test_leaving_an_async_stream_or_cancelling_a_task_cancels_it(tiny):
    before = output_tokens(tiny)

    async def leave():
        async for _ in tiny.astream(**ENDLESS):
            break
        task = asyncio.create_task(tiny.agenerate(**ENDLESS))
        await asyncio.sleep(0.1)
        task.cancel()
        await asyncio.to_thread(wait_until_cancelled, tiny, before)
        assert task.cancelled()

    asyncio.run(leave())


def test_an_interrupted_batch_leaves_nothing_running(tiny):
    def requests():
        yield from [ENDLESS] * 3
        raise KeyboardInterrupt

    before = output_tokens(tiny)
    with pytest.raises(KeyboardInterrupt):
        tiny.batch(requests())
    wait_until_cancelled(tiny, before)


def test_closing_or_dropping_it_ends_its_threads(tiny_model):
    before = set(threading.enumerate())
    with LLM(tiny_model, kv_cache_tokens=256) as llm:
        llm.generate(**SEEDED)
    with pytest.raises(RequestError, match="E2000"):
        llm.generate(**SEEDED)
    llm = LLM(tiny_model, kv_cache_tokens=256)
    del llm
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [({"quantise": "int8"}, "no setting quantise"), ({"threads": 0}, "^threads has a bad value")],
)
def test_a_bad_setting_is_named(settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        LLM("unused", **settings)


def test_it_starts_no_server_and_patches_nothing(tiny_model, tmp_path):
    script = """
import asyncio, gc, logging, os, signal, sys, threading, psutil, torch

def state():
    return (
        threading.get_ident, asyncio.run_coroutine_threadsafe, sys.getswitchinterval(),
        gc.get_freeze_count(), dict(os.environ), signal.getsignal(signal.SIGINT),
        signal.getsignal(signal.SIGTERM), torch.get_num_threads(), torch.is_grad_enabled(),
        logging.root.handlers[:], logging.getLogger("tokenmill").handlers[:], sys.stdout,
        psutil.Process().net_connections(), "cog" in sys.modules,
    )

before = state()
from tokenmill import LLM
llm = LLM(threads=1)
print(llm.generate(prompt="Hi", max_tokens=1).finish_reason)
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
"""
    command = [sys.executable, "-c", script]
    result = run_tokenmill(command=command, cwd=tmp_path, model=tiny_model, metrics_port=9)
    assert (result.returncode, result.stdout) == (0, "length\n"), result.stderr


def test_after_a_fork_every_call_says_to_use_spawn_and_the_parent_goes_on(tiny_model, tmp_path):
    script = """
import asyncio, os, sys
from tokenmill import LLM, SetupError

llm = LLM(threads=1)
ask = {"prompt": "Hi", "choices": ["a"]}
llm.generate(**ask)
if not os.fork():
    for call in (
        lambda: llm.generate(**ask), lambda: list(llm.stream(**ask)), lambda: llm.batch([ask]),
        lambda: asyncio.run(llm.agenerate(**ask)), LLM,
    ):
        try:
            call()
        except SetupError as error:
            print("spawn" in str(error), end=" ", flush=True)
    llm.close()
    sys.exit()
os.wait()
print(llm.generate(prompt="Hi", choices=["b"]).text)
"""
    result = run_tokenmill(command=[sys.executable, "-c", script], cwd=tmp_path, model=tiny_model)
    assert (result.returncode, result.stdout) == (0, "True " * 5 + "b\n"), result.stderr


def test_the_examples_in_the_docs(capsys):
    code = "\n".join(code_blocks("python.md", "python"))
    exec(code.replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(model_folder())), {})
    printed = capsys.readouterr().out
    assert "Paris" in printed
    assert "E1001" in printed
