import pytest

from tests.openai.calls import CHAT, QUESTION, TEXT, WEATHER
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.entrypoints.openai.translation import translate

OTHER = {"type": "function", "function": {"name": "other"}}
ONLY_WEATHER = {
    "mode": "required",
    "tools": [{"type": "function", "function": {"name": "weather"}}],
}
ON = {"chat_template_kwargs": {"enable_thinking": True}}


def inputs_of(fields):
    return translate(CHAT, {"messages": QUESTION} | fields, 100).prompts


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"guided_json": {"type": "array"}}, {"json_schema": {"type": "array"}}),
        (
            {"guided_choice": ["a"], "repeat_penalty": 2},
            {"choices": ["a"], "repetition_penalty": 2},
        ),
        ({"structured_outputs": {"regex": "a", "json": None}}, {"regex": "a"}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"max_tokens": -1}, {}),
        ({"n_predict": 5, "random_seed": 1}, {"max_tokens": 5, "seed": 1}),
        ({"reasoning": {"effort": "low", "exclude": True}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, ON | {"max_reasoning_tokens": 9}),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            {"reasoning_effort": "none"},
        ),
        (
            {
                "tools": [OTHER, WEATHER],
                "tool_choice": {"type": "allowed_tools", "allowed_tools": ONLY_WEATHER},
            },
            {"tools": [WEATHER], "tool_choice": "required"},
        ),
    ],
)
def test_another_server_s_name_is_read_as_ours(theirs, ours):
    assert inputs_of(theirs) == [{"messages": QUESTION, "output_format": "json"} | ours]


def test_one_error_names_every_field_that_cannot_be_served():
    with pytest.raises(ApiError, match="'mirostat', 'guided_grammar', 'typical_p' are not"):
        inputs_of({"mirostat": 1, "guided_grammar": "a", "priority": 1, "typical_p": 0.5})
    with pytest.raises(ApiError, match="'9' and 990 more"):
        inputs_of(dict.fromkeys(map(str, range(1000)), 1))


def test_a_completion_with_a_suffix_has_no_template():
    request = translate(TEXT, {"prompt": ["a", ""], "suffix": "b"}, 100)
    assert request.prompts == [
        {"prompt": p, "suffix": "b", "output_format": "json"} for p in ("a", "")
    ]
