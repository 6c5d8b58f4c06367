import pytest

from tests.chat.formats import Model, chat, joined, model
from tests.processing.harness import refusal

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
DEEPSEEK = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")


def coder(markers):
    return Model(chat(prompt=f"{{# {' '.join(markers)} <|file_sep|> #}}"))


@pytest.mark.parametrize("markers", [QWEN, DEEPSEEK])
@pytest.mark.parametrize("prompt", ["def f(", ""])
def test_the_gap_lies_between_the_model_s_markers(markers, prompt):
    speaker, (start, gap, end) = coder(markers), markers
    validated = speaker.ask(prompt=prompt, suffix="):\n")
    expected = speaker.tokenizer.encode(f"{start}{prompt}{gap}):\n{end}")
    assert list(validated.request.token_ids) == expected and validated.is_raw
    deltas, processor = speaker.read(validated, "x, y<|file_sep|>import os")
    assert (joined(deltas, "text"), processor.finish_reason) == (("x, y",), "stop")


def test_a_file_that_spells_a_marker_does_not_move_the_gap():
    speaker = coder(QWEN)
    token_ids = speaker.ask(prompt="".join(QWEN), suffix="".join(QWEN)).request.token_ids
    assert [token_ids.count(*speaker.tokenizer.encode(each)) for each in QWEN] == [1, 1, 1]


def test_what_cannot_go_with_a_suffix():
    assert "fill-in-the-middle" in refusal(model("Hermes").processor, prompt="a", suffix="b")
    for other in ({"system_prompt": "a"}, {"prompt_template": "{prompt}"}):
        assert "together" in refusal(coder(QWEN).processor, prompt="a", suffix="b", **other)
