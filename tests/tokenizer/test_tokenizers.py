"""Tokenizers as they really come, against transformers."""

import base64
import json
import subprocess
import sys

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)

from tests.processing.harness import (
    GPT2,
    ids_for,
    oracle_for,
    processor_for,
    refusal,
    say,
    tokenizer_in,
)
from tests.support import tokenizers as saved
from tests.support.hub import SMOL, model_folder
from tokenmill.errors import SetupError
from tokenmill.output.detokenizer import new_detokenizer
from tokenmill.tokenizer import pretrained
from tokenmill.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.tokenizer.tokenizer import load_tokenizer

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def llama_3(folder):
    pipeline = saved.byte_level_pipeline(special=["<|begin|>"])
    start = [("<|begin|>", pipeline.token_to_id("<|begin|>"))]
    pipeline.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=start)
    pipeline.enable_truncation(4)
    return saved.save_pipeline(folder, pipeline, bos_token="<|begin|>")


def qwen(folder, model_type):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    pipeline = saved.byte_level_pipeline(special=["<|endoftext|>"], added=["<tool_call>"])
    pipeline.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return saved.save_pipeline(folder, pipeline, model_type, tokenizer_class="Qwen2Tokenizer")


def gemma(folder, model_type):
    pipeline = pretrained.read_tokenizer_files(saved.save_sentencepiece(folder)).pipeline
    pipeline.pre_tokenizer = None
    pipeline.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pipeline.decoder = decoders.Sequence(steps)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return saved.save_pipeline(
        folder, pipeline, model_type, tokenizer_class="GemmaTokenizer", **tokens
    )


READ_DIRECTLY = {
    "smollm2": lambda _: model_folder(SMOL),
    "gpt2": lambda _: model_folder(GPT2),
    "llama 2": saved.save_sentencepiece,
    "llama 2, legacy": lambda folder: saved.save_sentencepiece(folder, legacy=True),
    "llama 2, no space": lambda folder: saved.save_sentencepiece(folder, add_prefix_space=False),
    "no start token": lambda folder: saved.save_sentencepiece(folder, add_bos_token=False),
    "llama 3": llama_3,
    "mistral": lambda folder: saved.save_sentencepiece(folder, "mistral"),
    "phi3": lambda folder: saved.save_sentencepiece(folder, "phi3"),
    "llava": lambda folder: saved.save_sentencepiece(folder, "llava"),
    "qwen2": lambda folder: qwen(folder, "qwen2"),
    "qwen3": lambda folder: qwen(folder, "qwen3"),
    "gemma2": lambda folder: gemma(folder, "gemma2"),
    "gemma3": lambda folder: gemma(folder, "gemma3_text"),
}
READ_BY_TRANSFORMERS = {
    "only tokenizer.model": saved.save_sentencepiece_model,
    "another family": lambda folder: saved.save_pipeline(folder, saved.unigram_pipeline(), "bloom"),
    "a token that only the settings have": lambda folder: saved.save_pipeline(
        folder, saved.byte_level_pipeline(), pad_token="<|pad|>"
    ),
}


@pytest.mark.parametrize("kind", READ_DIRECTLY | READ_BY_TRANSFORMERS)
def test_tokens_are_those_of_transformers(kind, tmp_path, monkeypatch):
    folder = (READ_DIRECTLY | READ_BY_TRANSFORMERS)[kind](tmp_path)
    if kind in READ_DIRECTLY:
        monkeypatch.delattr(pretrained, "_read_through_transformers")
    ours, theirs = load_tokenizer(folder), oracle_for(folder)
    for text in [*saved.AWKWARD_TEXTS, f"a{theirs.eos_token}b {theirs.eos_token} c <|pad|>"]:
        assert ours.with_start(ours.encode(text)) == theirs.encode(text)
    assert theirs.eos_token_id in ours.end_ids


@pytest.mark.parametrize(
    ("model_type", "version", "size", "is_mended"),
    [
        ("mistral", "4.50.0.dev0", 100_500, True),
        ("mistral3", None, 100_500, True),
        ("mistral", "5.0.0", 100_500, False),
        ("llama", "4.50.0", 100_500, False),
        ("mistral", "4.50.0", 128_000, False),  # Llama 3's vocabulary keeps its own pattern.
    ],
)
def test_mistrals_wrong_regex_is_mended(tmp_path, model_type, version, size, is_mended):
    from transformers import AutoTokenizer

    described = json.loads(saved.byte_level_pipeline().to_str()) | {"added_tokens": []}
    vocab = described["model"]["vocab"]
    vocab |= {f"unused{i}": i for i in range(len(vocab), size)}
    pipeline = Tokenizer.from_str(json.dumps(described))
    pipeline.add_special_tokens(["<|end|>"])
    words = pre_tokenizers.Split(Regex(*PRE_TOKENIZERS["llama3"].patterns), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    saved.save_pipeline(tmp_path, pipeline, model_type)
    saved.edit_json(tmp_path / "config.json", transformers_version=version)

    text = "'The' 12345 ENDone/\n" + "".join(saved.AWKWARD_TEXTS)
    expected = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=is_mended).encode(text)
    assert load_tokenizer(tmp_path).encode(text) == expected
    assert (expected != pipeline.encode(text).ids) == is_mended


