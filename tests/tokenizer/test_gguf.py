"""Tokenizers from GGUF metadata, against the libraries that they were converted from."""

import pytest
import sentencepiece
import tokenizers

from tests.processing.harness import ids_for
from tests.support.gguf_files import tokenizer_metadata, write_gguf
from tests.support.hub import model_folder
from tests.support.tokenizers import (
    AWKWARD_TEXTS,
    CORPUS,
    byte_level_pipeline,
    save_sentencepiece_model,
)
from tokenmill.errors import SetupError
from tokenmill.processing.generation_config import read_generation_config
from tokenmill.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.tokenizer.tokenizer import load_tokenizer

TEXTS = [*AWKWARD_TEXTS, *CORPUS[:4]]


@pytest.fixture
def write(tmp_path):
    def write(metadata, **changes):
        metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return write_gguf(path, {"general.architecture": "llama"} | metadata, {})

    return write


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = save_sentencepiece_model(tmp_path_factory.mktemp("pieces"))
    model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    ids = range(model.vocab_size())
    kinds = [1 + model.is_unknown(i) + 2 * model.is_control(i) + 5 * model.is_byte(i) for i in ids]
    keys = {"model": "llama", "tokens": list(map(model.id_to_piece, ids)), "token_type": kinds}
    keys |= {"scores": list(map(model.get_score, ids)), "bos_token_id": 1, "eos_token_id": 2}
    return model, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_a_real_vocabulary_gives_the_ids_of_its_tokenizer_json(write):
    pipeline = tokenizers.Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    tokenizer = load_tokenizer(write(tokenizer_metadata(pipeline, "smollm", size=49_200)))
    for text in [*TEXTS, "<|im_start|>user\n  12<|im_end|>"]:
        assert tokenizer.encode(text) == pipeline.encode(text).ids
    assert (tokenizer.vocab_size, tokenizer.start_ids) == (49_152, ())
    assert tokenizer.special_ids == set(pipeline.get_added_tokens_decoder())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "He|'|S| aB|.|\n|(|x| 12345|/|\n|/"),
        ("smollm", "He|'|S| aB|.|\n|(|x| |1|2|3|4|5|/|\n|/"),
        ("llama-bpe", "He|'S| aB|.\n|(x| |123|45|/\n|/"),
        ("qwen2", "He|'S| aB|.\n|(x| |1|2|3|4|5|/\n|/"),
        ("tekken", "He|'S| a|B|.\n|(x| |1|2|3|4|5|/\n/"),
        ("gpt-4o", "He'S| a|B|.\n|(x| |123|45|/\n/"),
        ("kimi-k2", "He'S| a|B|汉字|.\n|(x| |123|45|/\n|/"),
        ("deepseek-v3", "He|'S| aB|汉字|.\n|(x| |123|45|/\n|/"),
        ("deepseek-llm", "He|'|S| aB|汉字|.|\n|(|x| |12345|/|\n|/"),
    ],
)
def test_each_family_splits_text_its_own_way(write, name, words):
    words = words.split("|")
    pipeline = load_tokenizer(write(tokenizer_metadata(pre=name)))._pipeline
    text = "".join(words)
    assert [text[a:b] for _, (a, b) in pipeline.pre_tokenizer.pre_tokenize_str(text)] == words


def test_no_pre_tokenizer_loses_text(write):
    metadata, text = tokenizer_metadata(), "".join(TEXTS).replace("\u0301", "")
    for name in {rule: name for name, rule in PRE_TOKENIZERS.items()}.values():
        tokenizer = load_tokenizer(write(metadata, pre=name))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_gives_the_ids_of_its_own_library(write, pieces):
    model, metadata = pieces
    tokenizer = load_tokenizer(write(metadata))
    # As in transformers, a text that begins with a space gets no second one.
    for text in map(str.lstrip, TEXTS):
        assert tokenizer.encode(text) == model.encode(text)
        assert tokenizer.decode(model.encode(text)) == text
    assert tokenizer.encode("one</s>two") == [*model.encode("one"), 2, *model.encode("two")]
    assert (tokenizer.start_ids, tokenizer.end_ids) == ((1,), (2,))

    bare = load_tokenizer(write(metadata, add_space_prefix=False, add_bos_token=False))
    assert (bare.encode(" one"), bare.start_ids) == (model.encode("one"), ())
    assert bare.encode("one") != model.encode("one")


@pytest.mark.parametrize(
    ("written", "add_bos", "count"), [("", True, 1), ("{{ bos_token }}", True, 1), ("", False, 0)]
)
def test_a_chat_gets_the_start_token_that_the_file_asks_for(write, pieces, written, add_bos, count):
    template = {"tokenizer.chat_template": written + "{{ messages[0].content }}"}
    path = write(pieces[1] | template, add_bos_token=add_bos)
    assert ids_for(path, prompt="one") == [1] * count + pieces[0].encode("one")


def test_added_tokens_keep_their_ids_kinds_and_spelling(write):
    pipeline = byte_level_pipeline(special=["<|a|>"], added=["<think>", "grün"])
    tokenizer = load_tokenizer(write(tokenizer_metadata(pipeline)))
    ids = list(map(pipeline.token_to_id, ["<|a|>", "<think>", "grün"]))
    assert tokenizer.encode("<|a|><think>grün") == ids
    assert tokenizer.decode(ids) == "<|a|><think>grün"
    assert [id_ in tokenizer.special_ids for id_ in ids] == [True, False, False]
    control = tokenizer.control_tokens()
    assert ids[0] not in control.encode(control.quote("<|a|>"))


@pytest.mark.parametrize(
    ("special", "ends"),
    [
        (["<a>", "<b>", "<|eom_id|>"], {"<a>", "<|eom_id|>", "<|end|>"}),
        (["<|return|>", "<|call|>"], {"<|return|>", "<|call|>"}),
    ],
)
def test_end_tokens_are_the_files_and_those_known_by_spelling(write, special, ends):
    pipeline = byte_level_pipeline(special)
    path = write(tokenizer_metadata(pipeline), eos_token_id=pipeline.token_to_id(special[0]))
    assert set(map(pipeline.id_to_token, load_tokenizer(path).end_ids)) == ends


def test_templates_and_sampling_defaults_come_from_the_file(write):
    keys = {"tokenizer.chat_template": "chat", "tokenizer.chat_template.tool_use": "tools"}
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = write(tokenizer_metadata() | keys)
    tokenizer = load_tokenizer(path)
    assert tokenizer.chat_templates == {"default": "chat", "tool_use": "tools"}
    assert tokenizer.named_tokens == {"eos_token": "<|end|>"}
    assert read_generation_config(path).inputs == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"pre": "homemade"}, "the pre-tokenizer 'homemade'"),
        ({"model": "rwkv"}, "a tokenizer of the kind 'rwkv'"),
        ({"token_type": [1, 1]}, "tokens and their types do not match"),
        ({"tokens": ["a", "a"], "token_type": [1, 1]}, "the same token twice"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused(write, changes, complaint):
    with pytest.raises(SetupError, match=complaint):
        load_tokenizer(write(tokenizer_metadata(), **changes))


@pytest.mark.parametrize("name", ["default", ""])
def test_a_file_from_before_pre_tokenizers_were_named_is_refused(write, name):
    with pytest.raises(SetupError, match="no named pre-tokenizer"):
        load_tokenizer(write(tokenizer_metadata(pre=name)))
