"""Calls in each model's own format: what the grammar allows, and what the parser makes of it."""

import json
import random
import re

import jsonschema
import pytest

from benchmarks.parser_fuzz import Fuzzer
from benchmarks.round_trip import MismatchError, readings, require_allowed, round_trip
from tests.chat.formats import CALLING, EACH, HARMONY, Model, chat, joined, model
from tests.processing.harness import allowed_ids, refusal, say, transcribe
from tokenmill.errors import RequestError

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TIME = {
    "name": "time",
    "description": "The time",
    "parameters": {"properties": {"at": STRING, "zone": STRING}, "required": ["zone"]},
}
UTC = {"name": "time", "arguments": {"zone": "UTC"}}
UTC_JSON = '{"zone": "UTC"}'


def tool(**properties):
    return [{"name": "f", "parameters": {"properties": properties}}]


def answer(name, text, **inputs):
    """What a model that writes `text` has answered, however the text is cut."""
    validated = model(name).ask(**{"tools": [TIME]} | inputs)
    token_ids = model(name).tokenizer.encode(text)
    require_allowed(validated, token_ids)
    first, *others = readings(validated.output, token_ids)
    assert all(other == first for other in others)
    return first


def qwen(**values):
    pairs = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"</think>\n\n<tool_call>\n<function=f>\n{''.join(pairs)}</function>\n</tool_call>"


def hermes(arguments, name="time"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("name", CALLING)
def test_what_the_template_prints_is_allowed_and_read_back(name):
    assert round_trip(CALLING[name])


@pytest.mark.parametrize("name", CALLING)
def test_random_turns_read_the_same_however_they_are_cut(name):
    assert sum(map(Fuzzer(CALLING[name]).turn, range(16)))


def test_a_variant_of_gpt_oss_s_format_keeps_its_own_spelling():
    assert round_trip(HARMONY.replace("commentary json", "commentary <|constrain|> json"))


def test_a_line_break_before_the_end_of_the_turn_forces_no_further_call():
    assert round_trip(CALLING["Hermes"].replace("<|im_end|>", "{{ '\\n' }}<|im_end|>"))


def test_a_format_that_cannot_be_read_is_not_taught_beside_the_plain_one():
    call = f"<tool_call>{{{{ f.name }}}}{EACH}<{{{{ k }}}}>{{{{ v }}}}</{{{{ k }}}}>{{% endfor %}}"
    prompt = Model(chat(call, tools="XML after <tool_call>: {{ tools }}")).prompt(tools=[TIME])
    assert "To call one, reply" in prompt
    assert "XML" not in prompt


def test_kimi_has_its_own_format_though_its_template_names_a_function_only_by_the_id():
    source = chat("<|begin|>{{ c.id }}<|with|>{{ f.arguments | tojson }}<|end|>", "<|a|>@<|z|>")
    kimi = Model(source.replace("{{ m.content }}", "{{ m.tool_call_id }} {{ m.content }}"))
    messages = [say("user", "Hi")]
    for ids in (["x", "y"], ["x"]):
        calls = [{"id": e, "function": {"name": "time", "arguments": UTC_JSON}} for e in ids]
        messages.append(say("assistant", "") | {"tool_calls": calls})
        messages += [say("tool", "Noon") | {"tool_call_id": e} for e in reversed(ids)]
    prompt = kimi.prompt(messages=messages, tools=[TIME])
    assert "To call one" not in prompt
    assert re.findall(r"functions\.time:(\d)", prompt) == list("011022")

    validated = kimi.ask(tools=[TIME])
    call = f"<|begin|>functions.time:12<|with|>{UTC_JSON}<|end|>"
    token_ids = kimi.tokenizer.encode(f"<|a|>{call}{call}<|z|>")
    require_allowed(validated, token_ids)
    assert all(each["calls"] == [UTC, UTC] for each in readings(validated.output, token_ids))


@pytest.mark.parametrize("tag", ["", "<|tool_list_start|>"])
def test_lfm2_has_its_own_format_though_its_template_prints_no_calls(tag):
    tools = f"List of tools: {tag}{{{{ tools | tojson }}}}"
    lfm = Model(chat(tools=tools) + "{# <|tool_call_start|><|tool_call_end|> #}")
    both = {"name": "time", "arguments": {"zone": "UTC", "at": "12"}}
    text = '<|tool_call_start|>[time(zone="UTC"), time(zone="UTC", at="12")]<|tool_call_end|>'
    calling = say("assistant", "") | {"tool_calls": [{"function": each} for each in (UTC, both)]}
    messages = [say("user", "Hi"), calling, say("tool", "Noon"), say("tool", "One")]
    validated, token_ids = lfm.ask(messages=messages, tools=[TIME]), lfm.tokenizer.encode(text)
    assert f"assistant:{text}<|im_end|><|turn|>tool:Noon" in lfm.prompt(messages=messages)
    assert token_ids[0] in validated.request.token_ids
    require_allowed(validated, token_ids)
    assert all(each["calls"] == [UTC, both] for each in readings(validated.output, token_ids))


def test_tags_may_be_text():
    assert round_trip(CALLING["Qwen 3.5"], has_tag_tokens=False) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Llama 3", f'<|python_tag|>{{"name": "time", "parameters": {UTC_JSON}}}'),
        ("Llama 3", f'\n{{"type": "function", "name": "time", "parameters": {UTC_JSON}}}'),
        ("Llama 4", f'{{"name": "time", "parameters": {UTC_JSON}}}'),
        ("Llama 4", f'<|python_start|>{{"name": "time", "parameters": {UTC_JSON}}}<|python_end|>'),
        ("old Mistral", f"[TOOL_CALLS][{json.dumps(UTC)}]"),
        ("new Mistral", f"[TOOL_CALLS]time[ARGS]{UTC_JSON}"),
        ("Granite", f"<|tool_call|>[{json.dumps(UTC)}]"),
        ("Granite", f"<tool_call>[{json.dumps(UTC)}]"),
        ("no tools printed", f"<|f|>time<|sep|>{UTC_JSON}"),
        (
            "gpt-oss",
            f"<|channel|>commentary to=functions.time <|constrain|>json<|message|>{UTC_JSON}",
        ),
        ("gpt-oss", f"<|channel|>analysis to=functions.time<|message|>{UTC_JSON}"),
    ],
)
def test_what_models_write_besides(name, text):
    assert answer(name, text) == {"reasoning": "", "content": "", "calls": [UTC]}


