"""Through the engine and on `cpu`, a family's tokens and logprobs do not depend on the load."""

from dataclasses import replace

import pytest

from tests.models.checkpoints import load
from tests.support.generations import drain
from tests.support.tiny_models import WITH_EXPERTS, random_tokens, save_tiny_model
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request

PLAIN = {"prefix_cache": False, "speculation": False}
# A random model repeats nothing of itself, so drafts come from pushing it onto a few tokens.
FEW_TOKENS = SamplingParams(4.0, logit_bias=((5, 90.0), (6, 87.0)))
REQUESTS = [
    Request(tuple(random_tokens(90)), 40, sampling=SamplingParams(0.8), seed=0, logprobs=2),
    Request((5, 5, 6) * 14, 40, sampling=FEW_TOKENS, seed=1, logprobs=0),
    Request(tuple(random_tokens(3, seed=1)), 40, sampling=SamplingParams(1.0), seed=2, logprobs=0),
]


@pytest.fixture
def start(tmp_path):
    engines = []

    def start_engine(max_tokens=None, **options):
        model = load(tmp_path, "cpu")
        if max_tokens:
            limits = replace(model.info.limits, max_tokens=max_tokens)
            model.info = replace(model.info, limits=limits)
        engines.append(Engine(model, EngineOptions(**options)))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.shutdown()


def one_by_one(engine, requests=REQUESTS):
    return [drain(engine.submit(request)) for request in requests]


def together(engine):
    return list(map(drain, [engine.submit(request) for request in REQUESTS]))


@pytest.mark.parametrize(
    "name", [*WITH_EXPERTS, "qwen3_5", "gemma4_small", "ministral3", "smollm3", "granite4"]
)
def test_a_request_gets_the_same_bits_whatever_else_happens(name, start, tmp_path):
    save_tiny_model(tmp_path, name, eos_token_id=None)
    engine = start(**PLAIN)
    alone = one_by_one(engine)
    assert [len(tokens) for tokens, _ in alone] == [40] * 3
    assert together(engine) == alone, "in a crowd"
    reply = tuple(token.id for token in alone[0][0])
    next_turn = [replace(REQUESTS[0], token_ids=(*REQUESTS[0].token_ids, *reply, 7, 8, 9))]
    answer = one_by_one(engine, next_turn)

    engine = start(max_tokens=23)
    assert one_by_one(engine) == alone, "chunked, with drafts"
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert one_by_one(engine, next_turn) == answer, "going on from the prefix cache"
    assert engine.stats().cached_tokens >= 80
    assert together(engine) == alone, "from the prefix cache"

    # Room for the prompts, but not for their output.
    engine = start(kv_cache_tokens=11 * 16, **PLAIN)
    assert list(map(drain, engine.submit_all(REQUESTS))) == alone, "after preemption"
    assert engine.stats().preemptions > 0
