"""What one caller's requests may share with another's, or cost them."""

import asyncio

import pytest

from tokenmill import RequestError
from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.entrypoints.python.results import result_of
from tokenmill.grammar.matcher import Workers
from tokenmill.processing.caller import ONLY_CALLER
from tokenmill.runtime.prediction import Prediction

SEEDED = {"prompt": "Tell me a story.", "seed": 7, "temperature": 1.2, "max_tokens": 12}


def cached_tokens(llm, prompt, caller, salt):
    prediction = Prediction(llm._service, caller=caller)
    validated = prediction.validate({"prompt": prompt, "max_tokens": 1, "cache_salt": salt})
    return result_of(prediction, validated).metrics["cached_token_count"]


@pytest.mark.parametrize(
    ("mode", "first", "second", "is_shared"),
    [
        ("on", (ONLY_CALLER, None), (ONLY_CALLER, None), True),
        ("on", ("a", "salt"), ("a", "salt"), True),
        ("on", ("a", None), ("b", None), False),
        ("on", ("a", "salt"), ("b", "salt"), False),
        ("on", ("a", "salt"), ("a", None), False),
        ("on", ("a", "bc"), ("ab", "c"), False),
        ("on", (None, None), (None, None), False),
        ("on", (None, "salt"), (None, "salt"), True),
        ("on", (None, "salt"), (ONLY_CALLER, "salt"), False),
        ("shared", (None, None), (None, None), True),
        ("shared", (None, None), (None, "salt"), False),
        ("shared", ("a", None), (None, None), False),
    ],
)
def test_only_an_equal_key_and_salt_share_a_prompt(
    tiny, monkeypatch, request, mode, first, second, is_shared
):
    monkeypatch.setattr(tiny._service, "prefix_cache", mode)
    prompt = f"{request.node.name} " * 3
    cached_tokens(tiny, prompt, *first)
    assert (cached_tokens(tiny, prompt, *second) >= 64) == is_shared


def test_each_scope_compiles_a_grammar_for_itself_and_all_use_one_worker(tiny, monkeypatch):
    tried, try_out = [], Workers.try_out
    monkeypatch.setattr(Workers, "try_out", lambda *given: tried.append(given) or try_out(*given))
    counts = []
    for caller, salt in [("a", None), ("a", None), ("b", None), ("a", "salt"), (None, None)]:
        prediction = Prediction(tiny._service, caller=caller)
        inputs = {"prompt": "Who?", "choices": ["Ada Secret"], "cache_salt": salt}
        assert result_of(prediction, prediction.validate(inputs)).text == "Ada Secret"
        counts.append(len(tried))
    assert counts == [1, 1, 2, 3, 4]
    workers, source, *_ = tried[0]
    assert sum(each.source == source for each in workers._all) == 1


def test_all_sequences_of_a_strangers_request_are_one_group_with_one_scope(tiny):
    async def requests():
        body = {"prompt": ["a", "b"], "n": 2, "dry_run": True}
        completion = Completion(tiny._service, "/v1/completions", body, caller=None)
        await completion.start()
        return [each for _, validated in completion._predictions for each in validated.requests]

    first, second = ({(r.group, r.cache_scope) for r in asyncio.run(requests())} for _ in "ab")
    assert len(first) == len(second) == 1
    assert not set(*first) & set(*second)


def test_stop_token_ids_end_the_output_before_that_token(tiny):
    whole = tiny.generate(**SEEDED, logprobs=0).metrics["logprobs"]
    stop = {"stop_token_ids": [whole[4]["id"]]}
    result = tiny.generate(**SEEDED, **stop)
    assert result.text == "".join(entry["token"] for entry in whole[:4])
    assert (result.finish_reason, result.metrics["output_token_count"]) == ("stop", 5)
    kept = tiny.generate(**SEEDED, **stop, include_stop_sequence=True)
    assert kept.text == result.text + whole[4]["token"]
    assert tiny.generate(**SEEDED, **stop, min_tokens=8).metrics["output_token_count"] > 8
    with pytest.raises(RequestError, match="stop_token_ids holds a token id past"):
        tiny.generate(prompt="Hi", stop_token_ids=[10**6])
