"""A model that runs through transformers, under the real engine."""

from contextlib import contextmanager

import pytest

from tests.models.checkpoints import FLOAT32_ROUNDING
from tests.support.tiny_models import oracle_logprobs
from tokenmill.backends.protocol import BackendOptions
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models.loader import ModelOptions, load_model


@contextmanager
def serving(folder, kv_cache_tokens=2048, batch_invariant=False):
    model = load_model(folder, ModelOptions(BackendOptions("reference", batch_invariant)))
    engine = Engine(model, EngineOptions(kv_cache_tokens=kv_cache_tokens))
    try:
        yield engine
    finally:
        engine.shutdown()


def ask(engine, prompt, max_tokens, **extras):
    return engine.submit(Request(tuple(prompt), max_tokens, logprobs=0, **extras))


def assert_is_transformers_answer(oracle, prompt, tokens):
    ids = [token.id for token in tokens]
    best = oracle_logprobs(oracle, prompt + ids[:-1])[len(prompt) - 1 :].max(dim=1)
    assert ids == best.indices.tolist()
    logprobs = [token.logprob for token in tokens]
    assert logprobs == pytest.approx(best.values.tolist(), abs=FLOAT32_ROUNDING)
