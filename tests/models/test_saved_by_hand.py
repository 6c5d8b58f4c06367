"""Checkpoints as trainers and people leave them: the right answer, or a warning that says why."""

import re
from importlib.util import find_spec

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
from tokenmill.models.config_warnings import warn_of_rope_settings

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


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.name.endswith("config_warnings")]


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


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_an_adapter_beside_the_weights_is_left_out_with_a_warning(name, tmp_path, caplog):
    if name == "bloom" and find_spec("peft"):
        pytest.skip("transformers applies the adapter where peft is installed")
    plain, folder = (save_tiny_model(tmp_path / each, name) for each in ("plain", "adapted"))
    load(folder).close()
    assert not warnings(caplog)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    assert_matches(folder, plain)
    (warning,) = warnings(caplog)
    assert "adapter_config.json" in warning and "merge_and_unload" in warning


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "granitemoe", "gemma4_small", "qwen3_5_moe"])
def test_tensors_that_the_config_has_no_place_for(name, tmp_path, caplog):
    layer = "transformer.h.1." if name == "gpt2" else "model.layers.1."
    harmless = [layer + "self_attn.rotary_emb.inv_freq", layer + "attn.bias", "mtp.fc.weight"]
    if name == "gemma4_small":
        harmless.append("model.layers.3.self_attn.k_proj.weight")
    save_tiny_model(tmp_path, name)
    load(edit_tensors(tmp_path, lambda old: old | {each: torch.ones(1) for each in harmless}))
    assert not warnings(caplog)
    stray = layer + "mlp.down_proj.lora_A.weight"
    load(edit_tensors(tmp_path, lambda old: old | {stray: torch.ones(1)}))
    (warning,) = warnings(caplog)
    assert f"for 1 of the checkpoint's tensors, such as {stray}." in warning


@pytest.mark.parametrize("name", ["llama3", "gemma3", "mixtral", "olmoe"])
def test_rope_scaling_beside_rope_parameters(name, tmp_path, caplog):
    assert_matches(edit_config(save_tiny_model(tmp_path, name, head_dim=18), rope_scaling=YARN))
    (warning,) = warnings(caplog)
    assert "both rope_scaling and rope_parameters" in warning


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"text_config": {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 5}}}, "both"),
        ({"rope_scaling": YARN, "text_config": {"rope_theta": 5}}, "rope_scaling outside"),
        ({"rope_theta": 7, "rope_parameters": {"rope_theta": 5}}, "7 beside the 5 in rope_param"),
        # DeepSeek-R1-0528-Qwen3-8B's, which is meant to cancel YaRN's own factor.
        ({"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}}, '"attention_factor": 1 '),
    ],
)
def test_other_rope_settings_that_are_not_read(config, phrase, caplog):
    warn_of_rope_settings(config)
    (warning,) = warnings(caplog)
    assert phrase in warning


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": None, "rope_theta": 5, "rope_parameters": {"rope_theta": 5}},
        {"rope_scaling": YARN, "rope_parameters": YARN, "rope_theta": 5},
        {"rope_scaling": YARN, "text_config": {"rope_scaling": YARN}},
        {"rope_scaling": YARN | {"attn_factor": 0.9, "attention_factor": 1.0}},
        {"rope_scaling": "yarn", "text_config": 3},
    ],
)
def test_settings_that_agree_draw_no_warning(config, caplog):
    warn_of_rope_settings(config)
    assert not warnings(caplog)
