import gc
import json
import tracemalloc
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from tests.agents.asking import FUNCTION, LEAST, RESPONSES, respond, streamed_response
from tests.openai.calls import KEY, QUESTION, WEATHER, chat, send, serving
from tests.support.scripts import CALL, CALLS, CITIES, THOUGHT
from tokenmill.entrypoints.responses import store
from tokenmill.entrypoints.responses.translation import read_response_request
from tokenmill.runtime.settings import Settings


def without_ids(response):
    return [item.to_dict() | {"id": None} for item in response.output]


def results_for(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": c.call_id, "output": "Rain"} for c in calls]


@pytest.mark.parametrize("summary", [None, "auto"])
def test_the_events_build_the_whole_response(client, script, summary):
    script(THOUGHT)
    events, last = streamed_response(client, reasoning={"summary": summary})
    part, text = ("reasoning_summary", "reasoning_summary") if summary else ("content", "reasoning")
    assert [name.removeprefix("response.") for name, _ in groupby(e.type for e in events)] == [
        *("created", "in_progress", "output_item.added", f"{part}_part.added"),
        *(f"{text}_text.delta", f"{text}_text.done", f"{part}_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    said = [
        "".join(e.delta for e in events if e.type.endswith("delta") and e.item_id == item.id)
        for item in last.output
    ]
    thinking = last.output[0].summary if summary else last.output[0].content
    assert said == [thinking[0].text, last.output_text] == ["Let me see.", "It is Paris."]
    whole = respond(client, reasoning={"summary": summary})
    assert without_ids(whole) == without_ids(last)
    assert whole.usage.output_tokens_details.reasoning_tokens >= 4


def test_every_way_to_send_results_back_gives_the_chat_s_prompt(client, script, prompts):
    script(CALLS)
    asked = chat(client, tools=[WEATHER]).choices[0].message
    with client.responses.stream(model="any", input=QUESTION, tools=[FUNCTION]) as stream:
        first = stream.get_final_response()
    assert [json.loads(call.arguments) for call in first.output[1:]] == CITIES
    script("It rains.")
    ids = [call.call_id for call in first.output[1:]]
    calls = [c.to_dict() | {"id": i} for c, i in zip(asked.tool_calls, ids, strict=True)]
    results = [{"role": "tool", "tool_call_id": each, "content": "Rain"} for each in ids]
    chat(client, [*QUESTION, asked.to_dict() | {"tool_calls": calls}, *results], tools=[WEATHER])
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for items in (first.output, references):
        respond(client, [*QUESTION, *items, *results_for(first)], tools=[FUNCTION])
    last = respond(client, results_for(first), tools=[FUNCTION], previous_response_id=first.id)
    assert prompts[2:] == [prompts[2]] * 4 and prompts[2].count("Rain") == 2
    assert last.output_text == "It rains." and last.usage.input_tokens_details.cached_tokens > 64


def test_a_conversation_goes_on_without_its_earlier_instructions(client, script, prompts):
    script("Yes.")
    first = respond(client, "One", instructions="Be brief.")
    second = respond(client, "Two", previous_response_id=first.id)
    respond(client, "Fork", previous_response_id=first.id)
    client.responses.delete(first.id)
    respond(client, "Three", previous_response_id=second.id, instructions="Be kind.")
    turns = [("system", "Be kind."), ("user", "One"), ("assistant", "Yes."), ("user", "Two")]
    turns += [("assistant", "Yes."), ("user", "Three")]
    chat(client, [{"role": role, "content": text} for role, text in turns])
    assert prompts[3] == prompts[4] and "Be brief." in prompts[0]


def test_a_response_is_its_key_s_alone_until_it_is_deleted(client):
    def is_known(caller, response):
        uses = (
            lambda: caller.responses.retrieve(response.id),
            lambda: respond(caller, previous_response_id=response.id, max_output_tokens=1),
            lambda: respond(
                caller, [{"id": response.output[0].id}, *QUESTION], max_output_tokens=1
            ),
        )
        found = set()
        for use in uses:
            try:
                found.add(bool(use()))
            except (openai.NotFoundError, openai.BadRequestError):
                found.add(False)
        [known] = found
        return known

    other, kept = client.with_options(api_key="another"), respond(client, max_output_tokens=2)
    with pytest.raises(openai.NotFoundError):
        other.responses.delete(kept.id)
    assert client.responses.retrieve(kept.id) == kept
    assert is_known(client, kept) and not is_known(other, kept)
    client.responses.delete(kept.id)
    assert not is_known(client, kept)
    assert not is_known(client, respond(client, max_output_tokens=2, store=False))


def test_a_key_pushes_out_only_its_own_responses(service, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 80_000)
    with serving(service, Settings(api_key=[KEY, "b"])) as (client, _):
        other = client.with_options(api_key="b")
        theirs, *ours = (respond(c, max_output_tokens=1) for c in (other, *[client] * 10))
        assert other.responses.retrieve(theirs.id) and client.responses.retrieve(ours[-1].id)
        with pytest.raises(openai.BadRequestError) as refusal:
            respond(client, previous_response_id=ours[0].id)
        assert refusal.value.code == "previous_response_not_found"
        large = respond(client, "word " * 10_000, truncation="auto", max_output_tokens=1)
        assert (ours[-1].store, large.store) == (True, False)


def test_the_store_counts_no_less_than_it_holds():
    kept = store.Store(2**20)
    tracemalloc.start()
    try:
        for number in range(12):
            items = json.loads(json.dumps([{"role": "user", "content": f"é{number}"}] * 300))
            request = read_response_request(kept, {"input": items})
            kept.begin(str(number), request.history, request.echo_bytes)
        del items, request
        gc.collect()
        ours = (
            tracemalloc.Filter(True, __file__, all_frames=True),
            tracemalloc.Filter(True, "*/responses/*"),
            tracemalloc.Filter(True, "*/json/*"),
        )
        held = sum(each.size for each in tracemalloc.take_snapshot().filter_traces(ours).traces)
    finally:
        tracemalloc.stop()
    assert 2**18 < held < 2**20


def test_a_function_in_a_namespace_is_called_by_both_names(client, script, prompts):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]}]
    tools.append({"type": "web_search"})
    script(CALL.format("Oslo").replace("weather", "sky.weather"))
    first = respond(client, tools=tools)
    assert [(call.namespace, call.name) for call in first.output] == [("sky", "weather")]
    respond(client, [*QUESTION, *first.output, *results_for(first)], tools=tools)
    assert prompts[1].count("sky.weather") == 2 and "web_search" not in prompts[1]


