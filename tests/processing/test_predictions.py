"""Whole predictions on SmolLM2 through Cog's server, the examples in the docs among them."""

import json
import re

import jsonschema
import pytest

from tests.grammar.schemas import Person
from tests.processing.harness import oracle_for
from tests.support.adapters import random_factors, write_adapter
from tests.support.doc_examples import DOCS, doc_examples
from tests.support.hub import model_folder
from tests.support.server import running_server
from tokenmill.inputs.schema import Inputs

PAGES = ("api.md", "structured-output.md", "tools.md", "reasoning.md")
EXAMPLES = [example for page in PAGES for example in doc_examples(page)]
FRANCE = {"prompt": "What is the capital of France?", "temperature": 0}


@pytest.fixture(scope="module")
def predict(tmp_path_factory):
    place = tmp_path_factory.mktemp("predictions")
    width = json.loads((model_folder() / "config.json").read_text())["hidden_size"]
    factors = random_factors({"layers.0.self_attn.q_proj": (width, width)})
    write_adapter(place / "weights" / "loras" / "pirate", factors)
    with running_server(model_folder(), kv_cache_tokens=2048, cwd=place) as server:

        def run(**inputs):
            result = server.predict(**inputs)
            assert result.status == "succeeded", result.error
            return result.text, result.metrics

        yield run


@pytest.mark.parametrize("inputs", EXAMPLES, ids=lambda inputs: ",".join(inputs)[:60])
def test_an_example_in_the_docs(inputs, predict):
    cap = {} if inputs.keys() & {"max_new_tokens", "max_completion_tokens"} else {"max_tokens": 40}
    text, metrics = predict(**{"temperature": 0} | cap | inputs)
    reason = metrics["finish_reason"]
    ours = metrics.keys() - {"predict_time"}
    assert all(f"`{name}`" in (DOCS / "api.md").read_text() for name in (reason, *ours))
    if "json_schema" in inputs:
        assert json.loads(text) == {"name": "Ada", "age": 36}
    elif "regex" in inputs:
        assert re.fullmatch(inputs["regex"], text)
    elif "choices" in inputs:
        assert text in inputs["choices"]
    elif "tool_choice" in inputs:
        assert metrics["tool_calls"] == [{"name": "get_weather", "arguments": {"city": "Paris"}}]
        assert (json.loads(text), reason) == ({"tool_calls": metrics["tool_calls"]}, "tool_call")
    elif "dry_run" in inputs:
        assert (text, reason, metrics["input_token_count"]) == ("", "dry_run", 31)
    else:
        assert text or metrics["tool_calls"]


def test_every_input_has_an_example_in_the_docs():
    shown = [*EXAMPLES, *doc_examples("images.md"), *doc_examples("embeddings.md")]
    # A tensor is no JSON literal, so images.md has its examples in Python.
    # The model that runs the examples cannot fill in the middle.
    expected = Inputs.model_fields.keys() - {"prompt_embeds", "suffix"}
    assert {name for inputs in shown for name in inputs} == expected


def test_the_end_token_is_counted_and_shown_only_on_request(predict):
    text, metrics = predict(**FRANCE, logprobs=0)
    assert (text, metrics["finish_reason"]) == ("The capital of France is Paris.", "eos")
    assert len(metrics["logprobs"]) == metrics["output_token_count"] == 8
    assert predict(**FRANCE, output_special_tokens=True)[0] == f"{text}<|im_end|>"


def test_limits_and_stops(predict):
    assert predict(**FRANCE, max_new_tokens=2)[0] == "The capital"
    text, metrics = predict(**FRANCE, stop_sequences="nce i")
    assert (text, metrics["finish_reason"]) == ("The capital of Fra", "stop")
    text, metrics = predict(**FRANCE, stop_sequences="France", min_tokens=10, max_tokens=10)
    assert text.startswith("The capital of France is Paris.")
    assert (metrics["output_token_count"], metrics["finish_reason"]) == (10, "length")
    assert predict(**FRANCE, time_limit=1e-9)[1]["finish_reason"] == "time_limit"


def test_seed_0_twice(predict):
    inputs = {"prompt": "Tell me a story.", "temperature": 1.5, "max_tokens": 8}
    text, metrics = predict(**inputs, seed=0)
    assert metrics["seed"] == 0
    assert predict(**inputs, seed=0)[0] == text != predict(**inputs, seed=-1)[0]


def test_a_constraint_ends_the_output_before_the_minimum_and_a_limit_says_that_it_cut(predict):
    text, metrics = predict(**FRANCE, choices=["Paris", "Rome"], min_tokens=20)
    assert (text, metrics["finish_reason"]) == ("Paris", "eos")
    for only_empty in ({"choices": [""]}, {"regex": "a{0}"}):
        text, metrics = predict(**FRANCE, **only_empty, min_tokens=1)
        assert (text, metrics["finish_reason"]) == ("", "eos")
    assert predict(**FRANCE, choices=["", "Paris"], min_tokens=1)[0] == "Paris"
    inputs = {"prompt": "Ada is 36. Describe her in JSON.", "seed": 1}
    schema = Person.model_json_schema() | {"additionalProperties": False}
    text, metrics = predict(**inputs, json_schema=schema)
    jsonschema.validate(json.loads(text), schema)
    with pytest.raises(AssertionError, match="E1503 IncompleteAnswer"):
        predict(**inputs, json_schema=schema, max_tokens=3)


@pytest.mark.parametrize("constraint", [{}, {"choices": ["Paris", "Rome"]}])
def test_the_engine_closes_the_thinking_and_the_answer_follows(constraint, predict):
    inputs = {"prompt_template": "France's capital? <think>", "max_reasoning_tokens": 3}
    text, metrics = predict(**inputs, **constraint, temperature=0, min_tokens=9, max_tokens=16)
    assert metrics["reasoning_token_count"] == 3
    if constraint:
        assert text in constraint["choices"]
    else:
        thinking, answer = text.split("</think>", 1)
        assert len(oracle_for().encode(thinking)) == 3 and answer
