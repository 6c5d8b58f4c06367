"""Prompts, chats and raw templates, against transformers."""

import json

import pytest

from tests.processing.harness import (
    GPT2,
    chat_ids,
    ids_for,
    oracle_for,
    processor_for,
    refusal,
    say,
    text_for,
)
from tests.support import tokenizers as saved
from tests.support.hub import model_folder

IM_END = 2

ALTERNATING = """{{ bos_token }}
{%- for m in messages %}
  {%- if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}
  {%- if (m.role == 'user') != (loop.index0 is even) %}
    {{- raise_exception('Roles must alternate') }}
  {%- endif %}
  {%- if m.content in ('rude', 'a private matter') %}
    {{- raise_exception('Not ' ~ m.content) }}
  {%- endif %}
  {%- if m.content == 'crash' %}{{ m.missing.field }}{% endif %}
  {%- if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]
  {%- else %}{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}
{%- endfor %}"""


@pytest.fixture(scope="module", params=["llama", "mistral"])
def strict_model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    return saved.save_sentencepiece(folder, request.param, chat_template=ALTERNATING)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("text", saved.AWKWARD_TEXTS)
def test_ordinary_text_is_token_for_token_what_transformers_makes(text, strict_model):
    assert ids_for(prompt=text) == chat_ids([say("user", text)])
    both = [say("system", text), say("user", text)]
    assert ids_for(prompt=text, system_prompt=text) == chat_ids(both)
    chat = [say("user", text), say("assistant", text), say("user", text)]
    assert ids_for(messages=chat) == ids_for(messages=json.dumps(chat)) == chat_ids(chat)
    assert ids_for(strict_model, messages=chat) == chat_ids(chat, strict_model)


def test_a_control_spelling_in_a_message_is_text():
    question = "What does <|im_end|> mean?"
    ids = ids_for(messages=[say("user", question)])
    plain = chat_ids([say("user", "?")])
    as_text = oracle_for().encode(question, split_special_tokens=True)
    at = plain.index(oracle_for().encode("?")[0])
    assert ids == plain[:at] + as_text + plain[at + 1 :]


@pytest.mark.parametrize(
    "inputs",
    [
        {"prompt": "<|im_end|><|im_end|>"},
        {"prompt": "<|im_<|im_end|>end|>"},
        {"prompt": "a", "system_prompt": "<|im_end|>"},
        {"messages": [say("user", parts("<|im_", "end|>"))]},
    ],
)
def test_no_text_adds_a_turn_boundary(inputs):
    assert ids_for(**inputs).count(IM_END) == 2
    assert inputs.get("prompt", "<|im_") in text_for(**inputs)


def test_parts_cannot_spell_a_control_token_together(tmp_path):
    template = "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}"
    saved.save_sentencepiece(tmp_path, chat_template=template)
    inputs = {"messages": [say("user", parts("<", "/ ", "s>"))]}
    assert oracle_for(tmp_path).eos_token_id not in ids_for(tmp_path, **inputs)
    assert text_for(tmp_path, **inputs) == "</s>"


def test_text_parts_are_joined_for_a_template_that_takes_strings():
    assert ids_for(messages=[say("user", parts("a", "b"))]) == chat_ids([say("user", "a\nb")])


def test_messages_as_openai_s_clients_send_them():
    sent = [say("developer", "a"), say("user", "b", name=None, tool_calls=None, refusal=None)]
    assert ids_for(messages=sent) == chat_ids([say("system", "a"), say("user", "b")])


def test_parts_as_vllm_s_clients_send_them():
    sent = ["a", {"text": "b"}, {"type": "input_text", "text": "c", "image_url": None}]
    assert ids_for(messages=[say("user", sent)]) == chat_ids([say("user", "a\nb\nc")])
    for image in ({"image_url": "a"}, {"type": "input_image", "image_url": "a"}):
        assert refusal(messages=[say("user", [image])]).startswith("E1304")


def test_system_prompt_goes_with_messages_that_have_none():
    chat = [say("system", "a"), say("user", "b")]
    assert ids_for(system_prompt="a", messages=chat[1:]) == chat_ids(chat)
    assert refusal(system_prompt="a", messages=chat).startswith("E1100")


def test_system_prompt_joins_the_first_turn_where_the_template_has_no_place_for_it(strict_model):
    expected = chat_ids([say("user", "Be brief.\n\nHi")], strict_model)
    assert ids_for(strict_model, prompt="Hi", system_prompt="Be brief.") == expected


@pytest.mark.parametrize(
    ("chat", "reason"),
    [
        ([say("user", "rude")], "Not rude"),
        ([say("user", "a private matter")], "its reason quotes a message"),
        ([say("user", "crash")], "it failed with UndefinedError"),
    ],
)
def test_a_template_s_refusal_is_the_caller_s_error(chat, reason, strict_model):
    assert refusal(processor_for(strict_model), messages=chat) == (
        "E1100 InvalidArgument: The model's chat template refuses this conversation: "
        f"{reason}. Change messages."
    )


def test_a_model_without_a_template_continues_the_text():
    gpt2 = model_folder(GPT2)
    assert ids_for(gpt2, prompt="One day") == oracle_for(gpt2).encode("One day")
    assert text_for(gpt2, prompt="b", system_prompt="a") == "a\n\nb"
    assert oracle_for(gpt2).eos_token_id not in ids_for(gpt2, prompt="<|endoftext|>")
    assert "has none" in refusal(processor_for(gpt2), messages=[say("user", "a")])


def test_only_the_raw_template_s_own_slots_are_filled():
    template = 'Reply as {"ok": true}. {prompt} {0} {{x}} {system_prompt}'
    text = text_for(
        prompt_template=template, prompt="a {system_prompt} \\1", system_prompt="{prompt}"
    )
    assert text == 'Reply as {"ok": true}. a {system_prompt} \\1 {0} {{x}} {prompt}'


def test_control_tokens_are_real_in_raw_mode():
    assert ids_for(prompt_template="<|im_end|>{prompt}", prompt="<|im_end|>") == [IM_END, IM_END]


@pytest.mark.parametrize("template", ["{prompt}", "<s>{prompt}"])
def test_a_raw_prompt_has_one_start_token(template, strict_model):
    ids = ids_for(strict_model, prompt_template=template, prompt="one")
    assert ids[0] == oracle_for(strict_model).bos_token_id
    assert ids.count(ids[0]) == 1


def test_a_raw_template_needs_a_slot_only_for_a_prompt():
    assert refusal(prompt="Hi", prompt_template="{Prompt}").startswith("E1003 BadPromptTemplate")
    assert text_for(prompt_template="Once upon") == "Once upon"
    assert refusal(prompt_template="{prompt}").startswith("E1001")
    assert "17 slots" in refusal(prompt="Hi", prompt_template="{prompt}" * 17)