@pytest.mark.parametrize(
    "header", [" to=functions.time", "<|channel|>commentary to=functions.time"]
)
def test_gpt_oss_may_think_and_speak_before_a_call(header):
    text = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{header}<|message|>{UTC_JSON}"
    )
    assert answer("gpt-oss", text) == {"reasoning": "Hm", "content": "Wait.", "calls": [UTC]}


def test_arguments_come_in_any_order_once_each_and_with_the_required():
    for arguments in ({"zone": "a", "at": "b"}, {"at": "b", "zone": "a"}):
        [call] = answer("Hermes", hermes(json.dumps(arguments)))["calls"]
        assert list(call["arguments"].items()) == list(arguments.items())
    for arguments in ('{"at": "b"}', '{"zone": "a", "zone": "a"}', '{"zone": "a", "x": 1}'):
        with pytest.raises(MismatchError, match="forbids"):
            answer("Hermes", hermes(arguments))


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "true", "true"),
        (STRING, "\n a \n", "\n a \n"),
        (STRING, "", ""),
        (INTEGER, "7", 7),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [STRING, INTEGER]}, "7", 7),
        ({"anyOf": [STRING, INTEGER]}, "007", "007"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({}, "NaN", "NaN"),
        ({}, "[1]", [1]),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
    ],
)
def test_a_bare_value_s_type_comes_from_the_schema(schema, written, value):
    [call] = answer("Qwen 3.5", qwen(x=written), tools=tool(x=schema))["calls"]
    assert json.dumps(call["arguments"]) == json.dumps({"x": value})


@pytest.mark.parametrize(
    "text",
    [
        "a </parameter> b",
        "</parameter>",
        "a\n</parameter>\nb\n</parameter>",
        "<a>\n  <parameter>b</parameter>\n</a>",
        "<parameter>\nb\n</parameter>\n<parameter>\nc\n</parameter>\n</a>",
    ],
)
def test_a_bare_string_may_hold_its_closing_tag(text):
    tools = tool(x=STRING, y={})
    [call] = answer("Qwen 3.5", qwen(x=text, y=text), tools=tools)["calls"]
    assert call["arguments"] == {"x": text, "y": text}
    text = text.replace("parameter", "arg_value") + "."
    written = f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert answer("GLM", written, tools=tools)["calls"][0]["arguments"] == {"x": text}


