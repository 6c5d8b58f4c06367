"""Checkpoints as trainers and people leave them: the right answer, or a refusal that says why."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.models.checkpoints import (
    FLOAT32_ROUNDING,
    edit_config,
    edit_tensors,
    load,
    save_tiny_vision_model,
)
from tests.support.scoring import errors_against_transformers
from tests.support.tiny_models import load_oracle, save_tiny_model
from tokenmill.errors import SetupError
from tokenmill.models.loader import check_config
from tokenmill.models.loading.rope_keys import settle_rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
WRAPPED = {
    "torch.compile": lambda name: f"_orig_mod.{name}",
    "DDP around torch.compile": lambda name: f"module._orig_mod.{name}",
    "FSDP around each layer": lambda name: (
        "_fsdp_wrapped_module."
        + re.sub(r"(\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", name, count=1)
    ),
}


def assert_matches(folder, oracle_folder=None):
    errors = errors_against_transformers(load(folder), oracle_folder or folder)
    assert errors.max() < FLOAT32_ROUNDING


@pytest.mark.parametrize("wrapper", WRAPPED)
@pytest.mark.parametrize("name", ["llama3", "gpt2", "llava", "bloom", "mixtral", "olmoe"])
def test_names_that_a_wrapper_has_changed(name, wrapper, tmp_path):
    """transformers renames and stacks OLMoE's experts as it loads them."""
    for folder in (tmp_path / "plain", tmp_path / "wrapped"):
        if name == "llava":
            save_tiny_vision_model(folder, name, "llama")
        else:
            save_tiny_model(folder, name)
    edit_tensors(folder, lambda tensors: {WRAPPED[wrapper](k): v for k, v in tensors.items()})
    assert_matches(folder, tmp_path / "plain")


@pytest.mark.parametrize("name", ["llama", "mixtral", "olmoe"])
def test_names_as_torchs_own_wrappers_give_them(name, tmp_path):
    model = load_oracle(save_tiny_model(tmp_path / "plain", name))
    layers = model.model.layers
    layers[0], layers[1] = torch.compile(layers[0]), checkpoint_wrapper(layers[1])
    wrapped = torch.compile(torch.nn.DataParallel(model))
    tensors = {key: each.detach().cpu().clone() for key, each in wrapped.named_parameters()}
    folder = save_tiny_model(tmp_path / "wrapped", name)
    save_file(tensors, folder / "model.safetensors")
    assert_matches(folder, tmp_path / "plain")


@pytest.mark.parametrize("name", ["llama", "bloom", "olmoe"])
def test_loading_never_applies_an_adapter_beside_the_weights(name, tmp_path):
    plain, folder = (save_tiny_model(tmp_path / each, name) for each in ("plain", "adapted"))
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    assert_matches(folder, plain)


@pytest.mark.parametrize(
    "name", ["gpt2", "gpt_oss", "granitemoe", "gemma4_small", "qwen3_5_moe", "olmoe"]
)
def test_tensors_that_the_config_has_no_place_for(name, tmp_path):
    layer = "transformer.h.1." if name == "gpt2" else "model.layers.1."
    harmless = [layer + "self_attn.rotary_emb.inv_freq", layer + "attn.bias", "mtp.fc.weight"]
    if name == "gemma4_small":
        harmless.append("model.layers.3.self_attn.k_proj.weight")
    save_tiny_model(tmp_path, name)
    load(edit_tensors(tmp_path, lambda old: old | {each: torch.ones(1) for each in harmless}))
    stray = layer + "mlp.down_proj.lora_A.weight"
    with pytest.raises(SetupError, match=f"for 1 of the checkpoint's tensors, such as {stray}"):
        load(edit_tensors(tmp_path, lambda old: old | {stray: torch.ones(1)}))


@pytest.mark.parametrize("name", ["llama", "olmoe"])
def test_a_bias_with_no_place_is_left_out_only_if_it_is_zero(name, tmp_path):
    """AutoGPTQ stores such zeros."""
    bias, folder = "model.layers.1.self_attn.q_proj.bias", save_tiny_model(tmp_path, name)
    assert_matches(edit_tensors(folder, lambda old: old | {bias: torch.zeros(72)}))
    with pytest.raises(SetupError, match=f"such as {bias}"):
        load(edit_tensors(folder, lambda old: old | {bias: torch.ones(72)}))


@pytest.mark.parametrize("name", ["llama", "olmoe"])
def test_more_layers_than_the_config_says(name, tmp_path):
    with pytest.raises(SetupError, match=r"no place for .* such as model\.layers\.1\."):
        load(edit_config(save_tiny_model(tmp_path, name), num_hidden_layers=1))


def test_the_fallback_leaves_out_layers_that_only_draft(tmp_path):
    folder = edit_config(save_tiny_model(tmp_path, "olmoe"), num_hidden_layers=1)
    assert_matches(edit_config(folder, num_nextn_predict_layers=1))


THETA = {"rope_type": "default", "rope_theta": 1e6}


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "olmoe", "gemma3"])
@pytest.mark.parametrize(
    ("added", "meant"),
    [
        (YARN, YARN),
        ({"type": "linear", "factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        # DeepSeek-R1-0528-Qwen3-8B's, which cancels YaRN's own gain.
        (YARN | {"attn_factor": 0.8782488562869419}, YARN | {"attention_factor": 1.0}),
    ],
)
def test_rope_scaling_added_to_rope_parameters_keeps_theta(name, added, meant, tmp_path):
    def parameters(rope):
        return {"full_attention": rope, "sliding_attention": THETA} if name == "gemma3" else rope

    ours = save_tiny_model(tmp_path / "ours", name, head_dim=18, rope_parameters=parameters(THETA))
    theirs = shutil.copytree(ours, tmp_path / "theirs")
    edit_config(theirs, rope_parameters=parameters(THETA | meant))
    assert_matches(edit_config(ours, rope_scaling=added), theirs)


@pytest.mark.parametrize("model_type", ["llama", "olmoe"])
@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"rope_theta": 7, "rope_parameters": THETA}, "rope_theta twice, as 7 and as 1000000"),
        ({"rope_theta": 7, "rope_scaling": YARN | {"rope_theta": 5}}, "rope_theta twice"),
        ({"rope_scaling": YARN | {"rope_theta": 5}, "rope_parameters": THETA}, "rope_theta twice"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_type": "llama3"}}, "rope_type twice"),
        ({"rope_scaling": {"type": "yarn", "attn_factor": 0.9}}, "attn_factor"),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_rope_settings_that_disagree_are_refused(model_type, keys, phrase, is_wrapped, tmp_path):
    config = {"model_type": model_type} | keys
    config = {"model_type": "llava", "text_config": config} if is_wrapped else config
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=phrase):
        check_config(tmp_path)


@pytest.mark.parametrize("wrapper", ["qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("keys", [{"rope_scaling": YARN}, {"rope_theta": 7}])
def test_a_rope_setting_outside_text_config_is_refused(wrapper, keys, tmp_path):
    config = {"model_type": wrapper, "text_config": {"rope_parameters": THETA}} | keys
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="outside text_config"):
        check_config(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": None, "rope_theta": 5, "rope_parameters": {"rope_theta": 5}},
        {"rope_scaling": YARN, "rope_theta": 5},
        {"rope_scaling": YARN, "text_config": {"rope_scaling": YARN}},
        {"rope_scaling": "yarn", "text_config": 3},
    ],
)
def test_settings_that_agree_stay_as_they_are(config):
    assert settle_rope(config) == config
