"""OpenAI's names for inputs, and lists given as JSON text."""

import json

import pytest

from tests.processing.harness import refusal
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.inputs.schema import read_inputs

LISTS = {
    "messages": [{"role": "user", "content": "a, b"}],
    "image": ["data:image/png;base64,AA==", "https://example.com/a,b.png"],
    "stop_sequences": ["a,b", "\n"],
    "stop": ["a,b", "\n"],
    "choices": ["a,b", "c"],
    "tools": [{"name": "a"}, {"name": "b"}],
    "stop_token_ids": [1, 2],
    "prompt_token_ids": [1, 2],
    "texts": ["a,b", ""],
}


def test_json_text_works_for_every_list_input():
    schemas = read_signature().inputs
    assert LISTS.keys() == {name for name in schemas if "'array'" in str(schemas[name])}
    for name, items in LISTS.items():
        for text in (json.dumps(items), json.dumps(items, indent=2)):
            assert read_inputs({name: text}) == read_inputs({name: items})


@pytest.mark.parametrize(
    ("text", "stops"),
    [("[]", ["[]"]), ("[1,2]", ["[1", "2]"]), ('["', ['["']), ("[INST],</s>", ["[INST]", "</s>"])],
)
def test_other_text_with_brackets_is_still_stops(text, stops):
    assert read_inputs({"stop_sequences": text}).stop_sequences == stops


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"stop": "a", "stop_sequences": "b"}, "stop_sequences and its alias stop disagree"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "E1102"),
        ({"max_completion_tokens": 0}, "max_completion_tokens should be greater"),
        ({"response_format": {"type": "yaml"}}, "response_format should be an object whose"),
        ({"response_format": {"type": "json_schema"}}, "response_format should have its schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "response_format should have its schema",
        ),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "cannot be used together"),
        ({"n": 2}, "n above 1 needs the output_format"),
        ({"n": 17, "output_format": "json"}, "n should be less than or equal to 16"),
        ({"output_format": "xml"}, "output_format should be"),
        ({"logit_bias": {"the": 1}}, "logit_bias should have token ids"),
        ({"logit_bias": {"-1": 1}}, "logit_bias should have token ids"),
        ({"logit_bias": {"1": 101}}, "logit_bias[1] should be less than or equal to 100"),
        ({"logit_bias": {"49152": 1}}, "logit_bias holds a token id past this model's last"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
        ({"prompt_token_ids": [1]}, "prompt and prompt_token_ids cannot be used together"),
        ({"prompt": "", "prompt_token_ids": [1, -1]}, "prompt_token_ids[1] should be greater"),
        ({"prompt": "", "prompt_token_ids": [2**40]}, "past this model's last, 49151"),
        ({"prompt": "", "prompt_token_ids": []}, "E1001"),
        ({"continue_final_message": True}, "continue_final_message needs messages"),
    ],
)
def test_a_bad_value_is_named(inputs, complaint):
    assert complaint in refusal(**{"prompt": "Hi"} | inputs)


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_anthropics_tool_choice(spell):
    def read(**choice):
        inputs = read_inputs({"tool_choice": spell(choice)})
        return getattr(inputs.tool_choice, "name", inputs.tool_choice), inputs.parallel_tool_calls

    assert [read(type=kind)[0] for kind in ("auto", "any", "none")] == ["auto", "required", "none"]
    assert read(type="any", disable_parallel_tool_use=False) == ("required", True)
    assert read(type="tool", name="add", disable_parallel_tool_use=True) == ("add", False)
