"""What a checkpoint says about generation. The oracle is transformers' `generate`."""

import json
import re
import shutil

import pytest
import torch
import transformers

from tests.support.gguf_files import tokenizer_metadata, write_gguf
from tests.support.tiny_models import load_oracle, random_tokens, save_tiny_model
from tests.support.tokenizers import byte_level_pipeline, save_pipeline
from tokenmill import LLM, SetupError
from tokenmill.processing import generation_config
from tokenmill.processing.generation_config import GenerationConfig, read_generation_config

PROMPT = random_tokens(12)
GREEDY = {"do_sample": False, "max_new_tokens": 24, "eos_token_id": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_pipeline(folder, byte_level_pipeline(), chat_template="{{ messages[0].content }}")
    return save_tiny_model(folder, vocab_size=421)


@pytest.fixture
def saved(base, tmp_path):
    def saved(config):
        folder = shutil.copytree(base, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(config))
        return folder

    return saved


def theirs(folder, prompt=PROMPT):
    return load_oracle(folder).generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()


def ours(llm, prompt=PROMPT, **inputs):
    result = llm.generate(prompt_token_ids=prompt, logprobs=0, **inputs)
    return [entry["id"] for entry in result.metrics["logprobs"]]


def serve(folder):
    return LLM(folder, kv_cache_tokens=1024, threads=1)


CHANGES = {
    "suppress_tokens": lambda t: {"suppress_tokens": [t[0], t[3], 10**6]},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": t[:2]},
    "bad word": lambda t: {"bad_words_ids": [[t[2]]]},
    "bad words": lambda t: {"bad_words_ids": [t[1:4], t[7:9]]},
    "bad words from the prompt": lambda t: {"bad_words_ids": [[PROMPT[-1], t[0]]]},
    "bias": lambda t: {"sequence_bias": [[[t[1]], -3.0], [[7], 2.0]], "repetition_penalty": 1.3},
    "sequence bias": lambda t: {"sequence_bias": [[[*t[:2], 9], 30.0], [[9, 11], 30.0]]},
    "no repeats": lambda t: {"no_repeat_ngram_size": 1, "sequence_bias": [[[7], 30.0]]},
    "no repeated pairs": lambda t: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 30.0]]},
    "nothing from the prompt": lambda t: {
        "encoder_no_repeat_ngram_size": 2,
        "sequence_bias": [[[PROMPT[3]], 60.0], [PROMPT[3:5], 90.0]],
    },
    "min_new_tokens": lambda t: {"eos_token_id": t[2], "min_new_tokens": 6},
    "min_length": lambda t: {"eos_token_id": t[2], "min_length": len(PROMPT) + 6},
    "max_length": lambda t: {"max_new_tokens": None, "max_length": len(PROMPT) + 5},
    "top_k": lambda t: {"do_sample": True, "top_k": 1, "repetition_penalty": 0.3},
}


@pytest.fixture(scope="module")
def plain(base):
    return load_oracle(base).generate(torch.tensor([PROMPT]), **GREEDY)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("name", CHANGES)
def test_a_key_changes_the_answer_as_in_transformers(saved, plain, name):
    folder = saved(GREEDY | CHANGES[name](plain))
    with serve(folder) as llm:
        assert ours(llm) == theirs(folder) != plain


def test_forced_first_and_last_tokens(saved):
    folder = saved(GREEDY | {"forced_bos_token_id": 9, "forced_eos_token_id": 0})
    *expected, end = theirs(folder, [5])
    with serve(folder) as llm:
        assert (ours(llm, [5]), end, expected[0]) == (expected, 0, 9)


def test_the_models_values_fill_only_what_is_unset(saved, base):
    inputs = {"seed": 1, "max_tokens": 16}
    with serve(saved({"temperature": 3.0, "top_k": 2})) as llm, serve(base) as bare:
        assert ours(llm, **inputs, top_k=None) == ours(bare, **inputs, temperature=3.0, top_k=2)
        assert ours(llm, **inputs, temperature=0.7, top_k=0) == ours(bare, **inputs)
        assert ours(llm, **inputs) != ours(bare, **inputs)


