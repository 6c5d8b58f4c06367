"""Tools, with templates that know them and templates that do not."""

import json

import jsonschema
import pytest

from tests.grammar.schemas import BOOLEAN, STRING, Team
from tests.processing.harness import (
    GPT2,
    at_random,
    chat_ids,
    ids_for,
    oracle_for,
    processor_for,
    refusal,
    say,
    spelling,
    text_for,
    transcribe,
    write,
)
from tests.support import tokenizers as saved
from tests.support.hub import model_folder

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {"type": "object", "properties": {"city": STRING}, "required": ["city"]},
    },
}
HIRE = {"type": "function", "function": {"name": "hire", "parameters": Team.model_json_schema()}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, HIRE, CLOCK]
PARIS = {"name": "weather", "arguments": {"city": "Paris"}}
NOW = {"name": "clock", "arguments": {}}


def template(calls):
    """`calls` prints the calls of the assistant's message `m`."""
    return (
        "{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }} {{ m.tool_call_id }}\n"
        "{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant \n{% endif %}"
    )


# The three ways in which templates write calls as JSON, and what the model is to write.
STYLES = {
    "tags, like Qwen": (
        "{% for c in m.tool_calls %}{{ '\n' if not loop.first }}<call>\n"
        "{{ c.function | tojson }}\n</call>{% endfor %}",
        lambda calls: "\n".join(f"<call>\n{json.dumps(call)}\n</call>" for call in calls),
    ),
    "a special token and a list, like Mistral": (
        "[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}",
        lambda calls: f"[CALLS] {json.dumps(calls)}",
    ),
    "one bare object, like Llama 3": (
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at most') }}{% endif %}"
        "{% set f = m.tool_calls[0].function %}"
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        lambda calls: json.dumps(calls[0]).replace('"arguments"', '"parameters"'),
    ),
}
TAGS, LIST, BARE = STYLES


