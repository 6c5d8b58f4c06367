"""Adapters as trainers save them. tests/runtime/test_lora.py compares the answers with peft's."""

import json

import pytest
import torch

from tests.lora.samples import PREFIX, SHAPES, Q, V, read, save
from tests.support.adapters import CONFIG, WEIGHTS, random_factors, write_adapter
from tokenmill.lora.config import LoraConfig, LoraError, read_config

A, B = (f"{PREFIX}{Q}.lora_{factor}.weight" for factor in "AB")
TOWER = {"vision_model.encoder.layers.0.self_attn.q_proj": (8, 8)}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (PREFIX, "base_model.model.model.language_model."),
        (PREFIX, "base_model.model.language_model.model."),
        (PREFIX, "base_model.model.model.text_model."),
        (PREFIX, "module._orig_mod.base_model.model.model."),
        (PREFIX, "base_model.model."),
        (PREFIX, "model."),
        (".self_attn", "._checkpoint_wrapped_module.self_attn"),
        (".weight", ".default.weight"),
    ],
)
def test_every_spelling_of_the_keys_is_the_same_adapter(tmp_path, old, new):
    tensors = {key.replace(old, new): value for key, value in random_factors(SHAPES).items()}
    renamed = write_adapter(tmp_path / "renamed", tensors)
    assert read(renamed).digest == read(save(tmp_path / "plain")).digest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(tmp_path, encoding):
    digest = read(save(tmp_path, rank_pattern=None, modules_to_save=[], bias="none")).digest
    text = json.dumps(json.loads((tmp_path / CONFIG).read_text()), indent=2)
    (tmp_path / CONFIG).write_text(text, encoding, newline="\r\n")
    assert read(tmp_path).digest == digest


def test_the_digest_follows_weights_and_scale(tmp_path):
    variants = [{}, {"seed": 1}, {"lora_alpha": 5}, {"use_rslora": True}, {"lora_dropout": 0.1}]
    digests = [read(save(tmp_path, **each)).digest for each in variants]
    assert len(set(digests)) == 4 and digests[0] == digests[-1]


def test_a_pattern_matches_whole_names_and_the_first_wins(tmp_path):
    patterns = {"proj": 100, r"^model\.layers\.0\..*": 8, "q_proj": 100, "(.*)*(.*)*(.*)*!": 100}
    modules = read(save(tmp_path, alpha_pattern=patterns)).modules
    assert (modules[Q].scale, modules[V].scale) == (2, 1)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"use_dora": True}, "no lora_magnitude_vector .* against use_dora"),
        ({"trainable_token_indices": [-1]}, "bad value for trainable_token_indices"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        ({"peft_type": "IA3"}, "'IA3', and only LORA"),
        ({"peft_type": None}, "no peft_type"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"r": 0}, "bad value for r "),
        ({"lora_alpha": float("nan")}, "bad value for lora_alpha"),
        ({"r": 8}, "has rank 4 .* says 8"),
        ({"rank_pattern": {"v_proj": 2}}, "has rank 4 .*v_proj.* says 2"),
        ({"alpha_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, config, complaint):
    with pytest.raises(LoraError, match=complaint):
        read(save(tmp_path, **config))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({A: torch.ones(4, 11)}, r"expected lora_A \[4, 10\] and lora_B \[12, 4\].*\[4, 11\]"),
        ({B: torch.ones(0)}, r"received \[4, 10\] and \[0\]. It was trained on 'owner/base'"),
        ({B: None}, "only one of lora_A and lora_B"),
        ({B: torch.full((12, 4), torch.inf)}, "NaN or infinite"),
        ({B: torch.ones(12, 4, dtype=torch.int8)}, "as I8"),
        ({A.replace(".weight", ".default.weight"): torch.ones(4, 10)}, "twice"),
        ({f"{PREFIX}{Q}.lora_magnitude_vector": torch.ones(12)}, "lora_magnitude_vector"),
        (
            {f"{PREFIX}{Q}.base_layer.bias": torch.ones(12)},
            "q_proj.bias', which this model does not have",
        ),
        ({f"{PREFIX}embed_tokens.lora_embedding_A": torch.ones(4, 9)}, "embed_tokens"),
        (random_factors({"lm_head": (9, 10)}, prefix=""), "targets 'lm_head', which"),
        (random_factors({Q.replace("0", "2"): (12, 10)}), "layers.2.* does not have"),
        (random_factors(TOWER), "targets 'model.vision_model"),
        (random_factors(SHAPES, prefix="model.language_model."), "two names"),
        (dict.fromkeys(random_factors(SHAPES)), "holds no LoRA weights"),
    ],
)
def test_no_tensor_is_skipped_or_misread(tmp_path, changes, complaint):
    tensors = {k: v for k, v in (random_factors(SHAPES) | changes).items() if v is not None}
    write_adapter(tmp_path, tensors, r=4, base_model_name_or_path="owner/base")
    with pytest.raises(LoraError, match=complaint):
        read(tmp_path)


@pytest.mark.parametrize(
    "module", [*TOWER, "audio_tower.layers.0.self_attn.q_proj", "layers.1.self_attn.k_proj"]
)
def test_a_part_that_training_never_reached_changes_nothing(tmp_path, module):
    factors = random_factors({module: (8, 8)})
    tower = {key: value * ("lora_A" in key) for key, value in factors.items()}
    assert read(write_adapter(tmp_path, random_factors(SHAPES) | tower)).modules.keys() == {Q, V}


def test_the_largest_rank(tmp_path):
    assert read(save(tmp_path), max_rank=4).modules[Q].rank == 4
    with pytest.raises(LoraError, match=r"rank 4 .* limit is 3 \(TOKENMILL_MAX_LORA_RANK"):
        read(tmp_path, max_rank=3)


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        (WEIGHTS, lambda content: content[:-9], "damaged, unfinished"),
        (WEIGHTS, lambda _: b"version https://git-lfs", "Git LFS pointer"),
        (WEIGHTS, lambda _: b"", "damaged, unfinished"),
        (WEIGHTS, None, "only safetensors are read"),
        (CONFIG, lambda _: b"[]", "not a JSON object"),
        (CONFIG, lambda _: b"[" * 100_000, "not a JSON object"),
        (CONFIG, None, f"has no {CONFIG}"),
    ],
)
def test_a_damaged_folder(tmp_path, name, change, complaint):
    file = save(tmp_path) / name
    if change:
        file.write_bytes(change(file.read_bytes()))
    else:
        file.rename(file.with_suffix(".bin"))
    with pytest.raises(LoraError, match=complaint):
        read(tmp_path)


@pytest.mark.parametrize(
    "patterns", [[r"\pL" * 100_000], [rf"\w{{200}}{i}" for i in range(2000)]], ids=["long", "slow"]
)
def test_costly_patterns_are_refused(patterns, monkeypatch):
    monkeypatch.setattr("tokenmill.lora.config._MAX_PATTERN_SECONDS", 0.2)
    config = LoraConfig(alpha_pattern=dict.fromkeys(patterns, 1))
    with pytest.raises(LoraError, match="too long or too slow"):
        config.ranks_and_scales(["layers.0.self_attn.q_proj"], lambda: None)


def test_a_null_alpha_is_not_guessed():
    with pytest.raises(LoraError, match="bad value for lora_alpha"):
        read_config(b'{"peft_type": "LORA", "lora_alpha": null}')
