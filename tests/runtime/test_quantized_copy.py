"""The 4-bit copy that `DRAFT_MODEL=auto` makes, on tiny models that are let through."""

import logging
import subprocess
import sys
import time
from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from tests.models.checkpoints import load
from tests.support.adapters import random_factors, write_adapter
from tests.support.drafting import always_drafting, answers
from tests.support.gguf_files import convert, write_gguf
from tests.support.tiny_models import random_tokens, save_tiny_model
from tests.support.waiting import wait_until
from tokenmill import LLM
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models import quantized_copy
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.quantized_copy import QuantizedCopy, would_pay

REQUESTS = [
    Request(tuple(random_tokens(70)), 50, logprobs=2),
    Request(tuple(random_tokens(5, seed=1)), 50, sampling=SamplingParams(0.5), seed=3, logprobs=0),
]
SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 8, "maxItems": 8}


@pytest.fixture(autouse=True)
def any_model_at_once():
    limits = {"_MIN_WEIGHTS": 1, "_MIN_FREE_ROWS": 1, "_QUIET_SECONDS": 0.01}
    with patch.multiple(quantized_copy, **limits, _WATCH_SECONDS=0.01):
        yield


def settled(llm):
    assert llm._service.generator.draft_copy.is_settled.wait(30)
    return llm._service.generator.draft_copy


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "granite4"])
def test_it_drafts_from_the_models_own_pages_windows_and_states(tmp_path, family, caplog):
    folder = save_tiny_model(tmp_path, family)
    model, submit_all = load(folder, "cpu"), Engine.submit_all

    def once_made(engine, requests):
        if not copy.is_ready:
            copy.start(engine.is_idle)
            assert copy.is_settled.wait(30)
        return submit_all(engine, requests)

    with (
        closing(QuantizedCopy(model, folder)) as copy,
        patch.object(Engine, "submit_all", once_made),
    ):
        drafted, stats = answers(REQUESTS, model, drafter=copy)
    assert drafted == answers(REQUESTS, load(folder, "cpu"))[0]
    assert 60 < stats.accepted_tokens < stats.drafted_tokens
    assert not caplog.records


def test_it_has_the_tables_of_an_adapter_that_has_grown_them(tiny_model, tmp_path):
    table = open_checkpoint(tiny_model).load("model.embed_tokens.weight").dequantize()
    grown = {
        f"{name}.weight": torch.cat([table, table[:3]]) for name in ("embed_tokens", "lm_head")
    }
    shapes = {"layers.0.self_attn.o_proj": (table.shape[1],) * 2}
    write_adapter(tmp_path, random_factors(shapes) | grown, lora_alpha=0.01)
    with LLM(tmp_path, base_model=str(tiny_model), kv_cache_tokens=1024) as llm:
        assert settled(llm).is_ready
        with always_drafting():
            llm.generate(
                prompt_token_ids=[5, len(table) + 2], temperature=0, min_tokens=30, max_tokens=30
            )
        assert llm._service.generator.engine.stats().accepted_tokens > 10


def test_it_is_the_default_and_drafts_under_a_schema(tiny, tiny_model):
    inputs = {"prompt": "Hello", "json_schema": SCHEMA, "seed": 1}
    with LLM(tiny_model, kv_cache_tokens=1024) as llm:
        assert settled(llm).is_ready
        with always_drafting():
            text = llm.generate(**inputs).text
        stats = llm._service.generator.engine.stats()
    assert text == tiny.generate(**inputs).text
    assert stats.accepted_tokens > stats.output_tokens / 2


@pytest.mark.parametrize(
    "settings", [{"draft_model": "none"}, {"speculation": False}, {"quantize": "int8"}], ids=str
)
def test_settings_that_rule_it_out(tiny_model, settings):
    with LLM(tiny_model, kv_cache_tokens=1024, **settings) as llm:
        assert llm._service.generator.draft_copy is None


def test_a_model_with_experts_gets_none(tmp_path):
    with closing(load(save_tiny_model(tmp_path, "mixtral"), "cpu")) as model:
        assert not would_pay(model)


def test_it_is_not_made_without_memory_to_spare(tiny_model, caplog):
    caplog.set_level(logging.INFO, quantized_copy.logger.name)
    with (
        patch.multiple(quantized_copy, _BYTES_PER_WEIGHT=10**4, free_host_bytes=lambda: free),
        closing(load(tiny_model, "cpu")) as model,
        closing(QuantizedCopy(model, tiny_model)) as copy,
    ):
        free = 3 * copy._num_bytes
        assert free > quantized_copy._MIN_FREE_BYTES
        copy.start(lambda: True)
        assert copy.is_settled.wait(30) and not copy.is_ready
    assert "cannot be spared" in caplog.text


def test_it_is_dropped_when_memory_gets_short(tiny, tiny_model, monkeypatch):
    inputs = {"prompt": "Hello", "max_tokens": 30, "seed": 1}
    with LLM(tiny_model, kv_cache_tokens=1024) as llm:
        copy = settled(llm)
        runtime = copy._copy.backend._runtime
        monkeypatch.setattr(quantized_copy, "free_host_bytes", lambda: 100 << 20)
        wait_until(lambda: not runtime._closer.alive)
        with always_drafting():
            assert llm.generate(**inputs).text == tiny.generate(**inputs).text


def test_it_waits_while_requests_run(tiny_model):
    asked, is_idle = [], False
    with (
        patch.object(quantized_copy, "_REST_PER_WORK", 1e9),
        closing(load(tiny_model, "cpu")) as model,
        closing(QuantizedCopy(model, tiny_model)) as copy,
    ):
        model.open_cache(4)
        copy.start(lambda: asked.append(time.monotonic()) or is_idle)
        wait_until(lambda: asked and asked[-1] - asked[0] > 0.5)
        assert not copy.is_settled.is_set()
        is_idle = True
        assert copy.is_settled.wait(30) and copy.is_ready


def test_a_program_that_ends_does_not_wait_for_it(tiny_model):
    program = f"""
import threading, tokenmill
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.models import quantized_copy as q
q._MIN_WEIGHTS = q._MIN_FREE_ROWS = 1
q._REST_PER_WORK, has_begun = 1e9, threading.Event()
Engine.is_idle = lambda _: has_begun.set()
llm = tokenmill.LLM({str(tiny_model)!r}, kv_cache_tokens=64)
assert has_begun.wait(30)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_checkpoint_that_is_overwritten_meanwhile_costs_only_the_copy(tmp_path, name, caplog):
    if name.endswith("gguf"):
        path = write_gguf(tmp_path / name, *convert("llama", lambda tensor: "F16")[:2])
    else:
        path = save_tiny_model(tmp_path)
    model, quantize = load(path, "cpu"), quantized_copy.quantize_int4
    engine = Engine(model, EngineOptions(kv_cache_tokens=1024))

    def after_emptying(*arguments):
        (tmp_path / name).write_bytes(b"")
        return quantize(*arguments)

    with (
        closing(QuantizedCopy(model, path)) as copy,
        patch.object(quantized_copy, "quantize_int4", side_effect=after_emptying) as rounding,
    ):
        copy.start(engine.is_idle)
        assert copy.is_settled.wait(30)
        assert rounding.called
        assert not copy.is_ready
    assert sum(len(update.tokens) for update in engine.submit(Request((1, 2, 3), 5))) == 5
    engine.shutdown()
    assert "Serving without a 4-bit copy" in caplog.text