def plain_calls(calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


def save_model(folder, calls):
    pipeline = saved.byte_level_pipeline(
        ["<|tools|>", "<|turn|>", "[CALLS]"], ["<call>", "</call>"]
    )
    return saved.save_pipeline(folder, pipeline, chat_template=template(calls))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By style: the folder, and how calls are written."""
    return {"no tools": (None, plain_calls)} | {
        style: (save_model(tmp_path_factory.mktemp("tools"), calls), written)
        for style, (calls, written) in STYLES.items()
    }


def order_for(folder=None, **inputs):
    return processor_for(folder, max_input=2000).validate({"prompt": "Hi", "tools": TOOLS} | inputs)


def reply(order, text):
    return write(order, spelling(order, text))


every_style = pytest.mark.parametrize("style", ["no tools", *STYLES])


@every_style
def test_a_required_call_obeys_its_tool_s_schema(style, models):
    order = order_for(models[style][0], tool_choice="required")
    schemas = {t["function"]["name"]: t["function"].get("parameters", {"const": {}}) for t in TOOLS}
    called = set()
    for seed in range(24):
        text, processor = write(order, at_random(order, seed), max_tokens=3000)
        assert (text, processor.finish_reason) == ("", "tool_call")
        for call in processor.tool_calls:
            jsonschema.validate(call["arguments"], schemas[call["name"]])
            called.add(call["name"])
    assert called == schemas.keys()


@every_style
def test_auto_lets_the_model_answer_or_call(style, models):
    folder, written = models[style]
    order = order_for(folder)
    for answer in ("It is sunny <", '{"city": 1}', ""):
        text, processor = reply(order, answer)
        assert (text, processor.finish_reason, processor.tool_calls) == (answer, "eos", [])
    calls, words = ([PARIS], "") if style == BARE else ([PARIS, NOW], "Let me see. ")
    text, processor = reply(order, words + written(calls))
    assert (text, processor.finish_reason, processor.tool_calls) == (words, "tool_call", calls)


@every_style
@pytest.mark.parametrize(
    "call", [NOW | {"name": "x"}, PARIS | {"arguments": {"city": "a", "undeclared": 1}}]
)
def test_auto_holds_a_call_to_the_tools(style, call, models):
    folder, written = models[style]
    if style == BARE and call["name"] == "x":  # With no tag, it is an answer in JSON.
        assert reply(order_for(folder), written([call]))[0] == written([call])
        return
    with pytest.raises(AssertionError, match="forbids"):
        reply(order_for(folder), written([call]))


@pytest.mark.parametrize("answer", ['Like {"name": "clock"}.', '{"name": "clocks", "age": 3}'])
def test_bare_json_is_a_call_only_at_the_start_and_with_a_tool_s_name(models, answer):
    text, processor = reply(order_for(models[BARE][0]), answer)
    assert (text, processor.tool_calls) == (answer, [])


@pytest.mark.parametrize(
    "choice", ["clock", {"type": "function", "function": {"name": "clock"}}, '{"name": "clock"}']
)
def test_a_named_tool_is_called_once(choice):
    order = order_for(tool_choice=choice)
    assert all(write(order, at_random(order, n))[1].tool_calls == [NOW] for n in range(3))


def test_none_leaves_the_tools_out():
    order = order_for(tool_choice="none")
    assert (order.request.new_matcher, order.output.calls) == (None, None)
    assert list(order.request.token_ids) == ids_for(prompt="Hi")


def test_a_call_cut_short_is_not_reported_and_stops_do_not_reach_into_calls():
    order = order_for(stop_sequences=["Paris"])
    cut = oracle_for().encode(plain_calls([PARIS, NOW])[:-20])
    text, processor = transcribe(order, cut, "length")
    assert (text, processor.finish_reason, processor.tool_calls) == ("", "length", [PARIS])


def test_arguments_survive_json():
    order = order_for(
        tools=[{"name": "f", "parameters": {"properties": {"x": {"type": "number"}}}}]
    )
    _, processor = reply(
        order, plain_calls([{"name": "f", "arguments": {"x": 0}}]).replace("0", "1e999")
    )
    assert (
        json.loads(json.dumps(processor.tool_calls, allow_nan=False))[0]["arguments"]["x"] > 1e308
    )


def round_trip(call, **result_fields):
    asking = say("assistant", None, tool_calls=[call])
    return [say("user", "Weather?"), asking, say("tool", "Sunny", **result_fields)]


@pytest.mark.parametrize("style", STYLES)
def test_a_template_that_knows_tools_gets_what_transformers_gives_it(style, models):
    folder = models[style][0]
    call = {"id": "call00000", "type": "function", "function": PARIS}
    expected = chat_ids(round_trip(call, tool_call_id="call00000"), folder, tools=[WEATHER])
    from_openai = call | {"function": PARIS | {"arguments": json.dumps(PARIS["arguments"])}}
    for chat in (round_trip(from_openai, tool_call_id="call00000"), round_trip(PARIS)):
        assert ids_for(folder, messages=chat, tools=json.dumps([WEATHER])) == expected


def test_a_template_that_knows_no_tools_gets_them_in_words():
    chat = [say("system", "Be brief."), *round_trip(PARIS), say("tool", "Warm")]
    system, _, call, results, _ = text_for(messages=chat, tools=[WEATHER]).split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.dumps(WEATHER["function"]) in system
    assert call == "<|im_start|>assistant\n" + plain_calls([PARIS])
    assert results == (
        "<|im_start|>user\n<tool_response>\nSunny\n</tool_response>\n"
        "<tool_response>\nWarm\n</tool_response>\nIf this is enough, answer in words."
    )


def test_a_template_whose_calls_are_not_json_gets_the_plain_format(tmp_path):
    save_model(
        tmp_path, "{% for c in m.tool_calls %}<call>{{ c.function.name }}</call>{% endfor %}"
    )
    assert plain_calls([PARIS]) in text_for(tmp_path, messages=round_trip(PARIS), tools=[WEATHER])


def test_tools_without_a_chat_template():
    assert '"clock"' in text_for(model_folder(GPT2), prompt="Hi", tools=[CLOCK])
    assert '"clock"' in text_for(prompt_template="{system_prompt}", tools=[CLOCK])
    assert "{system_prompt}" in refusal(prompt_template="Hi", tools=[CLOCK])


def test_control_spellings_in_tools_calls_and_results_are_text(models):
    folder, end = models[TAGS][0], "<|end|>"
    tool = {"name": "f", "description": end, "parameters": {"properties": {end: BOOLEAN}}}
    chat = round_trip({"name": "f", "arguments": {end: end}}, tool_call_id=end)
    order = order_for(folder, prompt="", messages=chat, tools=[tool])
    assert order.request.token_ids.count(order.request.end_token_ids[0]) == 4
    assert text_for(folder, messages=chat, tools=[tool]).count(end) == 4 + 5


def test_tools_that_make_no_sense():
    assert "same name" in refusal(prompt="Hi", tools=[CLOCK, CLOCK])
    message = refusal(prompt="Hi", tools=[CLOCK, {"name": "f", "parameters": STRING}])
    assert message.startswith("E1501 BadConstraint: tools[1].parameters")


@pytest.mark.parametrize("key", ["input_schema", "arguments"])
def test_other_servers_names_for_parameters(key):
    flat = {key if k == "parameters" else k: v for k, v in WEATHER["function"].items()}
    for tool in (flat, {"type": "function", "function": flat}):
        assert ids_for(prompt="Hi", tools=[tool]) == ids_for(prompt="Hi", tools=[WEATHER])
        order = processor_for().validate({"prompt": "Hi", "tools": [tool]})
        assert write(order, spelling(order, plain_calls([PARIS])))[1].tool_calls == [PARIS]
