"""Files that bitsandbytes, torchao and auto-round wrote give what those tools load from them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.checkpoints import edit_config, edit_tensors, load
from tests.support.scoring import errors_against_transformers
from tests.weights.formats.test_readers import UP, refusal
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.inspection import inspect_model
from tokenmill.models.options import ModelOptions
from tokenmill.weights.formats.methods import read_scheme

SAMPLES = Path(__file__).with_name("samples")
FLOAT16, BFLOAT16, EXACT = 2**-11, 2**-8, 1e-6
"""We keep nested scales in float16, and auto-round widens to bfloat16."""
FORMATS = {
    "bnb-nf4": ("NF4", EXACT),
    "bnb-nf4-nested": ("NF4", FLOAT16),
    "bnb-fp4": ("bitsandbytes FP4", EXACT),
    "bnb-int8": ("bitsandbytes int8", EXACT),
    "torchao-int8": ("torchao int8", EXACT),
    "torchao-fp8": ("FP8", EXACT),
    "torchao-mixed": ("torchao int8 and FP8", EXACT),
    "auto-round-nvfp4": ("NVFP4", BFLOAT16),
    "auto-round-fp8": ("FP8", BFLOAT16),
    "auto-round-mx": ("MXFP4 and FP8", EXACT),
}


@pytest.mark.parametrize("sample", FORMATS)
def test_each_matrix_is_the_one_that_its_tool_loads(sample):
    checkpoint = open_checkpoint(SAMPLES / sample)
    products = load_file(SAMPLES / sample / "products.safetensors")
    probe, scheme = products.pop("probe"), read_scheme(checkpoint.config)
    assert len(products) == 7
    for name, expected in products.items():
        weight = checkpoint.load(name).dequantize()
        error = (weight @ probe[: weight.shape[1]] - expected).norm() / expected.norm()
        assert error < FORMATS[sample][1]
        is_float = checkpoint.tensors[name].format is None
        assert scheme.skips(name.removesuffix(".weight")) == is_float


@pytest.mark.parametrize("sample", FORMATS)
def test_inspect_names_the_format_from_the_config_alone(sample, tmp_path):
    shutil.copy(SAMPLES / sample / "config.json", tmp_path)
    options = ModelOptions(BackendOptions("cpu"))
    found, whole = inspect_model(tmp_path, options), inspect_model(SAMPLES / sample, options)
    assert (found.served, found.weight_format) == ("tuned", FORMATS[sample][0])
    # Rows of 32 split bitsandbytes' blocks of 64, which only the tensors show.
    is_split = sample in ("bnb-nf4", "bnb-fp4")
    assert found.weight_bytes == pytest.approx(whole.weight_bytes, rel=0.08 if is_split else 0.05)


@pytest.mark.parametrize("sample", ["bnb-nf4", "bnb-nf4-nested", "torchao-mixed"])
def test_the_cpu_kernels_run_them_packed(sample, tmp_path):
    checkpoint, config = open_checkpoint(SAMPLES / sample), read_config(SAMPLES / sample)
    floats = {
        name: checkpoint.read(name, e.shape).float() for name, e in checkpoint.tensors.items()
    }
    save_file(floats, tmp_path / "model.safetensors")
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(SAMPLES / sample, "cpu")
    assert FORMATS[sample][0].split()[0] in model.info.description
    assert errors_against_transformers(model, tmp_path).mean() < 0.02


def torchao(name, **options):
    return {"quant_type": {"default": {"_type": name, "_data": options}}}


@pytest.mark.parametrize(
    ("sample", "changes", "phrase"),
    [
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "it is in nf4, not fp4"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "af4"}, "(bitsandbytes' af4)"),
        ("bnb-nf4", {"load_in_8bit": True}, "its weight is U8"),
        ("bnb-int8", {"load_in_8bit": False}, "it has no quant_state"),
        ("torchao-int8", torchao("Int4WeightOnlyConfig"), "(torchao's Int4WeightOnlyConfig)"),
        ("torchao-int8", {"quant_type": "int8_weight_only"}, "before it saved safetensors"),
        ("torchao-int8", torchao("Int8WeightOnlyConfig", group_size=16), "weight_scale has shape"),
        (
            "torchao-int8",
            torchao("Int8WeightOnlyConfig", granularity={"_type": "PerRow", "_data": {"dim": 0}}),
            "PerRow{'dim': 0}",
        ),
        (
            "torchao-fp8",
            torchao("Float8WeightOnlyConfig", weight_dtype={"_data": "float8_e5m2"}),
            "(torchao's float8_e5m2)",
        ),
        ("auto-round-mx", {"data_type": "mx_int"}, "-bit mx_int in groups of 32)"),
        ("auto-round-fp8", {"data_type": "fp8_e5m2"}, "8-bit fp8_e5m2"),
        ("auto-round-nvfp4", {"data_type": "nvfp4_v2"}, "4-bit nvfp4_v2"),
    ],
)
def test_a_refusal_names_its_cause_and_does_not_offer_what_it_refuses(
    sample, changes, phrase, tmp_path
):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "model")
    settings = read_config(folder)["quantization_config"] | changes
    said = refusal(edit_config(folder, quantization_config=settings))
    assert phrase in said
    assert said.count(settings["quant_method"]) <= 1


STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"


def state(**changes):
    given = {"quant_type": "nf4", "blocksize": 64, "shape": [96, 32]} | changes
    return torch.tensor(list(json.dumps(given).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("sample", "changes", "phrase"),
    [
        ("bnb-nf4", {STATE: state()[:-1]}, "describes no matrix"),
        ("bnb-nf4", {STATE: state(blocksize=0)}, "describes no matrix"),
        ("bnb-nf4", {STATE: state(shape=[2, 48, 32])}, "describes no matrix"),
        ("bnb-nf4", {STATE: state(shape=[96, 64])}, "its weight has 1,536 bytes"),
        ("bnb-nf4", {STATE: state(blocksize=128)}, "its absmax has shape"),
        ("bnb-nf4", {f"{UP}.weight.quant_map": torch.linspace(-1, 1, 16)}, "the levels of nf4"),
        ("bnb-int8", {f"{UP}.weight_format": torch.tensor(2).byte()}, "a GPU's tiling"),
        ("torchao-int8", {f"{UP}._weight_act_pre_scale": torch.ones(32)}, "with a act_pre_scale"),
        ("torchao-int8", {f"{UP}._weight_zero_point": torch.ones(96, 1).char()}, "are not 0"),
    ],
)
def test_a_tensor_that_is_not_as_expected_is_refused(sample, changes, phrase, tmp_path):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "model")
    assert phrase in (said := refusal(edit_tensors(folder, lambda old: old | changes)))
    if STATE in changes:  # The others show only once the weights are read.
        assert inspect_model(folder, ModelOptions()).reason == said


def test_a_stack_of_experts_in_bitsandbytes_is_refused_as_such(tmp_path):
    """The names are those that `replace_parameter_4bit` saves."""
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    folder = shutil.copytree(SAMPLES / "bnb-nf4", tmp_path / "model")
    edit_tensors(folder, lambda old: {k.replace(f"{UP}.weight", stack): v for k, v in old.items()})
    assert "bitsandbytes over a whole stack of experts" in refusal(folder)
