"""What holds alike for chat, Responses and Messages."""

import copy
import json
import logging
import threading

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.agents.asking import (
    COUNT,
    FUNCTION,
    LEAST,
    MESSAGES,
    RESPONSES,
    TOOL,
    message,
    named_events,
    respond,
    streamed_message,
    streamed_response,
)
from tests.openai.calls import CHAT, KEY, QUESTION, WEATHER, begin, chat, is_idle, send, serving
from tests.support.waiting import wait_until
from tokenmill.entrypoints.http import failures, replies
from tokenmill.inputs.hints import ignore_hint
from tokenmill.output.processor import OutputProcessor
from tokenmill.runtime.reading import Reader
from tokenmill.runtime.settings import Settings

EVERY_API = pytest.mark.parametrize("path", LEAST)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenmill"), "propagate", True)
    caplog.set_level(logging.INFO, "tokenmill")
    failures._lines.clear()
    return caplog


def test_a_seed_gives_the_same_bytes(client, claude):
    def texts(seed):
        own, system = {"extra_body": {"seed": seed}}, {"role": "system", "content": "Be brief."}
        ours = own | {"instructions": "Be brief.", "max_output_tokens": 24}
        theirs = own | {"system": "Be brief.", "max_tokens": 24}
        return {
            chat(client, [system, *QUESTION], max_tokens=24, **own).choices[0].message.content,
            respond(client, **ours).output_text,
            streamed_response(client, **ours)[1].output_text,
            message(claude, **theirs).content[0].text,
            streamed_message(claude, **theirs).content[0].text,
        }

    [first], [second] = texts(1), texts(2)
    assert first != second


def test_a_seed_gives_the_same_call(client, claude):
    own = {"extra_body": {"seed": 1, "parallel_tool_calls": False}}
    [call] = (
        chat(client, tools=[WEATHER], tool_choice="required", **own).choices[0].message.tool_calls
    )
    [item] = respond(client, tools=[FUNCTION], tool_choice="required", **own).output
    [block] = message(claude, tools=[TOOL], tool_choice={"type": "any"}, **own).content
    assert (item.call_id, item.arguments) == (call.id, call.function.arguments)
    assert (block.id, block.input) == (call.id, json.loads(call.function.arguments))


@EVERY_API
def test_only_a_key_with_its_salt_shares_a_cache(client, service, path):
    def is_cached(key, salt):
        before = service.generator.engine.stats().cached_tokens
        body = LEAST[path] | {"cache_salt": f"{path}{salt}"}
        assert send(client, path, body, headers={"x-api-key": key}).status_code == 200
        wait_until(lambda: is_idle(service))
        return service.generator.engine.stats().cached_tokens > before

    callers = [(KEY, "a"), ("another", "a"), (KEY, "b"), (KEY, "a")]
    assert [is_cached(*caller) for caller in callers] == [False, False, False, True]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COUNT])
def test_the_guard_and_the_queue_s_limit_hold(service, path):
    with serving(service, Settings(api_key=KEY), max_queue=0) as (client, _):
        headers = [{}, {"x-api-key": KEY, "origin": "https://other.test"}, None]
        assert [send(client, path, {}, headers=each).status_code for each in headers] == [
            401,
            403,
            429,
        ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_closed_connection_ends_the_generation(client, service, monkeypatch, path, stream):
    generations, submit_all = [], service.generator.engine.submit_all

    def noting(requests):
        generations.extend(submit_all(requests))
        return generations

    monkeypatch.setattr(service.generator.engine, "submit_all", noting)
    before = service.generator.engine.stats().output_tokens
    body = {"input" if path == RESPONSES else "messages": QUESTION, "min_tokens": 2000, "n": 1}
    with begin(client, body | {"stream": stream}, path=path):
        wait_until(lambda: generations)
    wait_until(lambda: is_idle(service))
    assert service.generator.engine.stats().output_tokens - before < 2000


@EVERY_API
def test_a_stream_that_waits_for_its_first_token_is_kept_alive(client, monkeypatch, path):
    read, release = Reader.read, threading.Event()

    async def late(reader):
        while not release.is_set():
            await replies.asyncio.sleep(0.005)
        return await read(reader)

    monkeypatch.setattr(Reader, "read", late)
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.01)
    ping, last = (
        (b"event: ping\n", b"message_stop")
        if path == MESSAGES
        else (b": keep-alive\n\n", b"[DONE]")
    )
    with begin(client, LEAST[path] | {"stream": True}, path=path) as connection:
        received = b""
        while last not in received:
            received += (piece := connection.recv(65536))
            assert piece
            if received.count(ping) >= 2:
                release.set()
    assert received.count(ping) >= 2


def test_a_fault_in_a_stream_reaches_each_client_and_the_log(client, claude, log, monkeypatch):
    def fail(*_):
        raise KeyError

    monkeypatch.setattr(OutputProcessor, "process", fail)
    with pytest.raises(openai.APIError, match="The server failed"):
        streamed_response(client)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        streamed_message(claude)
    response = send(client, RESPONSES, LEAST[RESPONSES] | {"stream": True})
    *_, error, failed = named_events(response)
    assert (error["type"], error["code"], failed["type"]) == ("error", "E2000", "response.failed")
    assert f"{response.headers['x-request-id']} failed: POST '/v1/responses', 500 E2000" in log.text
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        respond(client, previous_response_id=failed["response"]["id"])