def test_a_callers_limits_and_constraints_win(saved, plain):
    config = GREEDY | {"min_new_tokens": 9, "no_repeat_ngram_size": 1, "stop_strings": "a"}
    with serve(saved(config)) as llm:
        assert len(ours(llm, max_new_tokens=2)) == 2
        assert llm.generate(prompt="b", regex="a{40}", max_tokens=50).text == "a" * 40


def test_stop_strings_end_an_answer_beside_the_callers(saved):
    with serve(saved(GREEDY)) as llm:
        whole = llm.generate(prompt="one two").text
    stop = re.findall("[a-z]", whole)[-1]
    with serve(saved(GREEDY | {"stop_strings": [stop]})) as llm:
        assert llm.generate(prompt="one two", stop="\0\0").text == whole.partition(stop)[0]


@pytest.mark.parametrize(
    "config",
    [
        {"num_beams": 4},
        {"typical_p": 0.9},
        {"guidance_scale": 1.5},
        {"exponential_decay_length_penalty": [5, 1.1]},
        {"top_p": 7},
        {"suppress_tokens": "all"},
        {"bad_words_ids": [[]]},
        {"sequence_bias": [[[1], float("nan")]]},
    ],
    ids=min,
)
def test_what_cannot_be_applied_is_refused_by_name(saved, config):
    with pytest.raises(
        SetupError, match=rf"generation_config\.json cannot be used: .*{min(config)}"
    ):
        serve(saved(config))


def test_transformers_own_defaults_change_nothing(saved):
    defaults = transformers.GenerationConfig._get_default_generation_params()
    config = read_generation_config(saved(defaults | {"typical_p": 0.5}))
    assert config.model_dump(exclude={"inputs"}) == GenerationConfig().model_dump(
        exclude={"inputs"}
    )
    assert config.inputs["temperature"] == 0


def test_config_json_speaks_where_there_is_no_other_file_and_an_adapter_first(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "config.json").write_text('{"suppress_tokens": [3]}', "utf-16")
    assert read_generation_config(tmp_path, tmp_path / "adapter").suppress_tokens == (3,)
    (tmp_path / "adapter/generation_config.json").write_text('{"top_k": 5}')
    assert read_generation_config(tmp_path, tmp_path / "adapter").inputs == {"top_k": 5}


def test_a_gguf_file_speaks_in_its_own_words(tmp_path):
    def read(name, **sampling):
        metadata = {"general.architecture": "llama", "tokenizer.ggml.suppress_tokens": [4, 5]}
        metadata |= {f"general.sampling.{key}": value for key, value in sampling.items()}
        return read_generation_config(
            write_gguf(tmp_path / name, tokenizer_metadata() | metadata, {})
        )

    config = read("a.gguf", temp=0.5, top_k=20, penalty_repeat=1.25, mirostat=0)
    assert config.inputs == {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}
    assert config.suppress_tokens == (4, 5)
    with pytest.raises(SetupError, match="its mirostat changes"):
        read("b.gguf", mirostat=2)
    with pytest.raises(SetupError, match="its penalty_last_n changes"):
        read("c.gguf", penalty_repeat=1.25, penalty_last_n=64)


def test_every_key_that_transformers_has_is_applied_refused_or_without_effect():
    without_effect = re.compile(
        # Speed, what is returned beside the tokens, and what only beams or an encoder would use.
        r".*cache.*|.*assistant.*|.*compile.*|.*lookbehind|prompt_lookup.*|max_matching.*|use_mtp"
        r"|speculation_type|continuous_batching_config|low_memory|prefill_chunk_size|output_.*"
        r"|.*return.*|renormalize_logits|remove_invalid_values|early_stopping|length_penalty"
        r"|diversity_penalty|num_beam_groups|(pad|bos|decoder_start)_token_id|_.*|transformers_.*"
    )
    known = {*GenerationConfig.model_fields, *generation_config._SAME_AS_INPUTS}
    known |= {*generation_config._REFUSED, *generation_config._REFUSED_IN_SAMPLING}
    known |= {"do_sample", "max_time"}
    keys = vars(transformers.GenerationConfig())
    assert {key for key in keys if not without_effect.fullmatch(key)} <= known
