import json
import logging

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import ErrorObject
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as TextParams

from tests.openai.calls import CHAT, KEY, QUESTION, TEXT, chat, is_idle, send
from tests.support.waiting import wait_until
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.entrypoints.openai.spellings import RENAMED
from tokenmill.entrypoints.openai.translation import translate
from tokenmill.inputs.json_steps import LONG_TEXT
from tokenmill.inputs.json_values import MAX_MARKS, parse_document
from tokenmill.inputs.schema import Inputs
from tokenmill.output.processor import OutputProcessor

LEAST = {CHAT: {"messages": QUESTION}, TEXT: {"prompt": "a"}, "/tokenize": {}, "/detokenize": {}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}


def error_of(response, status):
    assert response.status_code == status, response.text
    return ErrorObject.model_validate(response.json()["error"], strict=True)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"prompt": "a"}, "prompt"),
        (CHAT, {"n": 17}, "n"),
        (CHAT, {"logprobs": 2}, "logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 99}, "top_logprobs"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"response_format": BAD_SCHEMA}, "response_format"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"ignore_eos": True}, "ignore_eos"),
        (CHAT, {"stream_options": True}, "stream_options"),
        (CHAT, {"output_format": "text"}, "output_format"),
        (CHAT, {"suffix": "b"}, "suffix"),
        (CHAT, {"guided_regex": "("}, "guided_regex"),
        (CHAT, {"guided_regex": "a", "regex": "b"}, "guided_regex"),
        (CHAT, {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        (CHAT, {"reasoning": {"effort": "some"}}, "reasoning.effort"),
        (CHAT, {"repeat_penalty": 0}, "repeat_penalty"),
        (CHAT, {"tools": [], "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", 1]}, "prompt[1]"),
        (TEXT, {"prompt": [1, -1]}, "prompt[1]"),
        (TEXT, {"prompt": [[1], [99999]]}, "prompt[1]"),
        (TEXT, {"prompt": ["a"] * 65, "n": 16}, "prompt"),
        (TEXT, {"prompt": ["a", "b"], "prompt_logprobs": True}, "prompt_logprobs"),
        (TEXT, {"suffix": "b"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"system_prompt": "b"}, "system_prompt"),
        ("/tokenize", {"prompt": 1}, "prompt"),
        ("/detokenize", {"tokens": [99999]}, "tokens"),
    ],
)
def test_a_bad_field_is_named_before_any_stream_begins(client, service, path, fields, param):
    wait_until(lambda: is_idle(service))
    before = service.generator.engine.stats().prompt_tokens
    stream = {"stream": True} if path in (CHAT, TEXT) else {}
    error = error_of(send(client, path, LEAST[path] | stream | fields), 400)
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert is_idle(service) and service.generator.engine.stats().prompt_tokens == before


@pytest.mark.parametrize(
    ("path", "params", "refused"),
    [
        (
            CHAT,
            ChatParams,
            "audio function_call functions modalities moderation web_search_options",
        ),
        (TEXT, TextParams, "best_of"),
    ],
)
def test_these_are_all_of_openais_fields_that_are_refused(path, params, refused):
    def is_refused(name):
        try:
            translate(path, LEAST[path] | {name: "x"}, 100)
        except ApiError as error:
            return "not supported" in error.body["error"]["message"]
        return False

    assert sorted(filter(is_refused, params.__annotations__)) == refused.split()


def test_fields_that_ask_for_nothing_are_accepted(client):
    fields = {"store": True, "metadata": {"a": "b"}, "modalities": ["text"], "top_logprobs": 0}
    assert chat(client, max_tokens=1, **fields).usage.completion_tokens == 1
    body = {"prompt": "a", "max_tokens": 1, "n": 2, "best_of": 2, "suffix": ""}
    assert len(send(client, TEXT, body).json()["choices"]) == 2