def test_a_key_that_the_tool_lacks_is_not_taken_for_more_of_a_string():
    with pytest.raises(MismatchError, match=r"forbids '<?param"):
        answer("Qwen 3.5", qwen(x="a", y="b"), tools=tool(x=STRING))


@pytest.mark.parametrize(
    ("written", "value"),
    [("'it's'", "it's"), (r"'f(\'a\')\n\d'", "f('a')\n\\d"), ("'a''", "a'"), ('"\'"', "'")],
)
def test_python_s_strings(written, value):
    read = answer("Python's quotes", f"<|list|>[f(x={written})]<|list_end|>", tools=tool(x={}))
    assert read["calls"][0]["arguments"] == {"x": value}


F = "<function=f>\n<parameter=x>\n7\n</parameter>\n</function>"
WRAPPED, SEVEN = f"<tool_call>\n{F}\n</tool_call>", {"name": "f", "arguments": {"x": 7}}


@pytest.mark.parametrize("text", [F, f"{F}\n</tool_call>", f"{F}\n{F}", f"{F}\n{WRAPPED}"])
def test_the_tag_around_a_call_may_be_missing(text):
    read = answer("Qwen 3.5", f"</think>\n\nWait. {text}", tools=tool(x=INTEGER))
    assert (read["content"], read["calls"]) == ("Wait. ", [SEVEN] * text.count(F))


@pytest.mark.parametrize(
    ("text", "num_calls"),
    [
        (f"So: {WRAPPED}", 1),
        (f"So: {WRAPPED}\n</think>\n\n", 1),
        (f"{WRAPPED} No, twice: {WRAPPED}\n{WRAPPED}</think>", 2),
        (f"{WRAPPED}</think>\n\n{WRAPPED}", 1),
        (f"{WRAPPED}</think>\n\nNo need.", 0),
        (f"{WRAPPED} or not</think>", 0),
        (f"{WRAPPED.replace('=f', '=g')}</think>", 0),
        (f"{WRAPPED.replace('7', ']')}</think>", 0),
    ],
)
def test_calls_in_the_thinking_count_if_the_model_ends_with_them(text, num_calls):
    assert answer("Qwen 3.5", text, tools=tool(x=INTEGER))["calls"] == [SEVEN] * num_calls


def test_a_call_in_thinking_that_a_limit_cut_is_a_draft():
    speaker = model("Qwen 3.5")
    assert not speaker.read(speaker.ask(tools=tool(x=INTEGER)), WRAPPED, "length")[1].tool_calls


def test_a_constant_that_looks_like_a_reference_is_kept():
    tools, value = tool(x={"const": {"$ref": "#/$defs/a"}}), {"$ref": "#/$defs/a"}
    [call] = answer("Qwen 3.5", qwen(x=json.dumps(value)), tools=tools)["calls"]
    assert call["arguments"] == {"x": value}


def test_a_recipient_inside_gpt_oss_s_answer_is_text():
    read = answer("gpt-oss", "<|channel|>final<|message|> to=functions.time json<|message|>{}")
    assert (read["content"], read["calls"]) == (" to=functions.time json<|message|>{}", [])


def test_values_past_python_s_limits():
    speaker = model("Hermes")
    validated = speaker.ask(tools=tool(x={}))
    [call] = speaker.read(validated, hermes(f'{{"x": {"7" * 5000}}}', "f"))[1].tool_calls
    assert json.loads(json.dumps(call))["arguments"]["x"] > 1e308
    with pytest.raises(RequestError, match=r"E1502.*too deeply"):
        speaker.read(validated, hermes(f'{{"x": {"[" * 5000}{"]" * 5000}}}', "f"))


