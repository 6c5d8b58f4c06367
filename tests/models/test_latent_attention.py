"""What is particular to latent attention. `deepseek_v3` is in the tests of all families."""

import json

import pytest
import torch

from tests.models.checkpoints import (
    FLOAT32_ROUNDING,
    edit_config,
    edit_tensors,
    load,
    save_tiny_vision_model,
)
from tests.support import quantized_checkpoints as write
from tests.support.scoring import errors_against_transformers
from tests.support.tiny_models import TUNED, save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.step import PAGE_SIZE
from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.config import UnsupportedError
from tokenmill.models.inspection import inspect_model
from tokenmill.models.options import ModelOptions

V2 = {"model_type": "deepseek_v2", "scoring_func": "softmax", "routed_scaling_factor": 1.5}
GLM = {"model_type": "glm4_moe_lite", "rope_parameters": None}
KIMI = {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "a.DeepseekV3ForCausalLM"}}


def error_of(model, oracle_folder):
    assert model.info.backend == "reference"
    return errors_against_transformers(model, oracle_folder).max()


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_interleave": False, "norm_topk_prob": False, "rms_norm_eps": 0.1},
        V2 | {"q_lora_rank": None},
        V2 | {"topk_method": "group_limited_greedy", "topk_group": 1},
        GLM,
        GLM | {"mlp_layer_types": ["sparse"] * 2},
    ],
)
def test_a_variant_matches_transformers(changes, tmp_path):
    save_tiny_model(tmp_path, "deepseek_v3", **changes)
    assert error_of(load(tmp_path), tmp_path) < FLOAT32_ROUNDING


def test_kimi_needs_none_of_the_code_that_it_names(tmp_path):
    plain, kimi = (save_tiny_vision_model(tmp_path / e, "kimi_k25", "deepseek_v3") for e in "ab")
    assert error_of(load(plain), plain) < FLOAT32_ROUNDING
    # As published. transformers saves the layers under its tower's word.
    edit_tensors(kimi, lambda old: {k.replace("l.blocks", "l.layers"): v for k, v in old.items()})
    text = json.loads((kimi / "config.json").read_text())["text_config"] | KIMI
    code = {"AutoModelForCausalLM": "b.KimiK25ForConditionalGeneration"}
    edit_config(kimi, text_config=text, auto_map=code)
    assert error_of(load(kimi), plain) < FLOAT32_ROUNDING
    assert read_architecture(text).family.name == "DeepSeek V3"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"kv_lora_rank": 96}, "kv_lora_rank is 96"),
        ({"attention_bias": True}, "attention_bias"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        (GLM | {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
    ],
)
def test_what_the_kernels_lack_is_named(changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        read_architecture(TUNED["deepseek_v3"] | changes)


def test_only_the_stated_layers_for_multi_token_prediction_are_left_out(tmp_path):
    extra = {"model.layers.2.eh_proj.weight": torch.ones(72, 144)}
    edit_tensors(save_tiny_model(tmp_path, "deepseek_v3"), lambda tensors: tensors | extra)
    assert load(tmp_path).info.backend == "reference"
    with pytest.raises(SetupError, match="no place for 1"):
        load(edit_config(tmp_path, num_nextn_predict_layers=0))


@pytest.mark.parametrize("writer", [lambda: write.fp8(block=[32, 32]), write.modelopt_nvfp4])
def test_quantized_blocks_that_straddle_heads(writer, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 32}
    folder = save_tiny_model(tmp_path / "model", "deepseek_v3", q_lora_rank=48, **sizes)
    widened = write.quantize_folder(folder, *writer(), r".*_proj(_with_mqa)?\.weight")
    assert error_of(load(folder), widened) < FLOAT32_ROUNDING


def test_each_rank_caches_one_latent_for_a_token_and_never_in_int8(tmp_path):
    def inspect(**options):
        return inspect_model(tmp_path, ModelOptions(BackendOptions("reference"), **options))

    per_token = 2 * (64 + 12) * 4
    budget = load(save_tiny_model(tmp_path, "deepseek_v3")).cache_budget()
    assert inspect().kv_bytes_per_token == budget.page_bytes // PAGE_SIZE == per_token
    assert inspect(tensor_parallel=2).kv_bytes_per_token == 2 * per_token
    assert inspect(kv_cache_dtype="int8").served == "refused"
    with pytest.raises(SetupError, match="KV_CACHE_DTYPE=int8 is not for DeepSeek V3"):
        load(tmp_path, kv_cache_dtype="int8")
