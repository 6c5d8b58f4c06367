"""Which tokens end an answer, when the configs and the chat template disagree."""

import pytest

from tests.chat.formats import model
from tests.processing.harness import GPT2, processor_for, tokenizer_in
from tests.support import tokenizers as saved
from tests.support.hub import model_folder
from tokenmill.chat.end_of_turn import with_end_of_turn

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]


def end_tokens(folder, turn, after=""):
    template = "{% for m in messages %}" + turn + "{% endfor %}" + after
    pipeline = saved.byte_level_pipeline(SPECIAL, added=["<plain_end>", "\n\n", "###"])
    saved.save_pipeline(folder, pipeline, chat_template=template)
    request = processor_for(folder).validate({"prompt": "a"}).request
    return [pipeline.id_to_token(token_id) for token_id in request.end_token_ids]


@pytest.mark.parametrize(
    ("turn", "end"),
    [
        ("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", "<|im_end|>"),
        ("{{ m.role }}: {{ m.content }}\n\n<plain_end>", "<plain_end>"),
        ("{{ m.content }}{% if not loop.last %}<|im_end|>{% endif %}", "<|im_end|>"),
        ("<|{{ m.role }}|>{{ m.content }}", "<|user|>"),
    ],
    ids=["ChatML", "not special", "earlier turns only", "the next turn's opener"],
)
def test_the_templates_end_of_turn_ends_the_output(tmp_path, turn, end):
    assert end_tokens(tmp_path, turn) == ["<|end|>", end]


@pytest.mark.parametrize(
    ("turn", "after"),
    [
        ("{{ m.content }}<|end|>", ""),
        ("{{ m.content }}<|im_end|>\n<|end|>", ""),
        ("{{ m.content }}{{ '<|end|>' if loop.last else '<|im_end|>' }}", ""),
        ("{{ m.content }}<|im_end|>", "<|end|>"),
        ("{{ m.role }}: {{ m.content }}\n\n", ""),
        ("### {{ m.role }}: {{ m.content }}\n", ""),
    ],
    ids=["its own", "both", "as gpt-oss", "at the very end", "plain text", "a heading"],
)
def test_a_model_that_can_stop_already_gets_no_other_end(tmp_path, turn, after):
    assert end_tokens(tmp_path, turn, after) == ["<|end|>"]


def test_a_token_that_also_closes_the_thinking_ends_no_output():
    tokenizer = model("Solar").tokenizer
    assert with_end_of_turn(tokenizer) is tokenizer


def test_real_models_keep_their_end_tokens():
    for folder in (model_folder(), model_folder(GPT2)):
        assert with_end_of_turn(tokenizer_in(folder)) is tokenizer_in(folder)