def test_a_request_has_an_id_and_its_failure_a_line(client, claude, log):
    assert (
        message(claude, max_tokens=1)._request_id
        != respond(client, max_output_tokens=1)._request_id
    )
    assert "failed" not in log.text
    for sent, is_kept in (("trace-1", True), ("a b", False), ("a" * 65, False)):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(client, temperature=-1, extra_headers={"x-request-id": sent})
        assert ((request_id := refusal.value.request_id) == sent) == is_kept
        assert f"{request_id} failed: POST '{CHAT}', 400 E1100 in 'temperature'." in log.text
    assert "France" not in log.text


def test_failures_cannot_fill_the_log(log, monkeypatch):
    scope = {"request_id": "a", "method": "GET", "path": "/"}
    for minute in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(failures, "monotonic", lambda minute=minute: 60.0 * minute)
            for status in [401] * 100 + [500]:
                failures.log_failure(scope, failures.ApiError(status, "No."))
    assert (log.text.count(", 401"), log.text.count(", 500")) == (120, 2)


def test_hints_change_nothing_and_are_logged_once(client, log):
    def text(**fields):
        return chat(client, seed=1, max_tokens=8, extra_body=fields).choices[0].message.content

    ignore_hint.cache_clear()
    hints = {"verbosity": "low", "cache_prompt": True, "keep_alive": "5m", "priority": 1}
    assert text(**hints, reasoning_effort="minimal") == text(**hints, think=True) == text()
    assert [log.text.count(f"Ignoring the field {name}") for name in hints] == [1] * 4
    assert log.text.count("Ignoring the wish for thinking") == 1


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
_CALL = {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": "{}"}
_WORDS = [{"type": "text", "text": "a"}]
_FULL = {
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [], "content": [{"text": "a"}]},
            _CALL,
            {"type": "function_call_output", "call_id": "a", "output": _WORDS},
        ],
        "tools": [FUNCTION, {"type": "namespace", "name": "n", "tools": [FUNCTION]}],
        "tool_choice": {"type": "allowed_tools", "mode": "none", "tools": [{"name": "weather"}]},
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto"},
        "instructions": "a",
        "include": [],
        "truncation": "auto",
        "metadata": {},
        "previous_response_id": "",
        "store": True,
        "top_logprobs": 1,
    },
    MESSAGES: {
        "messages": [
            {"role": "user", "content": _WORDS},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": _WORDS}],
            },
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "none"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "system": _WORDS,
        "output_config": {"effort": "max"},
        "stop_sequences": ["a"],
    },
}


def places_in(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("path", _FULL)
def test_no_value_anywhere_is_a_fault_of_the_server(client, path):
    def status(body):
        return send(client, path, LEAST[path] | body).status_code

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(place=st.integers(0, len(list(places_in(_FULL[path]))) - 1), value=_VALUES)
    def check(place, value):
        body = copy.deepcopy(_FULL[path])
        holder, key = list(places_in(body))[place]
        holder[key] = value
        assert status(body) in (200, 400)

    assert status(_FULL[path]) == 200
    check()


@pytest.mark.parametrize(("path", "field"), [(RESPONSES, "input"), (MESSAGES, "messages")])
def test_content_under_an_unread_key_is_refused_and_a_label_is_not(client, path, field):
    body = LEAST[path] | json.loads(json.dumps(_FULL[path]))
    holders = {id(h): h for h, key in places_in(body[field]) if isinstance(key, str)}
    assert len(holders) >= 7
    for holder in holders.values():
        for key in ("tool_calls", "images", "audio"):
            holder[key] = ["x"]
            error = send(client, path, body).json()["error"]
            assert error["code"] == "E1100" and f"has {key}, which" in error["message"]
            holder[key] = []
        holder |= {"status": "completed", "cache_control": {"type": "ephemeral"}, "phase": "a"}
    assert send(client, path, body).status_code == 200


def test_all_that_describes_a_tool_reaches_the_model(client, claude, prompts):
    for tool in (FUNCTION, TOOL | {"type": "function"}):
        respond(client, tools=[tool], max_output_tokens=1)
    message(claude, tools=[TOOL | {"input_examples": [{"city": "Bergen"}]}], max_tokens=1)
    assert all("Zürich" in prompt for prompt in prompts) and "Bergen" in prompts[2]
    with pytest.raises(openai.BadRequestError, match="should be parameters"):
        respond(client, tools=[{"type": "function", "name": "f", "schema": TOOL["input_schema"]}])


_OBJECT = {"type": "json_object"}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"max_completion_tokens": 3}),
        (RESPONSES, {"truncation": "auto", "truncate": "off"}),
        (RESPONSES, {"text": {"format": _OBJECT}, "response_format": {"type": "text"}}),
        (MESSAGES, {"output_format": _OBJECT, "response_format": {"type": "text"}}),
    ],
)
def test_no_field_overwrites_another(client, path, fields):
    assert "disagree" in send(client, path, LEAST[path] | fields).json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "advice"),
    [
        (CHAT, {"messages": []}, "Put some text in messages."),
        (MESSAGES, {"messages": []}, "Put some text in messages."),
        (RESPONSES, {"input": None}, "Put some text in input."),
        (RESPONSES, {"prompt": {"id": "a"}}, "Use instructions and input."),
        (RESPONSES, {"max_output_tokens": 0}, "Raise it."),
        (MESSAGES, {"max_tokens": 0}, "Raise it."),
    ],
)
def test_an_error_advises_only_what_its_route_takes(client, path, fields, advice):
    assert send(client, path, LEAST[path] | fields).json()["error"]["message"].endswith(advice)
