"""Length is that of the very tokens that the model gets."""

import re
import threading

import pytest

from tests.processing.harness import (
    chat_ids,
    ids_for,
    oracle_for,
    processor_for,
    refusal,
    say,
    text_for,
)
from tests.support import tokenizers as saved
from tokenmill.tokenizer import control_tokens, tokenizer

FRAME = 30
"""The tokens of SmolLM2's template around one prompt."""


def words(count):
    return "a" + " a" * (count - 1)


def numbered(count):
    return " ".join(f"word{number}" for number in range(count))


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, encode = [], control_tokens.encode_off_the_gil

    def counting(pipeline, text):
        lengths.append(len(text))
        return encode(pipeline, text)

    for module in (tokenizer, control_tokens):
        monkeypatch.setattr(module, "encode_off_the_gil", counting)
    return lengths


def test_too_long_a_prompt_gets_both_numbers_and_a_cure():
    assert len(chat_ids([say("user", words(1251 - FRAME))])) == 1251
    assert refusal(prompt=words(1251 - FRAME)) == (
        "E1002 PromptTooLong: Prompt length (1251) exceeds maximum input length (1024). "
        "The template, with any system_prompt and tools, takes 30 of these tokens. "
        'Cut at least 227 tokens, or set truncate to "left" to drop the oldest text.'
    )


def test_the_limit_is_exact():
    assert len(ids_for(prompt=words(1024 - FRAME))) == 1024
    assert "(1025)" in refusal(prompt=words(1025 - FRAME))


def test_the_context_bounds_the_input_limit():
    message = refusal(processor_for(context=256, max_input=4096), prompt=words(300 - FRAME))
    assert "(300) exceeds maximum input length (255)" in message


@pytest.mark.parametrize(
    "place",
    [
        lambda text: {"prompt": text},
        lambda text: {"prompt": "a", "system_prompt": text},
        lambda text: {"prompt_template": text},
        lambda text: {"messages": [say("user", text)]},
        lambda text: {"messages": f'[{{"role": "user", "content": "{text}"}}]'},
        lambda text: {"messages": [say("user", text[:50_000])] * 1000},
    ],
)
def test_50_mb_is_refused_on_a_sample(place, tokenized):
    message = refusal(**place("word " * 10_000_000))
    length = int(re.match(r"E1002 \w+: Prompt length \((\d+)\) .* \(1024\)", message)[1])
    assert length == pytest.approx(10_000_000, rel=0.01)
    assert "estimated" in message
    assert sum(tokenized) < 100_000


def test_text_that_the_tokenizer_drops_is_bounded_too(tokenized):
    assert oracle_for().encode("\x04") == []
    assert refusal(prompt="\x04" * 5_000_000).startswith("E1002")
    assert sum(tokenized) < 100_000


def test_huge_tools_are_refused_on_a_sample(tokenized):
    tools = [{"name": "f", "description": "word " * 150_000}]
    assert refusal(prompt="a", tools=tools).startswith("E1002")
    assert sum(tokenized) < 100_000


def test_a_template_that_multiplies_its_input_is_stopped(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ messages[0].content }}{% endfor %}"
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(), chat_template=template)
    chat = [say("user", "a" * 100_000), *[say("user", "b")] * 1000]
    assert "more than 32000000 characters" in refusal(processor_for(tmp_path), messages=chat)


def test_a_long_text_that_just_fits_is_not_refused_on_its_samples():
    prompt = "understanding " * 20_000
    expected = chat_ids([say("user", prompt)])
    processor = processor_for(context=100_000, max_input=len(expected))
    assert list(processor.validate({"prompt": prompt}).request.token_ids) == expected


def test_tokenizing_lets_other_threads_run():
    pipeline, text = oracle_for().backend_tokenizer, numbered(20_000)
    worker = threading.Thread(target=control_tokens.encode_off_the_gil, args=(pipeline, text))
    worker.start()
    turns = 0
    while worker.is_alive():
        worker.join(0.001)
        turns += 1
    assert turns > 5


@pytest.mark.parametrize("text", [numbered(2000), "🦩" * 2000, numbered(1_000_000)], ids=len)
def test_truncate_keeps_the_template_and_the_end_of_the_prompt(text, tokenized):
    inputs = {"prompt": text, "system_prompt": "Be brief.", "truncate": "left"}
    ids = ids_for(**inputs)
    assert sum(tokenized) < 300_000
    assert 1020 <= len(ids) <= 1024
    kept = text_for(**inputs).split("user\n")[1].split("<|im_end|>")[0]
    assert text.endswith(kept)
    assert ids == chat_ids([say("system", "Be brief."), say("user", kept)])


def test_truncate_keeps_a_raw_template_whole():
    text = text_for(prompt=numbered(2000), prompt_template="Q: {prompt} A:", truncate="left")
    assert text.startswith("Q: ")
    assert text.endswith("word1999 A:")


def test_truncate_leaves_a_prompt_that_fits_alone():
    assert ids_for(prompt=words(990), truncate="left") == ids_for(prompt=words(990))


@pytest.mark.parametrize(
    ("limits", "length"),
    [({"max_tokens": 100}, 412), ({}, 256), ({"min_tokens": 400}, 112)],
)
def test_truncate_leaves_room_for_the_answer(limits, length):
    inputs = {"prompt": words(600), "truncate": "left", **limits}
    assert len(processor_for(context=512).validate(inputs).request.token_ids) == length


def test_truncate_drops_the_fewest_oldest_turns_and_keeps_the_system_message():
    system = say("system", "Be brief.")
    turns = [say(("user", "assistant")[n % 2], f"Turn {n}: {words(n + 1)}") for n in range(81)]
    suffixes = (chat_ids([system, *turns[start:]]) for start in range(0, 81, 2))
    expected = next(ids for ids in suffixes if len(ids) <= 1024)
    assert ids_for(messages=[system, *turns], truncate="left") == expected


def test_truncate_cuts_the_newest_turn_only_if_it_is_too_long_alone():
    chat = [say("user", "old"), say("assistant", "older"), say("user", numbered(2000))]
    inputs = {"truncate": "left"}
    assert ids_for(messages=chat, **inputs) == ids_for(prompt=numbered(2000), **inputs)


def test_truncate_never_cuts_the_system_message():
    for inputs in (
        {"prompt": "Hi", "system_prompt": words(1100)},
        {"messages": [say("system", words(1100))]},
    ):
        assert "truncate has dropped all that it can" in refusal(truncate="left", **inputs)


def test_truncate_drops_an_agent_s_oldest_calls_and_keeps_its_task():
    def rounds(numbers):
        chat = [say("system", "Be brief."), say("user", "Read every page. " * 20)]
        for page in numbers:
            call = {"name": "read", "arguments": {"page": page}}
            chat += [say("assistant", None, tool_calls=[call]), say("tool", "word " * 50)]
        return chat

    ids = ids_for(messages=rounds(range(10, 50)), truncate="left")
    count = oracle_for().decode(ids).count("<tool_response>")
    assert ids == ids_for(messages=rounds(range(50 - count, 50)))
    assert refusal(messages=rounds(range(49 - count, 50))).startswith("E1002")