def test_a_long_prompt(client):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long.*\(1024\)") as refusal:
        chat(client, [{"role": "user", "content": "word " * 2000}], stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "should be a JSON object"),
        (b"[" * 100_000, "levels deep"),
        (b"[" + b"0," * MAX_MARKS[","] + b"0,0]", "of the character ','"),
        (b'{"prompt": "a", "top_p": NaN}', "top_p should be a finite number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_body(client, content, words):
    assert words in error_of(send(client, TEXT, content), 400).message


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
_NAMES = {*ChatParams.__annotations__, *TextParams.__annotations__, *Inputs.model_fields, *RENAMED}


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    path=st.sampled_from(list(LEAST)),
    fields=st.dictionaries(st.sampled_from(sorted(_NAMES | {"tokens"})), _VALUES, max_size=2),
)
def test_no_value_is_a_fault_of_the_server(client, path, fields):
    dry = {"dry_run": True} if path in (CHAT, TEXT) else {}
    assert send(client, path, LEAST[path] | fields | dry).status_code in (200, 400)


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", f"Basic {KEY}", b"Bearer \xe9"])
def test_every_route_but_health_needs_the_key(client, header):
    headers = {"Authorization": header} if header else {}
    for method, path in [*(("POST", each) for each in LEAST), ("GET", "/v1/models")]:
        assert error_of(send(client, path, {}, method, headers), 401).code == "invalid_api_key"
    assert send(client, "/health", None, "GET", headers).status_code == 200


def test_other_routes(client):
    assert CHAT in error_of(send(client, "/v1/nothing", {}), 404).message
    assert error_of(send(client, CHAT, None, "GET"), 405).type == "invalid_request_error"


def test_a_fault_ends_a_response_with_an_error_and_no_prompt_is_logged(client, caplog, monkeypatch):
    secret = "my-secret-words"

    def fail(*_):
        raise KeyError(secret)

    monkeypatch.setattr(logging.getLogger("tokenmill"), "propagate", True)
    caplog.set_level(logging.DEBUG, "tokenmill")
    messages = [{"role": "user", "content": secret}]
    with monkeypatch.context() as patch:
        patch.setattr(OutputProcessor, "process", fail)
        with pytest.raises(openai.APIError) as in_stream:
            list(chat(client, messages, stream=True))
        assert error_of(send(client, TEXT, {"prompt": [secret, "b"]}), 500).code == "E2000"
    with monkeypatch.context() as patch:
        patch.setattr("tokenmill.entrypoints.openai.completion.translate", fail)
        with pytest.raises(openai.InternalServerError) as in_door:
            chat(client, messages)
    assert in_stream.value.code == in_door.value.code == "E2000"
    assert "KeyError" in caplog.text
    assert secret not in caplog.text + str(in_stream.value) + str(in_door.value)
    assert KEY not in caplog.text


def test_health_turns_red_with_the_engine(client, service, monkeypatch):
    monkeypatch.setattr(service.generator.engine, "fault", lambda: "The device is lost.")
    assert error_of(send(client, "/health", None, "GET"), 503).type == "server_error"


def test_an_answer_that_breaks_its_schema_is_an_error_streamed_or_not(client):
    pair = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}

    def asking(**more):
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": pair | more}}

    fits = chat(client, response_format=asking(contains={"const": 1}))
    assert fits.unenforced_keywords == ["#/contains"]
    with pytest.raises(openai.BadRequestError) as whole:
        chat(client, response_format=asking(uniqueItems=True))
    with pytest.raises(openai.APIError) as streamed:
        list(chat(client, response_format=asking(uniqueItems=True), stream=True))
    assert (whole.value.code, whole.value.param) == ("E1502", "response_format")
    assert streamed.value.code == "E1502"


def test_a_long_body_is_read_like_a_short_one():
    messages = [{"role": "user", "content": "Hi \ud83d"}]
    body = {"model": "any", "messages": messages, "max_tokens": 1}
    short, long = (parse_document((json.dumps(body) + " " * n).encode()) for n in (0, LONG_TEXT))
    assert long == short != body
