"""Whole quantized checkpoints give the logprobs of their widened weights in transformers."""

import shutil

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
from tests.support.tiny_models import VOCAB_SIZE, save_tiny_model
from tokenmill.errors import SetupError
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.loading.expert_names import ExpertReader
from tokenmill.weights.int4 import quantize_int4

SIZES = {"hidden_size": 96, "intermediate_size": 160}
NEMOTRON = SIZES | {"mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 48}
STACKS = write.GPT_OSS_EXPERTS
NEXT_PROJECTIONS = r".*_proj(_qkvz)?\.weight"
CASES = {
    "AWQ": ("qwen2", SIZES, write.awq, write.PROJECTIONS),
    "desc_act, fused": ("phi3", SIZES, lambda: write.gptq(desc_act=True), write.PROJECTIONS),
    "one part of a fused layer": ("llama", SIZES, write.gptq, r".*(k_proj|up_proj|lm_head).weight"),
    "FP8 experts": ("qwen3_moe", {}, lambda: write.fp8(block=[32, 32]), write.PROJECTIONS),
    "NVFP4 experts": ("mixtral", SIZES, write.modelopt_nvfp4, write.PROJECTIONS),
    "NVFP4 Mamba": ("nemotron_h", NEMOTRON, write.modelopt_nvfp4, write.PROJECTIONS),
    "MiniMax in FP8": ("minimax_m2", {}, lambda: write.fp8(block=[32, 32]), write.PROJECTIONS),
    "Qwen3-Next in FP8": ("qwen3_next", {}, lambda: write.fp8(block=[32, 32]), NEXT_PROJECTIONS),
    "MXFP4": ("gpt_oss", SIZES | {"intermediate_size": 96}, write.gpt_oss_mxfp4, STACKS),
}


def save(tmp_path, name, changes, writer, pattern):
    folder = save_tiny_model(tmp_path / "model", name, **changes)
    return folder, write.quantize_folder(folder, *writer(), pattern)


@pytest.mark.parametrize("case", CASES)
def test_a_tuned_family(case, tmp_path):
    folder, widened = save(tmp_path, *CASES[case])
    model = load(folder)
    assert model.info.backend == "reference"
    assert errors_against_transformers(model, widened).max() < FLOAT32_ROUNDING


@pytest.mark.parametrize("case", ["AWQ", "desc_act, fused", "FP8 experts", "MXFP4"])
def test_an_untuned_family(case, tmp_path):
    folder, widened = save(tmp_path, *CASES[case])
    model = load(edit_config(folder, mlp_bias=True))
    assert model.info.backend == "transformers"
    assert errors_against_transformers(model, widened).max() < FLOAT32_ROUNDING


@pytest.mark.parametrize(
    ("wrapper", "name", "writer"),
    [
        ("qwen3_5_moe", "qwen3_5_moe", lambda: write.fp8(block=[32, 32])),
        ("qwen3_5", "qwen3_5", write.gptq),
        ("gemma4", "gemma4_small", lambda: write.fp8(block=[16, 16])),
        ("mistral3", "ministral3", lambda: write.fp8(extra="activation_scale")),
    ],
)
def test_the_language_model_of_a_vision_checkpoint(wrapper, name, writer, tmp_path):
    """Their rows are regrouped after they are read, and gates and routers stay in floats."""
    folder = save_tiny_vision_model(tmp_path / "model", wrapper, name)
    widened = write.quantize_folder(folder, *writer(), rf"(?=.*language_model){write.PROJECTIONS}")
    model = load(folder)
    assert len(model.formats) > 1
    assert errors_against_transformers(model, widened).max() < FLOAT32_ROUNDING


def test_gpt2_whose_floats_are_stored_transposed(tmp_path):
    pack, settings = write.gptq()

    def transposed(weight, seed):
        tensors, values = pack(weight.T, seed)
        return tensors, values.T

    folder, widened = save(tmp_path, "gpt2", {}, lambda: (transposed, settings), r".*c_\w+.weight")
    for changes in ({}, {"mlp_bias": True}):
        model = load(edit_config(folder, **changes))
        assert errors_against_transformers(model, widened).max() < FLOAT32_ROUNDING


@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_that_are_quantized_as_stacks(is_transposed, tmp_path):
    """As transformers saves FP8, and as Qwen3-VL has it."""
    folder = save_tiny_model(tmp_path / "model", "qwen3_moe", save_original_format=False)
    if is_transposed:
        edit_tensors(
            folder, lambda old: {k: v.mT.contiguous() if v.ndim == 3 else v for k, v in old.items()}
        )
    pack, settings = write.fp8(block=[16, 16])

    def pack_stack(stack, seed):
        tensors, values = pack(stack, seed)
        return {"": tensors["weight"], "_scale_inv": tensors["weight_scale_inv"]}, values

    widened = write.quantize_folder(folder, pack_stack, settings, STACKS)
    size = open_checkpoint(folder).config["moe_intermediate_size"]
    for projection, shape in [("up_proj", (size, 72)), ("down_proj", (72, size))]:
        name = f"model.layers.1.experts.2.{projection}.weight"
        packed, floats = (
            ExpertReader(open_checkpoint(e)).read(name, shape)[1] for e in (folder, widened)
        )
        assert packed.format.name == "FP8"
        assert torch.equal(packed.dequantize(), floats.values)


def test_gpt_oss_as_unsloth_lists_its_experts(tmp_path):
    def listed(old):
        new = {name.replace("router.", "router.linear."): each for name, each in old.items()}
        for name in [name for name in new if ".experts." in name]:
            module, kind = name.removesuffix("_bias"), "bias" if "_bias" in name else "weight"
            for index, each in enumerate(new.pop(name)):
                new[f"{module}s.{index}.{kind}"] = each.t().contiguous().clone()
        return new

    oracle = save_tiny_model(tmp_path / "oracle", "gpt_oss")
    folder = edit_tensors(shutil.copytree(oracle, tmp_path / "model"), listed)
    assert errors_against_transformers(load(folder), oracle).max() < FLOAT32_ROUNDING


def test_experts_of_one_layer_in_two_formats_are_refused(tmp_path):
    folder, _ = save(tmp_path, "qwen3_moe", {}, write.fp8, r".*experts\.1\.up_proj.weight")
    with pytest.raises(SetupError, match="not in the format of the other experts"):
        load(folder)
    with pytest.raises(SetupError, match="not all in one format"):
        load(edit_config(folder, mlp_bias=True))


def test_memory_is_checked_by_the_packed_size(tmp_path, monkeypatch):
    folder, widened = save(
        tmp_path, "qwen2", SIZES | {"vocab_size": 16}, write.awq, write.PROJECTIONS
    )
    monkeypatch.setattr("tokenmill.backends.cpu.backend.free_host_bytes", lambda: 150_000)
    for changes in ({}, {"mlp_bias": True}):
        load(edit_config(folder, **changes), "cpu").close()
        with pytest.raises(SetupError, match=r"need 0\.3 MB .* TOKENMILL_QUANTIZE=int8 or int4"):
            load(edit_config(widened, **changes), "cpu")
        load(widened, "cpu", quantize="int4").close()


@pytest.mark.parametrize("name", ["gpt2", "qwen3_5_moe"])
def test_int4_at_load_rounds_the_matrices_and_leaves_gates_and_positions(name, tmp_path):
    def pack(weight, seed):
        if len(weight) == VOCAB_SIZE:
            return {}, quantize_int4(weight, True).dequantize()
        turn = torch.t if name == "gpt2" else torch.clone
        return {}, turn(quantize_int4(turn(weight), False).dequantize())

    folder = save_tiny_model(tmp_path / "model", name)
    model = load(folder, quantize="int4")
    pattern = r".*(_proj|_proj_qkv|_proj_z|c_attn|c_fc|wte|embed_tokens|lm_head)\.weight"
    widened = write.quantize_folder(shutil.copytree(folder, tmp_path / "copy"), pack, None, pattern)
    assert errors_against_transformers(model, widened).max() < FLOAT32_ROUNDING