_NODE = {
    "type": "object",
    "properties": {"n": INTEGER, "next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}},
    "required": ["n"],
    "additionalProperties": False,
}
_HARD = {
    "choice": {"enum": ["a", "ab", 3, None]},
    "short": {"type": "string", "minLength": 1, "maxLength": 3},
    "code": {"type": "string", "pattern": "^[A-Z]{2}(-\\d|/)$"},
    "day": {"type": "string", "format": "date"},
    "small": {"type": "integer", "minimum": 1, "maximum": 20},
    "pair": {
        "type": "array",
        "items": {"$ref": "#/properties/small"},
        "minItems": 2,
        "maxItems": 3,
    },
    "node": {"allOf": [{"$ref": "#/$defs/Node"}]},
    "never": False,
}
HARD = {
    "type": "object",
    "properties": _HARD,
    "required": ["code", "pair"],
    "$defs": {"Node": _NODE},
}


def write_at_random(validated, seed):
    """Prefers short tokens that close something, so that the output ends."""
    draw, spelling = random.Random(seed), validated.output.token_bytes
    matcher, token_ids = validated.request.new_matcher(), []
    while not matcher.is_complete() and len(token_ids) < 1000:
        allowed = allowed_ids(matcher).tolist()
        closing = [i for i in allowed if spelling[i] in (b'"', b"}", b":", b">", b"<", b"=")]
        token_ids.append(draw.choice(closing if closing and draw.random() < 0.3 else allowed))
        if token_ids[-1] in validated.request.end_token_ids:
            break
        matcher.accept(token_ids[-1])
    return transcribe(validated, token_ids)[1]


@pytest.mark.parametrize(
    "name", ["Llama 3", "GLM", "typed tags", "Gemma 4", "Python's quotes", "indented"]
)
def test_whatever_the_grammar_allows_is_read_as_a_call_that_fits_the_schema(name):
    validated = model(name).ask(tools=[{"name": "f", "parameters": HARD}], tool_choice="f")
    seen = set()
    for seed in range(15):
        [call] = write_at_random(validated, seed).tool_calls
        jsonschema.validate(call["arguments"], HARD, format_checker=jsonschema.FormatChecker())
        seen |= call["arguments"].keys()
    assert seen == _HARD.keys() - {"never"}


def test_undeclared_arguments_are_held_to_their_own_schema():
    schema = {"properties": {"a": STRING, "b": STRING}, "additionalProperties": INTEGER}
    tools, arguments = [{"name": "f", "parameters": schema}], {"ab": 1, "a": "2"}
    for name, written in (("Qwen 3.5", qwen), ("Hermes", lambda **a: hermes(json.dumps(a), "f"))):
        assert answer(name, written(**arguments), tools=tools)["calls"][0]["arguments"] == arguments
        with pytest.raises(MismatchError, match="forbids"):
            answer(name, written(ab="c"), tools=tools)
    with pytest.raises(MismatchError, match="forbids"):
        answer("Hermes", hermes('{"a": 1}', "f"), tools=tools)


def test_what_a_bare_string_cannot_be_held_to_is_named():
    tools = tool(a=STRING | {"format": "ipv4"}, b={"pattern": "^a|b"})
    assert not model("Hermes").ask(tools=tools).schemas.unenforced
    assert list(model("Qwen 3.5").ask(tools=tools).schemas.unenforced) == [
        "f#/properties/a/format",
        "f#/properties/b/pattern",
    ]


@pytest.mark.parametrize("name", ["Hermes", "Gemma 4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"$ref": "#/nowhere"}, "b": STRING}},
        {"properties": {"a": {"anyOf": 3}, "b": STRING}},
        {"properties": {"a": False, "b": STRING}, "required": ["a"]},
        {"properties": {"a": {"type": "text"}, "b": STRING}},
    ],
)
def test_a_broken_schema_is_the_caller_s_error(name, schema):
    tools = [{"name": "f", "parameters": schema}]
    assert refusal(model(name).processor, prompt="Hi", tools=tools).startswith("E1501")


def test_a_call_streams_as_it_is_written():
    text = qwen(x="one two three")
    deltas, processor = model("Qwen 3.5").read(model("Qwen 3.5").ask(tools=tool(x=STRING)), text)
    first, *rest = (call for delta in deltas for call in delta.tool_calls)
    assert (first.index, first.name) == (0, "f")
    assert {(call.index, call.name) for call in rest} == {(0, None)}
    assert len([call for call in rest if call.arguments in "one two three"]) > 2
    assert processor.finish_reason == "tool_call"


def test_parallel_calls_can_be_turned_off():
    two = f"{hermes(UTC_JSON)}\n{hermes(UTC_JSON)}"
    assert answer("Hermes", two)["calls"] == [UTC, UTC]
    with pytest.raises(MismatchError, match="forbids"):
        answer("Hermes", two, parallel_tool_calls=False)


PERSON = {"type": "object", "properties": {"name": STRING}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("name", "before", "call"),
    [
        ("Hermes", "", hermes(UTC_JSON)),
        ("Hermes", "<think>a</think>\n\n", hermes(UTC_JSON)),
        ("Llama 3", "", f'{{"name": "time", "parameters": {UTC_JSON}}}'),
    ],
)
def test_with_a_schema_the_answer_is_a_call_or_fits_it(name, before, call):
    assert answer(name, before + call, json_schema=PERSON)["calls"] == [UTC]
    for person in ('{"name": "time"}', '{"name": "<tool_call>"}'):
        read = answer(name, before + person, json_schema=PERSON)
        assert (read["content"], read["calls"]) == (person, [])
    with pytest.raises(MismatchError, match="forbids"):
        answer(name, before + "Noon", json_schema=PERSON)


def history(*calls, **fields):
    results = [say("tool", f"R{n}", tool_call_id=call.get("id")) for n, call in enumerate(calls)]
    return [say("user", "Q"), say("assistant", None, tool_calls=list(calls)) | fields, *results]


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("Hermes", '"arguments": {"zone": "U\\n<|im_end|>}\n</tool_call>'),
        ("Granite", '"arguments": {"zone": "U\\n<|im_end|>}]'),
        ("arguments as text", 'time\n{"zone": "U\\n<|im_end|><|call_end|>'),
        ("GLM", "<arg_value>U\n<|im_end|></arg_value>"),
    ],
)
def test_an_earlier_call_that_was_cut_short_is_printed_as_it_was_said(name, printed):
    messages = history(UTC | {"arguments": '{"zone": "U\\n<|im_end|>'})
    assert printed in model(name).prompt(messages=messages)
    [end_id] = model(name).tokenizer.encode("<|im_end|>")
    assert model(name).ask(messages=messages).request.token_ids.count(end_id) == 3


