"""Every text of a request reaches the prompt, under templates with the habits of real ones."""

import json
from datetime import date

import pytest

from benchmarks.prompt_text import chat as request_for
from benchmarks.prompt_text import faults
from benchmarks.round_trip import processor_of, tokenizer_for
from tests.chat.formats import CALLING, HARMONY, Model, chat, model
from tests.grammar.schemas import Person, Team
from tests.processing.harness import refusal, say
from tokenmill.chat import prompt_format, template

CALL = "<tool_call>{{ f | tojson }}</tool_call>"
FIELDS = (
    "{% macro fields(schema) %}{% for key, node in (schema.properties or {}).items() "
    "if key not in ('type', 'description') %}{{ key }}: {{ node.type or 'any' }} "
    "{{ node.enum | join('|') if node.enum }}"
    "{{ ' = ' + node.default if node.enum and node.default is defined }}"
    "{{ fields(node) }} // {{ node.description }}\n{% endfor %}{% endmacro %}"
)
HABITS = {
    "reads only a user's parts": chat(CALL).replace(
        "{{ m.content }}",
        "{% if m.role == 'user' and m.content is not string %}"
        "{{ m.content | map(attribute='text') | join }}{% else %}{{ m.content }}{% endif %}",
    ),
    "rewrites schemas": FIELDS
    + chat(
        CALL,
        tools="{% for t in tools %}{{ t.function.name }} // {{ t.function.description }}\n"
        "{{ fields(t.function.parameters) }}{% endfor %}",
    ),
    "demands a question": "{% set ns = namespace(asked=false) %}{% for m in messages "
    "if m.role == 'user' and not (m.content | string).startswith('<tool_response>') %}"
    "{% set ns.asked = true %}{% endfor %}{{ raise_exception('Ask') if not ns.asked }}"
    + CALLING["Qwen 3.5"],
    "takes the first turn for a question": "{% if tools %}<|turn|>user:{{ tools }}"
    "{{ messages[0].content }}<|im_end|>{% set messages = messages[1:] %}{% set tools = none %}"
    "{% endif %}" + CALLING["Llama 3"],
    "prints tools at the last question": CALLING["new Mistral"]
    .replace("{% if tools %}", "{% for m in messages if tools and m == messages[-1] %}")
    .replace("{% endif %}", "{% endfor %}", 1),
    "prints tools at each system turn": "{% for m in messages[1:] if m.role == 'system' %}"
    "{{ tools or '' }}{% endfor %}" + chat(CALL),
    "prints schemas that it can read": chat(
        CALL,
        tools="{% for t in tools %}{% set f = t.function %}{{ f.name + f.description }}"
        "{% for node in f.parameters.properties.values() %}{{ '' + node.type | default('') }}"
        "{% endfor %}{{ f.parameters if f.parameters.properties }}{% endfor %}",
    ),
    "demands a field for the thinking": chat(
        CALL, before="{{ raise_exception('Think') if m.reasoning_content is undefined }}"
    ),
    "gathers the system turns": "{% for m in messages if m.role == 'system' %}{{ m.content }}"
    "{% endfor %}" + chat(CALL).replace("m in messages", "m in messages if m.role != 'system'"),
    "drops words beside a call": HARMONY,
    "has other names for its variables": "{{ datetime + functions }}"
    + chat(CALL).partition("{% endif %}")[2],
}


def failures(source):
    return {label: fault for label, fault in faults(source).items() if fault}


@pytest.mark.parametrize("habit", HABITS)
def test_every_text_is_shown_once(habit):
    assert failures(HABITS[habit]) == {}


def test_the_check_finds_what_a_template_loses_when_nothing_is_reshaped(monkeypatch):
    monkeypatch.setattr(prompt_format, "reshaped", lambda turns, *_: turns)
    monkeypatch.setattr(prompt_format, "shown_whole", lambda definition, *_: definition)
    found = failures(
        FIELDS
        + HABITS["reads only a user's parts"].replace(
            "{{ tools | tojson }}",
            "{% for t in tools %}{{ t.function.description }}{{ fields(t.function.parameters) }}"
            "{{ t.function.name }}{% endfor %}",
        )
    )
    assert found["uct in parts"].startswith("a repr")
    assert found["tool: $ref"].endswith("shows 0 times")
    assert "TypeError" in found["tool: integer enum"]


@pytest.mark.parametrize("habit", ["gathers the system turns", "demands a question"])
def test_a_late_system_turn_leaves_the_prompt_s_start_as_it_was(habit):
    speaker, messages, prompts = Model(HABITS[habit]), [say("system", "Be brief.")], []
    for turn in range(3):
        messages += [say("user", f"Question {turn}"), say("system", f"Reminder {turn}")]
        prompts.append(speaker.prompt(messages=messages).partition(f"Reminder {turn}")[0])
        messages.append(say("assistant", f"Answer {turn}"))
    assert prompts[2].startswith(prompts[1]) and prompts[1].startswith(prompts[0])
    assert prompts[2].count("Question") == 3


def test_a_text_that_no_reshaping_shows_is_refused_by_name():
    processor = Model("{{ messages[0].content[:3] }}").processor
    assert "does not print messages[0]" in refusal(processor, messages=[say("user", "Hello")])


def test_a_rewritten_schema_has_pydantic_s_fields_in_place():
    tools = [{"name": "hire", "parameters": Team.model_json_schema()}]
    prompt = Model(HABITS["rewrites schemas"]).prompt(tools=tools)
    for shown in ("lead: object", "colour: string red|green", "nickname: string", '"maxItems": 2'):
        assert shown in prompt
    assert "any" not in prompt


def test_references_that_double_at_each_level_do_not_double_the_prompt():
    twice = {
        str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}}
        for n in range(40)
    }
    schema = {"$ref": "#/$defs/0", "$defs": twice | {"40": {"type": "boolean"}}}
    shown = prompt_format.shown_whole(
        {"function": {"name": "f", "parameters": schema}}, template.ChatTemplate("", {}), str
    )
    assert len(json.dumps(shown)) < 100_000


def test_a_template_has_a_time_budget(monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.2)
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages %}"
    speaker = Model(cubic + "{% endfor %}" * 3 + chat())
    assert "more than 0.2 s" in refusal(speaker.processor, **request_for("ua" * 2000, False, False))
    assert speaker.prompt().startswith("<|turn|>user:Hi")


def test_a_template_may_change_its_copy_of_the_request():
    speaker = Model("{% set _ = notes.append(1) %}{{ notes }}{{ messages.pop().content }}")
    assert speaker.prompt(chat_template_kwargs={"notes": []}) == "[1]Hi"


def test_the_date_can_be_fixed():
    tokenizer = tokenizer_for(chat(prompt="{{ strftime_now('%d %b %Y %H:%M') }}"))
    tokenizer.template_date = date(2026, 1, 31)
    token_ids = processor_of(tokenizer).validate({"prompt": "Hi"}).request.token_ids
    assert tokenizer.decode(token_ids).endswith("31 Jan 2026 00:00")


def test_the_model_is_told_the_answer_s_schema():
    speaker, plain, described = model("Hermes"), {"type": "array"}, Person.model_json_schema()
    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": plain}}
    assert json.dumps(plain) in speaker.prompt(response_format=wrapped)
    assert json.dumps(described) in speaker.prompt(json_schema=described, system_prompt="Be brief.")
    for idle in ({"json_schema": plain}, {"response_format": {"type": "json_object"}}):
        assert speaker.prompt(**idle) == speaker.prompt()
