"""Each reader gives the matrix that its format stands for, or refuses it by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.checkpoints import edit_config, edit_tensors
from tests.support import quantized_checkpoints as write
from tokenmill.errors import SetupError
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.weights.formats.methods import read_scheme

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
WRITERS = {
    "AWQ": write.awq,
    "AWQ with a short last group": lambda: write.awq(128),
    "GPTQ": write.gptq,
    "GPTQ v2": lambda: write.gptq(version="gptq_v2"),
    "GPTQ desc_act": lambda: write.gptq(group_size=64, sym=True, desc_act=True),
    "GPTQ by row": lambda: write.gptq(bits=8, group_size=-1),
    "GPTQ 2 bits": lambda: write.gptq(bits=2),
    "GPTQ 3 bits": lambda: write.gptq(bits=3, desc_act=True),
    "FP8 by tensor": write.fp8,
    "FP8 by row": lambda: write.fp8(by_row=True, key="weight_scale"),
    "FP8 by block": lambda: write.fp8(block=[64, 128], extra="activation_scale"),
    "ModelOpt NVFP4": write.modelopt_nvfp4,
    "W4A16": lambda: write.compressed_tensors("W4A16", group_size=32),
    "W4A16_ASYM": lambda: write.compressed_tensors("W4A16_ASYM", group_size=32),
    "W3A16": lambda: write.compressed_tensors("W3A16", group_size=32, symmetric=False),
    "W8A16": lambda: write.compressed_tensors("W8A16", group_size=32),
    "W8A8": lambda: write.compressed_tensors("W8A8"),
    "W8A8 with zeros": lambda: write.compressed_tensors("W8A8", symmetric=False),
    "W8A8 by tensor": lambda: write.compressed_tensors("W8A8", strategy="tensor"),
    "W4A8": lambda: write.compressed_tensors("W4A8", group_size=32),
    **{
        preset: lambda preset=preset: write.compressed_tensors(preset)
        for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16")
    },
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    generator = torch.Generator().manual_seed(0)
    shapes = {f"{UP}.weight": (160, 96), f"{DOWN}.weight": (96, 160), f"{UP}.bias": (160,)}
    tensors = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def assert_reads_as(folder, widened):
    checkpoint, expected = open_checkpoint(folder), load_file(widened / "model.safetensors")
    assert checkpoint.tensors.keys() == expected.keys()
    for name, values in expected.items():
        assert values.std() > 0.01
        assert (checkpoint.tensors[name].format is None) == name.endswith("bias")
        torch.testing.assert_close(checkpoint.read(name, values.shape), values, rtol=0, atol=1e-7)
    return checkpoint


def refusal(folder):
    with pytest.raises(SetupError) as caught:
        checkpoint = open_checkpoint(folder)
        for name in checkpoint.tensors:
            checkpoint.load(name)
    return str(caught.value)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_format_gives_its_own_dequantization(folder, kind):
    assert_reads_as(folder, write.quantize_folder(folder, *WRITERS[kind]()))


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("kind", ["FP8 by block", "FP8_DYNAMIC"])
def test_fp8_activations_are_offered_only_if_the_config_declares_them(folder, kind, is_declared):
    pack, settings = WRITERS[kind]()
    for part in () if is_declared else (settings, *settings.get("config_groups", {}).values()):
        part.update(activation_scheme=None, input_activations=None)
    write.quantize_folder(folder, pack, settings)
    assert open_checkpoint(folder).load(f"{UP}.weight").format.has_fp8_activations == is_declared


def test_compressed_tensors_with_reordered_groups(folder):
    """Earlier versions of the library wrote `weight_g_idx`, and this one cannot."""
    pack, settings = WRITERS["W4A16"]()

    def reordered(weight, seed):
        tensors, values = pack(weight, seed)
        old = torch.arange(weight.shape[1]) // 32
        new, scales = old.roll(7), tensors["weight_scale"]
        return tensors | {"weight_g_idx": new.int()}, values / scales[:, old] * scales[:, new]

    assert_reads_as(folder, write.quantize_folder(folder, reordered, settings))


def test_gptqmodel_stores_an_fp8_scale_as_a_divisor(folder):
    pack, settings = write.fp8(by_row=True)

    def inverted(weight, seed):
        tensors, values = pack(weight, seed)
        return tensors | {"weight_scale_inv": 1 / tensors["weight_scale_inv"][:, 0]}, values

    settings |= {"weight_scale_semantics": "inverse", "fmt": "float8_e4m3fn"}
    assert_reads_as(folder, write.quantize_folder(folder, inverted, settings))


@pytest.mark.parametrize(
    ("kind", "file", "content"),
    [
        ("GPTQ", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("AWQ", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("W8A8", "config.json", None),
    ],
)
def test_settings_where_early_tools_left_them(folder, kind, file, content):
    pack, settings = WRITERS[kind]()
    widened = write.quantize_folder(folder, pack, None)
    (folder / file).write_text(json.dumps(content or {"compression_config": settings}), "utf-8-sig")
    assert_reads_as(folder, widened)


@pytest.mark.parametrize(
    ("kind", "packing"),
    [("GPTQ", "auto_round:gptq"), ("GPTQ v2", "auto_round"), ("AWQ", "auto_round:auto_awq")],
)
def test_auto_round_names_its_packing(folder, kind, packing):
    settings = {"quant_method": "auto-round", "packing_format": packing, "sym": False}
    settings |= {"bits": 4, "group_size": 128}
    settings["extra_config"] = {UP: {"group_size": 32}, r".*down_proj": {"group_size": 32}}
    assert_reads_as(folder, write.quantize_folder(folder, WRITERS[kind]()[0], settings))


def mixed(first, second):
    """For `DOWN` and `UP`."""
    return lambda weight, seed: (first if weight.shape[0] == 96 else second)[0](weight, seed)


def test_gptq_with_other_settings_for_some_modules(folder):
    usual, wide = write.gptq(), write.gptq(bits=8, group_size=16)
    settings = usual[1] | {"dynamic": {r"+:.*\.up_proj": {"bits": 8, "group_size": 16}}}
    assert_reads_as(folder, write.quantize_folder(folder, mixed(usual, wide), settings))


def test_compressed_tensors_with_two_groups_under_another_prefix(folder):
    usual, wide = WRITERS["W4A16"](), WRITERS["FP8_DYNAMIC"]()
    group = wide[1]["config_groups"]["group_0"]
    targets = ["model.language_model.layers.0.mlp.up_proj"]
    usual[1]["config_groups"]["group_1"] = group | {"targets": targets}
    assert_reads_as(folder, write.quantize_folder(folder, mixed(usual, wide), usual[1]))


def test_modelopt_mixes_formats_in_a_file_of_its_own_and_says_what_is_not_applied(folder):
    pack = mixed(write.modelopt_nvfp4(), write.fp8(key="weight_scale", extra="k_scale"))
    widened = write.quantize_folder(folder, pack, None)
    layers = {UP: {"quant_algo": "FP8"}, "model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    content = {"quantization": settings | {"kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))
    activations, cache = assert_reads_as(folder, widened).notes
    assert "round activations" in activations
    assert "KV cache are not applied" in cache


@pytest.mark.parametrize(
    ("kind", "changes", "phrase"),
    [
        ("AWQ", {"group_size": 64}, "its scales has shape"),
        ("AWQ", {"quant_method": "gptq"}, "is not quantized as config.json says"),
        ("AWQ", {"version": "gemv"}, "packed for gemv"),
        ("AWQ", {"group_size": 0}, "group size of 0"),
        ("AWQ", {"adapter": {"name": "lora", "rank": 8}}, "the setting 'adapter'"),
        ("GPTQ", {"rotation": "hadamard"}, "the setting 'rotation'"),
        ("GPTQ", {"quant_method": "auto-round", "spinquant_config": {"r4": True}}, "spinquant"),
        ("MXFP4A16", {"rotation_config": {"block_size": 32}}, "the setting 'rotation_config'"),
        ("GPTQ", {"bits": 8}, "its qweight has shape"),
        ("GPTQ", {"sym": True}, "zero points are not in the middle"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "packed as marlin"),
        ("GPTQ", {"dynamic": {"+:(": {}}}, "is not as gptq writes it"),
        ("FP8 by block", {"weight_block_size": [32, 32]}, "weight_scale_inv has shape"),
        ("FP8 by block", {"fmt": "e5m2"}, "fmt is e5m2"),
        ("ModelOpt NVFP4", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ("ModelOpt NVFP4", {"quant_algo": "FP8"}, "its weight is U8"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (
            "W4A16",
            {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "transforms of the activations",
        ),
    ],
)
def test_a_config_that_is_not_followed_is_refused(folder, kind, changes, phrase):
    pack, settings = WRITERS[kind]()
    write.quantize_folder(folder, pack, settings | changes)
    assert phrase in refusal(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "phrase"),
    [
        ("FP8 by tensor", {f"{UP}.weight_scale_inv": None}, "up_proj is not quantized as"),
        ("ModelOpt NVFP4", {f"{UP}.pre_quant_scale": torch.ones(96)}, "with a pre_quant_scale"),
        ("AWQ", {"model.layers.0.mlp.act.scales": torch.ones(160)}, "scales an activation"),
        ("GPTQ", {f"{UP}.g_idx": torch.full((96,), 3)}, "groups that it has no scales for"),
    ],
)
def test_a_tensor_that_would_change_the_answer_is_never_skipped(folder, kind, changes, phrase):
    write.quantize_folder(folder, *WRITERS[kind]())
    edit_tensors(folder, lambda old: {k: v for k, v in (old | changes).items() if v is not None})
    assert phrase in refusal(folder)


def test_floats_under_a_config_that_was_left_behind_are_served_with_a_note(folder):
    edit_config(folder, quantization_config=write.awq()[1])
    (note,) = open_checkpoint(folder).notes
    assert "every weight is stored in floats" in note


@pytest.mark.parametrize(
    ("kind", "key", "pattern"),
    [
        ("AWQ", "modules_to_not_convert", "up_proj"),
        ("GPTQ", "dynamic", r"-:.*\.up_proj"),
        ("FP8 by block", "modules_to_not_convert", UP),
        ("ModelOpt NVFP4", "ignore", "model.language_model.layers.0.mlp.up*"),
        ("W4A16", "ignore", "re:.*up_proj$"),
    ],
)
def test_each_spelling_of_an_ignore_list(folder, kind, key, pattern):
    settings = WRITERS[kind]()[1] | {key: {pattern: {}} if key == "dynamic" else [pattern]}
    scheme = read_scheme(read_config(edit_config(folder, quantization_config=settings)))
    assert (scheme.skips(UP), scheme.skips(DOWN)) == (True, False)