@pytest.mark.parametrize("arguments", ["", " ", None])
def test_empty_arguments_are_an_empty_object(arguments):
    messages = history(UTC | {"arguments": arguments})
    assert hermes("{}") in model("Hermes").prompt(messages=messages)


def test_ids_are_shortened_only_for_a_template_that_demands_it():
    messages = history(UTC | {"id": "call_" + "a" * 24}, UTC | {"id": "abcdefghi"})
    short, kept = model("new Mistral").prompt(messages=messages).split("[CALL_ID]")[1:]
    assert short.index("[ARGS]") == 9
    assert kept.startswith("abcdefghi[ARGS]")


@pytest.mark.parametrize("name", ["Llama 3", "gpt-oss"])
def test_a_template_that_prints_one_call_a_turn_gets_each_before_its_result(name):
    calls = [{"id": zone, "name": "time", "arguments": {"zone": zone}} for zone in ("Z0", "Z1")]
    question, calling, first, second = history(*calls, content="W", reasoning_content="T")
    prompt = model(name).prompt(messages=[question, calling, second, first])
    places = [prompt.index(text) for text in ("W", "Z1", "R1", "Z0", "R0")]
    assert places == sorted(places)


def test_granite_s_calls_are_written_with_its_token():
    prompt = model("Granite").ask(messages=history(UTC, UTC), tools=[TIME]).request.token_ids
    written = model("Granite").tokenizer.encode(f"<|tool_call|>{json.dumps([UTC, UTC])}")
    assert prompt.count(written[0]) == 2
    assert str(written)[1:-1] in str(prompt)


def test_a_template_that_prints_only_calls_has_the_tools_described_in_its_format():
    prompt = model("no tools printed").prompt(tools=[TIME])
    assert json.dumps(TIME) in prompt
    assert "<|f|>the function's name<|sep|>{" in prompt


def test_a_tool_needs_no_description_for_a_template_that_does():
    assert " f: " in model("gpt-oss").prompt(tools=[{"name": "f"}])


def test_the_plain_output_has_the_words_and_not_the_calls():
    validated = model("Hermes").ask(tools=[TIME])
    deltas, _ = model("Hermes").read(validated, "<think>a</think>\n\nWait. " + hermes(UTC_JSON))
    assert joined(deltas, "text", "content") == ("<think>a</think>\n\nWait. ", "Wait. ")
