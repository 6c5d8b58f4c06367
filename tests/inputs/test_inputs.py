"""Each input on its own, aliases, and combinations."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.processing.harness import processor_for, refusal, say
from tokenmill.backends.sampler import sample
from tokenmill.backends.step import SamplingMetadata, SamplingParams
from tokenmill.errors import RequestError
from tokenmill.inputs.schema import Inputs

FLOATS = [
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "time_limit",
]
INTEGERS = ["max_tokens", "max_new_tokens", "min_tokens", "min_new_tokens", "top_k", "seed"]
TOOL = {"name": "f"}


def request_for(**inputs):
    return processor_for().validate({"prompt": "Hi"} | inputs).request


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def test_defaults():
    request = request_for(max_tokens=None, regex="", messages="", image=[], tools=[])
    assert (request.min_tokens, request.max_tokens) == (0, 512)
    assert request.sampling == SamplingParams(temperature=0.7, top_p=0.95)
    assert (request.deadline, request.logprobs, request.new_matcher) == (None, None, None)


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e39, 10**400, True, "1"])
def test_a_bad_float_is_named(name, value):
    assert refusal(prompt="Hi", **{name: value}).startswith(f"E1100 InvalidArgument: {name} ")


@pytest.mark.parametrize("name", [*INTEGERS, "logprobs"])
def test_integers_take_whole_floats_and_nothing_else(name):
    assert request_for(**{name: 3.0, "seed": 3}) == request_for(**{name: 3, "seed": 3})
    for value in (3.5, True, "3", math.nan, math.inf, 10**5000, -(10**30), [3]):
        assert refusal(prompt="Hi", **{name: value}).startswith(f"E1100 InvalidArgument: {name} ")


BAD_VALUES = [
    ("temperature", -0.1, "but is -0.1"),
    ("top_p", 1.5, "less than or equal to 1"),
    ("top_k", -2, "-1"),
    ("repetition_penalty", 0, "0.01"),
    ("max_tokens", 0, "but is 0"),
    ("logprobs", 21, "20"),
    ("time_limit", 0, "greater than 0"),
    ("truncate", "both", "'off', 'left' or 'right'"),
    ("dry_run", 1, "boolean"),
    ("prompt", b"bytes", "string"),
    ("prompt", "a\ud800", "surrogate"),
    ("system_prompt", "a\udfff", "surrogate"),
    ("regex", "\ud800", "surrogate"),
    ("regex", "a" * 100_001, "100000"),
    ("stop_sequences", ["\ud800"], "surrogate"),
    ("stop_sequences", [1], "string"),
    ("stop_sequences", ["a"] * 129, "128"),
    ("stop_sequences", "a" * 1025, "1024"),
    ("stop_sequences", "," * 200_000, "characters"),
    ("image", [1], "string"),
    ("messages", "Hello", "not valid JSON"),
    ("messages", "[" * 100_000, "levels deep"),
    ("messages", "[" + "[]," * 600_000 + "[]]", "200000 of the character"),
    ("messages", [[]] * 200_001, "200000 values"),
    ("messages", [say("user", "a")] * 10_001, "10000"),
    ("messages", '[{"role": "user", "content": "\\ud800"}]', "half of a surrogate pair"),
    ("messages", say("user", "a"), "list"),
    ("messages", ["a"], "[0] should be an object"),
    ("messages", [say("robot", "a")], "[0].role"),
    ("messages", [{"content": "a"}], "[0].role is missing"),
    ("messages", [say("user", None)], "no content"),
    ("messages", [say("user", 5)], "string or a list"),
    ("messages", [say("user", [{"type": "audio"}])], "[0].content[0].type"),
    ("messages", [say("user", [{"type": "text"}])], "has no text"),
    ("messages", [say("user", [{"type": "image_url", "image_url": {}}])], "image_url"),
    ("messages", [say("user", "a", tool_calls=[TOOL])], "only an assistant"),
    (
        "messages",
        [say("assistant", "", tool_calls=[TOOL | {"arguments": [1]}])],
        "arguments should",
    ),
    ("json_schema", nested(65), "64 levels"),
    ("json_schema", "[]", "JSON object"),
    ("json_schema", '{"const": NaN}', "not finite"),
    ("json_schema", '{"const": 1e999}', "not finite"),
    ("json_schema", {"const": 10**5000}, "128 bits"),
    ("json_schema", {"title": "a" * 1_000_001}, "1000000 characters"),
    ("choices", [], "at least 1"),
    ("choices", ["a"] * 10_001, "10000"),
    ("tools", [TOOL] * 129, "128"),
    ("tools", [{"name": 'a"b'}], "letters"),
    ("tools", [{"type": "search", "name": "f"}], "'function'"),
    ("tool_choice", {"type": "function"}, "name of a tool"),
    ("tool_choice", "sometimes", "one of the tools"),
    ("tool_choice", "required", "no tools"),
]


@pytest.mark.parametrize(
    ("name", "value", "words"), BAD_VALUES, ids=[f"{row[0]}: {row[2]}" for row in BAD_VALUES]
)
def test_a_bad_value_is_named_and_explained(name, value, words):
    message = refusal(**{"prompt": "Hi", name: value})
    assert message.startswith(f"E1100 InvalidArgument: {name}")
    assert words in message
    assert len(message) < 300


def test_an_unknown_input_is_named():
    assert "'temprature'" in refusal(prompt="Hi", temprature=1)


@pytest.mark.parametrize(
    "inputs",
    [
        {"prompt": "a", "messages": [say("user", "a")]},
        {"prompt": "a", "prompt_embeds": "a"},
        {"prompt_template": "a", "messages": [say("user", "a")]},
        {"prompt_embeds": "a", "prompt_logprobs": True},
        {"prompt_embeds": "a", "image": "a"},
        {"json_schema": {}, "regex": "a"},
        {"regex": "a", "choices": ["a"]},
        {"tools": [TOOL], "regex": "a"},
    ],
    ids=" and ".join,
)
def test_inputs_that_exclude_each_other(inputs):
    assert f"E1100 InvalidArgument: {' and '.join(inputs)} cannot" in refusal(**inputs)


@pytest.mark.parametrize(
    "inputs",
    [{}, {"system_prompt": "Be brief."}, {"messages": []}, {"messages": [say("user", "")]}],
)
def test_nothing_to_continue_from(inputs):
    assert refusal(**inputs).startswith("E1001 PromptRequired")


def test_aliases():
    assert request_for(max_new_tokens=2).max_tokens == 2
    assert request_for(max_new_tokens=2, max_tokens=2).max_tokens == 2
    assert request_for(min_new_tokens=3).min_tokens == 3
    assert request_for(min_new_tokens=-1, min_tokens=0).min_tokens == 0
    message = refusal(prompt="Hi", max_new_tokens=2, max_tokens=512)
    assert message.startswith("E1102 InvalidArgumentMaxTokens: max_tokens (512)")
    assert refusal(prompt="Hi", min_new_tokens=2, min_tokens=3).startswith("E1101")


def test_the_minimum_is_checked_against_the_maximum_and_the_room():
    assert "(2053) is above max_tokens (512, the default)" in refusal(prompt="Hi", min_tokens=2053)
    assert refusal(prompt="Hi", min_tokens=9, max_tokens=4).startswith("E1101")
    room = 2048 - len(request_for().token_ids)
    assert request_for(min_tokens=room, max_tokens=2**63).max_tokens == 2048
    message = refusal(prompt="Hi", min_tokens=room + 1, max_tokens=9999)
    assert message.startswith(f"E1101 InvalidArgumentMinTokens: min_tokens ({room + 1})")
    assert f"the {room} tokens" in message


@pytest.mark.parametrize(
    ("given_stops", "stops"),
    [("7,8", ("7", "8")), ("a,,b", ("a", "b")), ("\n\n", ("\n\n",)), ([",", ""], (",",))],
)
def test_stop_sequences(given_stops, stops):
    order = processor_for().validate({"prompt": "Hi", "stop_sequences": given_stops})
    assert order.output.stops == stops


def test_seeds():
    assert request_for(seed=0).seed == 0
    drawn = {request_for().seed for _ in range(5)}
    assert len(drawn) > 1
    assert all(0 <= seed < 2**53 for seed in drawn)


@pytest.mark.parametrize("inputs", [{"temperature": 0}, {"temperature": 1e-30}, {"top_p": 0}])
def test_greedy(inputs):
    assert request_for(**inputs).sampling.temperature == 0


@pytest.mark.parametrize("top_k", [0, -1, 10**12])
def test_top_k_off(top_k):
    assert request_for(top_k=top_k).sampling.top_k == 0


@pytest.mark.parametrize("temperature", [5e-324, 1e-5, 100])
@pytest.mark.parametrize("repetition_penalty", [0.01, 100])
@pytest.mark.parametrize("share", [5e-324, 1e-30, 1])
def test_the_extremes_that_pass_still_draw_a_token(temperature, repetition_penalty, share):
    sampling = request_for(
        temperature=temperature,
        repetition_penalty=repetition_penalty,
        frequency_penalty=-2,
        top_p=share,
        min_p=share,
    ).sampling
    history = torch.tensor([0, 1] * 50_000, dtype=torch.int32).numpy()
    logits = torch.tensor([[65504.0, -65504.0, 0.0]])
    assert sample(logits, [SamplingMetadata(sampling, uniform=0.999, history=history)])[0].id == 0


_KEYS = ["role", "content", "type", "text", "name", "function", "arguments", "tool_calls", "id"]
_WORDS = ["user", "assistant", "tool", "system", "text", "function", "left", "{prompt}", "\x00"]
_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from([*_WORDS, "<|im_end|>", "\ud800"])
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS), inner),
    max_leaves=8,
)
_MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(_WORDS[:4]), "content": st.text(max_size=5) | _VALUES},
        optional={"name": _VALUES, "tool_calls": st.just([TOOL]) | _VALUES},
    ),
    max_size=4,
)
# Compiling is slow, so constraints have tests of their own.
_NAMES = sorted(Inputs.model_fields.keys() - {"json_schema", "regex", "choices"})


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.just({"prompt": "Hi"}) | st.fixed_dictionaries({"messages": _MESSAGES}),
    st.dictionaries(st.sampled_from(_NAMES), _VALUES, max_size=2),
)
def test_any_input_gives_a_servable_request_or_the_caller_s_error(base, changes):
    try:
        request = processor_for().validate(base | changes).request
    except RequestError as error:
        assert not error.code.is_server_fault, repr(error.__cause__)
        str(error).encode()
    else:
        assert 0 < len(request.token_ids) <= 1024
        assert request.min_tokens <= request.max_tokens