def test_a_limit_leaves_the_response_and_its_last_item_incomplete(client, script):
    script(CALLS)
    events, cut = streamed_response(client, tools=[FUNCTION], max_output_tokens=32)
    assert (events[-1].type, cut.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [(item.type, item.status) for item in cut.output] == [
        ("reasoning", "completed"),
        ("function_call", "incomplete"),
    ]


def test_a_format_and_log_probabilities(client):
    class Answer(BaseModel):
        is_sure: bool

    parsed = client.responses.parse(model="any", input="Hi", text_format=Answer, top_logprobs=2)
    assert isinstance(parsed.output_parsed, Answer)
    events, last = streamed_response(
        client, max_output_tokens=4, include=["message.output_text.logprobs"]
    )
    for [part] in (parsed.output[0].content, last.output[0].content):
        assert (
            b"".join(bytes(each.bytes) for each in part.logprobs).decode(errors="replace")
            == part.text
        )
    assert len(parsed.output[0].content[0].logprobs[0].top_logprobs) == 2
    assert sum(len(e.logprobs) for e in events if e.type.endswith("delta")) == 4


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": 1}, "input"),
        ({"input": "word " * 3000}, "input"),
        ({"input": [*QUESTION, {"type": "function_call", "name": "f"}]}, "input[1]"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        (
            {
                "instructions": "a",
                "input": [{"type": "function_call_output", "call_id": "c" * 300, "output": ""}],
            },
            "input[0].tool_call_id",
        ),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"messages": QUESTION}, "messages"),
        ({"n": 2}, "n"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"metadata": {"a": "b" * 200_000}}, "metadata"),
        ({"metadata": {"a": float("nan")}}, "metadata"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/no"}}}}, "text.format"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}, FUNCTION | {"name": "a b"}]}, "tools[1].name"),
    ],
)
def test_a_bad_field_has_the_caller_s_name(client, fields, param):
    response = send(client, RESPONSES, LEAST[RESPONSES] | {"stream": True} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_an_item_cannot_be_named_twice(client):
    [item] = respond(client, max_output_tokens=2).output
    with pytest.raises(openai.BadRequestError, match="twice"):
        respond(client, [{"type": "item_reference", "id": item.id}] * 2)


@pytest.mark.parametrize("value", [float("nan"), "é" * 1_000_001], ids=["nan", "long"])
def test_nothing_is_repeated_unchecked(client, value):
    hidden = {"type": "function", "name": "g", "description": value}
    choice = {"type": "allowed_tools", "mode": "none", "tools": [{"name": "weather"}]}
    body = LEAST[RESPONSES] | {"tools": [FUNCTION], "tool_choice": choice}
    repeated = send(client, RESPONSES, body).json()
    cases = [{name: value} for name in repeated.keys() - {"model", "service_tier"}] + [
        {"tools": [FUNCTION, hidden]},
        {"tools": [FUNCTION, {"type": "namespace", "name": "n", "tools": [hidden]}]},
        {"tool_choice": choice | {"a": value}},
        {"reasoning": {"summary": value}},
        {"text": {"format": {"type": "text", "a": value}}},
    ]
    assert repeated["status"] == "incomplete"
    for fields in cases:
        assert send(client, RESPONSES, body | fields).status_code == 400, list(fields)


def test_a_route_that_is_not_served_has_a_code(client):
    for use in (
        lambda: client.responses.input_tokens.count(input="a"),
        lambda: client.responses.input_items.list("resp_a"),
    ):
        with pytest.raises(openai.NotFoundError) as refusal:
            use()
        assert refusal.value.code == "not_found"