def test_the_usual_tokenizer_loads_without_transformers_or_llguidance():
    script = (
        "import sys, pathlib, tokenmill.processing.processor, tokenmill.tokenizer.tokenizer as t;"
        "t.load_tokenizer(pathlib.Path(sys.argv[1]));"
        "print({'transformers', 'llguidance', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, model_folder()]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def test_end_tokens_come_from_the_generation_config_and_the_tokenizer(tmp_path):
    saved.save_sentencepiece(tmp_path)
    saved.edit_json(tmp_path / "config.json", eos_token_id=9)
    assert load_tokenizer(tmp_path).end_ids == (9, 2)
    saved.write_json(tmp_path / "generation_config.json", {"eos_token_id": [7, 8, 99999]})
    assert processor_for(tmp_path).validate({"prompt": "a"}).request.end_token_ids == (7, 8, 2)


def test_an_end_token_that_the_tokenizer_appends_is_left_off_the_prompt(tmp_path):
    saved.save_sentencepiece(tmp_path, add_eos_token=True)
    assert [*ids_for(tmp_path, prompt="one"), 2] == oracle_for(tmp_path).encode("one")


def test_an_empty_template_is_refused(tmp_path):
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline())
    (tmp_path / "chat_template.jinja").write_text("\n")
    with pytest.raises(SetupError, match="jinja is empty"):
        load_tokenizer(tmp_path)


def test_the_template_s_own_file_wins(tmp_path):
    named = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "tools"}]
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(), chat_template=named)
    assert load_tokenizer(tmp_path).chat_templates == {"default": "listed", "tool_use": "tools"}
    saved.write_json(tmp_path / "chat_template.json", {"chat_template": "the processor's"})
    assert load_tokenizer(tmp_path).chat_templates == {"default": "the processor's"}
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert load_tokenizer(tmp_path).chat_templates == {"default": "its own"}


def test_a_token_past_the_embedding_table_is_refused(tmp_path):
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(added=["<late>"]))
    processor = processor_for(tmp_path, vocab_size=tokenizer_in(tmp_path).vocab_size - 1)
    assert refusal(processor, prompt="a <late>").startswith("E1100")


@pytest.mark.parametrize("look_alike", ["<|end|>", "＜|end|＞"])
def test_no_normalizer_or_merge_makes_a_control_token_of_text(look_alike, tmp_path):
    pipeline = saved.unigram_pipeline()
    pipeline.add_special_tokens([AddedToken("<|end|>", normalized=True)])
    saved.save_pipeline(tmp_path, pipeline, chat_template=TURNS)
    end = pipeline.token_to_id("<|end|>")
    assert end in pipeline.encode(f"a {look_alike} b").ids
    ids = ids_for(tmp_path, prompt=f"a {look_alike} b")
    assert ids.count(end) == 1
    assert pipeline.decode(ids, skip_special_tokens=True) == "user: a <|end|> b"


def test_quoting_keeps_a_control_token_s_appetite_for_white_space(tmp_path):
    turn = AddedToken("<|turn|>", rstrip=True, normalized=False)
    template = "{% for m in messages %}<|turn|>\n {{ m.content }}{% endfor %}"
    saved.save_sentencepiece(tmp_path, "phi3", special=[turn], chat_template=template)
    expected = oracle_for(tmp_path).encode("<|turn|>\n one <", add_special_tokens=False)
    assert ids_for(tmp_path, prompt="one <") == expected


def test_control_tokens_that_begin_one_another_are_told_apart(tmp_path):
    pipeline = saved.byte_level_pipeline(["<a>", "<a>b", "<a>bc", "<b>"])
    saved.save_pipeline(tmp_path, pipeline)
    controls, real = load_tokenizer(tmp_path).control_tokens(), "<a>bc<a>b<a>c<b>"
    assert controls.encode(real + controls.quote("<")) == pipeline.encode(real + "<").ids


def test_turn_markers_are_control_tokens_even_if_not_marked_special(tmp_path):
    pipeline = saved.byte_level_pipeline(added=["<User>", "<think>"])
    template = "{% for m in messages %}<User>{{ m.content }}{% endfor %}"
    saved.save_pipeline(tmp_path, pipeline, chat_template=template)
    ids = ids_for(tmp_path, messages=[say("user", "<User> <think>")])
    assert ids.count(pipeline.token_to_id("<User>")) == 1
    assert pipeline.token_to_id("<think>") in ids


def test_kimis_tiktoken_model_needs_none_of_its_code(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b" a", b"abc", b"cD"]
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {261: {"content": "[EOS]"}, 263: {"content": "<think>", "special": False}}
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    settings = {"auto_map": code, "added_tokens_decoder": added, "eos_token": "[EOS]"}
    saved.write_json(tmp_path / "tokenizer_config.json", settings)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("abcab abcD<think>[EOS]") == [259, 257, 258, 256, 68, 263, 261]
    assert tokenizer.special_ids == {261, 262}
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines[:-1]))
    with pytest.raises(SetupError, match="260 of 261 tokens"):
        load_tokenizer(tmp_path)


