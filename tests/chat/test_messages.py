"""Messages and tools as people write them, under templates that are particular."""

import pytest

from tests.chat.formats import CALLING, Model
from tests.processing.harness import ids_for, oracle_for, refusal, say, text_for
from tests.support import tokenizers as saved
from tokenmill.inputs.messages import Message
from tokenmill.media.inline import decode_data_url

TURN = "[{{ m.role }}:{{ m.content }}]"
ALTERNATES = (
    "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('Alternate') if (m.role == 'user') != loop.index0 is even }}{% endfor %}"
)
TEMPLATES = {
    "prints all": "{% for m in messages %}" + TURN + "{% endfor %}",
    "skips system": "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}",
    "refuses system": "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' }}"
    + TURN
    + "{% endfor %}",
    "first system": "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
    + TURN
    + "{% endif %}{% endfor %}",
    "system before a last user": "{% for m in messages %}"
    "{% if m.role != 'system' or messages[-1].role == 'user' %}" + TURN + "{% endif %}{% endfor %}",
}
TEMPLATES["alternates"] = ALTERNATES + TEMPLATES["first system"]
ROLES = {"s": "system", "u": "user", "a": "assistant"}


@pytest.mark.parametrize(
    ("template", "roles", "expected"),
    [
        ("prints all", "ssuusa", "[system:0][system:1][user:2][user:3][system:4][assistant:5]"),
        ("skips system", "su", "[user:0+1]"),
        ("skips system", "s", "[user:0]"),
        ("refuses system", "suauu", "[user:0+1][assistant:2][user:3][user:4]"),
        ("first system", "ssu", "[system:0+1][user:2]"),
        ("first system", "suasu", "[system:0][user:1][assistant:2][user:3+4]"),
        ("first system", "us", "[user:0+1]"),
        ("system before a last user", "su", "[system:0][user:1]"),
        ("system before a last user", "sua", "[user:0+1][assistant:2]"),
        ("alternates", "uuaau", "[user:0+1][assistant:2+3][user:4]"),
        ("alternates", "sau", "[system:0][user:][assistant:1][user:2]"),
    ],
)
def test_what_a_template_would_lose_or_refuse_joins_another_turn(template, roles, expected):
    messages = [say(ROLES[role], str(index)) for index, role in enumerate(roles)]
    assert Model(TEMPLATES[template]).prompt(messages=messages) == expected.replace("+", "\n\n")


def test_a_user_may_speak_after_a_result_where_the_template_wants_an_answer_first():
    strict = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('No') if not m.content or (m.role == 'user') != loop.index0 is even }}"
        "{% endfor %}"
    )
    calling = say("assistant", None, tool_calls=[{"name": "f"}])
    messages = [say("user", "Q"), calling, say("tool", "R"), say("user", "Stop")]
    prompt = Model(strict + CALLING["new Mistral"]).prompt(messages=messages)
    assert "tool:R<|im_end|><|turn|>assistant: <|im_end|><|turn|>user:Stop" in prompt


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (say("assistant", None), say("assistant", "")),
        (say("tool", None), say("tool", "")),
        (say("assistant", [{"type": "refusal", "refusal": "No"}]), say("assistant", "No")),
        (say("assistant", None, refusal="No"), say("assistant", "No")),
        (say("function", "a", name="f"), say("tool", "a")),
        (
            say("assistant", None, function_call={"name": "f", "arguments": '{"a": 1}'}),
            say("assistant", "", tool_calls=[{"name": "f", "arguments": {"a": 1}}]),
        ),
        (
            say("assistant", "", tool_calls=[{"type": "tool_use", "name": "f", "input": {"a": 1}}]),
            say("assistant", "", tool_calls=[{"name": "f", "arguments": {"a": 1}}]),
        ),
    ],
)
def test_other_spellings_of_a_turn(sent, meant):
    assert ids_for(messages=[say("user", "Q"), sent]) == ids_for(messages=[say("user", "Q"), meant])


def test_ollama_s_images_come_before_the_text():
    message = Message.model_validate(say("user", "a", images=["/9j/4AAQ", "https://a.test/b"]))
    assert message.image_urls == ["data:;base64,/9j/4AAQ", "https://a.test/b"]
    assert b"".join(decode_data_url(message.image_urls[0])).startswith(b"\xff\xd8")
    assert [part.is_image for part in message.content] == [True, True, False]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (say("user", "a", audio={"id": "b"}), "has audio"),
        (say("user", "a", parts=[{"text": "b"}]), "has parts"),
        (say("user", "a", images="b"), "list of strings"),
        (say("user", [{"text": "a", "image_url": "b"}]), "both text and image_url"),
    ],
)
def test_no_content_is_dropped_in_silence(message, words):
    assert words in refusal(messages=[message])


SCHEMA = {
    "type": "object",
    "properties": {"type": {"type": "array", "items": {"type": "string"}, "maxItems": 2}},
}
GEMINI = {
    "type": "OBJECT",
    "properties": {"type": {"type": "ARRAY", "items": {"type": "STRING"}, "max_items": "2"}},
    "propertyOrdering": ["type"],
}


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "f", "inputSchema": SCHEMA},
        {"type": "custom", "name": "f", "input_schema": SCHEMA},
        {"type": "function", "name": "f", "parameters": SCHEMA},
        {"name": "f", "parameters": None, "parametersJsonSchema": SCHEMA},
        {"functionDeclarations": [{"name": "f", "parameters": GEMINI}]},
        {"toolSpec": {"name": "f", "inputSchema": {"json": SCHEMA}}},
    ],
)
def test_the_big_apis_spellings_of_a_tool(tool):
    openai = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    assert text_for(prompt="Hi", tools=[tool]) == text_for(prompt="Hi", tools=[openai])


def test_a_schema_under_an_unknown_key_is_refused_by_name():
    for key, value in (("args_schema", SCHEMA), ("properties", SCHEMA["properties"])):
        for tool in ({"name": "f", key: value}, {"function": {"name": "f"}, key: value}):
            assert f"schema under '{key}'" in refusal(prompt="Hi", tools=[tool])
    assert ids_for(prompt="Hi", tools=[{"name": "f", "outputSchema": SCHEMA}])


@pytest.mark.parametrize("begun", ["The answer", "The answer ", "a\n", "Q"])
@pytest.mark.parametrize("printed", ["m.content", "m.content | trim"])
def test_a_message_is_continued_as_in_transformers(begun, printed, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ " + printed + " }}<|end|>{% endfor %}"
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(), chat_template=template)
    messages = [say("user", "Q"), say("assistant", begun)]
    expected = oracle_for(tmp_path).apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    assert ids_for(tmp_path, messages=messages, continue_final_message=True) == expected


def test_only_an_assistant_s_text_is_continued():
    calling = say("assistant", "a", tool_calls=[{"name": "f"}])
    for messages in ([say("user", "Q")], [say("user", "Q"), calling]):
        assert "assistant's text" in refusal(messages=messages, continue_final_message=True)
    inputs = {"messages": [say("user", "Q"), say("assistant", "a")], "continue_final_message": True}
    assert "does not print" in refusal(Model("{{ messages[0].content }}").processor, **inputs)
