"""On real weights and the `cpu` back end, tokens and logprobs are bit-identical under any load."""

from dataclasses import replace
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

from tests.support.generations import drain
from tests.support.hub import model_folder
from tests.support.waiting import wait_until
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.request import Request
from tokenmill.models.loader import load_model
from tokenmill.models.options import ModelOptions

PLAIN = {"prefix_cache": False, "speculation": False}


def load(quantize, threads=None):
    return load_model(
        model_folder(), ModelOptions(BackendOptions("cpu", threads=threads), quantize=quantize)
    )


def encode(text):
    return tuple(Tokenizer.from_file(str(model_folder() / "tokenizer.json")).encode(text).ids)


@pytest.fixture(scope="module")
def requests():
    english = encode(" ".join(topics["calls"].split()))
    penalized = SamplingParams(0.8, top_k=50, frequency_penalty=0.1, repetition_penalty=1.02)
    return [
        Request(english[:250], 30, sampling=SamplingParams(0.7, 0.95), seed=0, logprobs=5),
        Request(english[:40] * 2 + english[:5], 30, sampling=penalized, seed=1, logprobs=0),
        Request(english[300:303], 30, sampling=SamplingParams(1.0), seed=2, logprobs=1),
        Request(english[:70], 30, logprobs=2, prompt_logprobs=2),
    ]


def outcome(generation):
    return drain(generation), generation.prompt_logprobs


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_request_gets_the_same_bits_whatever_else_happens(start, requests, quantize):
    def together(engine):
        return [outcome(each) for each in [engine.submit(request) for request in requests]]

    engine = start(load(quantize), **PLAIN)
    alone = [outcome(engine.submit(request)) for request in requests]
    assert all(len({token.id for token in tokens}) > 5 for (tokens, _), _ in alone)
    assert together(engine) == alone, "in a crowd"

    answers = engine.submit_all([replace(requests[3], max_tokens=0), *[requests[3]] * 2])
    scored = ([], "length"), alone[3][1]
    assert list(map(outcome, answers)) == [scored, alone[3], alone[3]], "sharing a prompt"
    assert [each.num_cached_tokens for each in answers] == [0, 64, 64]

    first = engine.submit(requests[0])
    wait_until(lambda: first.first_token_at)
    assert together(engine) == alone, "joining a running stream"
    assert outcome(first) == alone[0], "being joined"
    assert outcome(engine.submit(replace(requests[2], seed=3))) != alone[2]

    model = load(quantize, threads=3)
    limits = replace(model.info.limits, max_tokens=23)
    model.info = replace(model.info, limits=limits)
    engine = start(model)
    assert [outcome(engine.submit(each)) for each in requests] == alone, "chunked, with drafts"
    assert engine.stats().accepted_tokens > 10
    assert together(engine) == alone, "from the prefix cache"
    assert engine.stats().cached_tokens > 300

    # Room for two of the prompts, but not for their output.
    engine = start(load(quantize), kv_cache_tokens=13 * 16, **PLAIN)
    assert list(map(outcome, engine.submit_all(requests[1::2]))) == alone[1::2], "after preemption"
    assert engine.stats().preemptions > 0