def test_kimi_k2_may_have_a_tokenizer_json_instead(tmp_path):
    pipeline = saved.byte_level_pipeline()
    config = {"model_type": "kimi_k2", "rope_theta": 5e4, "rope_scaling": {"type": "yarn"}}
    saved.write_json(saved.save_pipeline(tmp_path, pipeline) / "config.json", config)
    assert load_tokenizer(tmp_path).encode("Hello") == pipeline.encode("Hello").ids


def test_remote_code_is_never_run(tmp_path):
    saved.write_json(tmp_path / "config.json", {"model_type": "homemade"})
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    saved.write_json(tmp_path / "tokenizer_config.json", settings)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SetupError, match="never run"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("damaged", ["tokenizer.json", "tokenizer_config.json", None])
def test_missing_or_damaged_files_fail_set_up_with_a_cure(damaged, tmp_path):
    saved.save_sentencepiece(tmp_path)
    if damaged:
        (tmp_path / damaged).write_text((tmp_path / damaged).read_text()[:50])
    else:
        (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"[Dd]ownload"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("model_type", ["llama", "olmo"], ids=["directly", "through transformers"])
def test_files_saved_on_windows_give_the_same_tokenizer(tmp_path, model_type, encoding):
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(added=["grün"]), model_type)
    (tmp_path / "chat_template.jinja").write_text(f"ü\n{TURNS}")
    clean = load_tokenizer(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding, newline="\r\n")
    marked = load_tokenizer(tmp_path)
    assert marked.chat_templates == {"default": f"ü\n{TURNS}"}
    assert (marked.encode("one grün"), marked.end_ids) == (clean.encode("one grün"), clean.end_ids)

    (tmp_path / "chat_template.jinja").write_text("grün", "cp1252")
    with pytest.raises(SetupError, match=f"{tmp_path}/chat_template.jinja is not in UTF-8"):
        load_tokenizer(tmp_path)


def test_a_broken_chat_template_fails_set_up(tmp_path):
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(), chat_template="{% for %}")
    with pytest.raises(SetupError, match="line 1"):
        processor_for(tmp_path)


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("spelling", ["<für>", "čaj", "Ã¼", "ğı", "日本ü", "é ü"])
def test_an_added_token_comes_out_as_it_is_spelled(tmp_path, kind, spelling):
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(**{kind: [spelling]}))
    tokenizer = load_tokenizer(tmp_path)
    (token_id,) = tokenizer.encode(spelling)
    assert new_detokenizer(tokenizer.token_bytes).add(token_id) == spelling
    assert tokenizer.decode(tokenizer.encode(f"ü {spelling}鱻")) == f"ü {spelling}鱻"


def test_added_tokens_that_stand_for_bytes_still_do(tmp_path):
    pipeline = saved.byte_level_pipeline(added=["é", "ĠzebraĊ"])
    tokenizer = load_tokenizer(saved.save_pipeline(tmp_path, pipeline))
    assert tokenizer.decode(tokenizer.encode("鱻")) == "鱻"  # Its first byte is spelled é.
    assert tokenizer.decode([pipeline.token_to_id("ĠzebraĊ")]) == " zebra\n"


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 260, "version": "v11"},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    saved.write_json(tmp_path / "tekken.json", tekken)
    saved.write_json(tmp_path / "config.json", {"model_type": "mistral", "eos_token_id": 2})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.with_start(tokenizer.encode("hi a")) == [1, 259, 3 + ord(" "), 3 + ord("a")]
    assert tokenizer.end_ids == (2,)
    assert tokenizer.named_tokens["bos_token"] == "<s>"


THREADS_SCRIPT = """
import random, sys, threading, psutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tokenmill.tokenizer.tokenizer import load_tokenizer

tokenizer, letters = load_tokenizer(Path(sys.argv[1])), random.Random(0)
texts = [" ".join("".join(letters.choices("abcdefgh", k=20)) for _ in range(99)) for _ in range(60)]
all_alive = threading.Barrier(16)

def encode(_):
    for text in texts:
        tokenizer.encode(text)
    all_alive.wait()

before = psutil.Process().memory_info().rss
with ThreadPoolExecutor(16) as threads:
    list(threads.map(encode, range(16)))
    print((psutil.Process().memory_info().rss - before) / 16 / 2**20)
"""


def test_a_thread_keeps_no_memory_of_the_words_that_it_saw(tmp_path):
    folder = saved.save_pipeline(tmp_path, saved.byte_level_pipeline())
    mib_per_thread = subprocess.check_output([sys.executable, "-c", THREADS_SCRIPT, folder])
    assert float(mib_per_thread) < 1.5


@pytest.mark.parametrize("ids", ["2", [1, "</s>"], 2.5])
def test_an_end_token_that_is_no_id_is_refused(tmp_path, ids):
    folder = saved.save_pipeline(tmp_path, saved.byte_level_pipeline())
    saved.write_json(folder / "generation_config.json", {"eos_token_id": ids})
    with pytest.raises(SetupError, match="eos_token_id"):
        load_tokenizer(folder)
