"""Weights reach the back end as they are stored, whatever transformers does to their tensors."""

import inspect
import logging
import math
import re
import shutil
from operator import attrgetter

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

from benchmarks.tiny_families import save_tiny_family
from tests.models.checkpoints import FLOAT32_ROUNDING, edit_config, edit_tensors, load
from tests.support import quantized_checkpoints as write
from tests.support.scoring import errors_against_transformers
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import rows
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.fallback import loader, packed
from tokenmill.models.inspection import inspect_model
from tokenmill.models.options import ModelOptions

DISTINCT_TOKENS = list(range(8, 58))
"""Sparse attention breaks ties between repeated tokens as it likes."""


@pytest.fixture
def formats(monkeypatch, caplog):
    """The names of the formats in which `reference` gets matrices, with their counts of weights."""
    counts, make = {}, rows.Matrix.__init__

    def count(self, weight, *rest, **named):
        name = getattr(weight.format, "name", weight.format)
        counts[name] = counts.get(name, 0) + weight.shape.numel()
        make(self, weight, *rest, **named)

    monkeypatch.setattr(rows.Matrix, "__init__", count)
    caplog.set_level(logging.INFO)
    yield counts
    assert not [each for each in caplog.get_records("call") if "a copy of it" in each.message]


def assert_stays_packed(folder, widened, formats):
    errors = errors_against_transformers(load(folder), widened, DISTINCT_TOKENS)
    assert errors.max() < FLOAT32_ROUNDING
    stored = {}
    for info in open_checkpoint(folder).tensors.values():
        if info.format:
            stored[info.format.name] = stored.get(info.format.name, 0) + math.prod(info.shape)
    assert stored
    assert {name: count for name, count in formats.items() if name != "float"} == stored


def deepseek_v4(experts):
    """As DeepSeek stores it: scales are powers of two, and named `scale`."""
    _, settings = write.fp8(block=[32, 32])
    mxfp4, _ = write.gpt_oss_mxfp4()

    def dense(weight, seed):
        codes = (weight * 64).to(torch.float8_e4m3fn)
        grid = torch.full([-(-size // 32) for size in weight.shape], 2**-6)
        return {"weight": codes, "scale": grid.to(torch.float8_e8m0fnu)}, codes.float() / 64

    def expert(weight, seed):
        if experts == "NVFP4":
            return write.modelopt_nvfp4()[0](weight, seed)
        tensors, values = mxfp4(weight.T[None], seed)
        codes, scales = tensors["_blocks"][0].flatten(1), tensors["_scales"][0]
        stored = {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
        return stored, values[0].T

    return dense, expert, settings | ({"moe_quant_algo": experts} if experts == "NVFP4" else {})


@pytest.mark.parametrize("experts", ["MXFP4", "NVFP4"])
def test_deepseek_v4_under_its_own_names(experts, tmp_path, formats):
    save_tiny_family("deepseek_v4", folder := tmp_path / "model")
    own = {"embed_tokens": "embed", "lm_head": "head", "model.": ""}
    rename = lambda name: re.sub("|".join(own), lambda found: own[found[0]], name)  # noqa: E731
    edit_tensors(folder, lambda old: {rename(name): each for name, each in old.items()})
    dense, expert, settings = deepseek_v4(experts)
    names = sorted(load_file(folder / "model.safetensors"))

    def pack(weight, seed):
        return (expert if ".experts." in names[seed] else dense)(weight, seed)

    pattern = r".*(attn\.w(q_.|kv|o_.)|indexer\.wq_b|\.w[123])\.weight"
    widened = write.quantize_folder(folder, pack, settings, pattern)
    assert_stays_packed(edit_config(folder, expert_dtype="fp4"), widened, formats)
    assert formats.keys() == {"float", "FP8", experts}


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        ("glm_moe_dsa", lambda: write.fp8(block=[32, 32])),
        ("glm_moe_dsa", write.modelopt_nvfp4),
        ("minimax_m3_vl_text", write.modelopt_nvfp4),
        ("olmoe", lambda: write.gptq(desc_act=True)),
        ("falcon", write.awq),
    ],
)
def test_tensors_that_transformers_stacks_and_joins(family, writer, tmp_path, formats):
    save_tiny_family(family, folder := tmp_path / "model")
    assert_stays_packed(folder, write.quantize_folder(folder, *writer()), formats)


def test_llama4_whose_tools_store_each_expert_apart(tmp_path, formats):
    def apart(old):
        new = {name: each for name, each in old.items() if each.ndim < 3}
        for name in old.keys() - new.keys():
            parent, _, both = name.rpartition(".")
            parts = both.removesuffix("_proj").split("_")
            for part, stack in zip(parts, old[name].mT.chunk(len(parts), 1), strict=True):
                for at, each in enumerate(stack):
                    new[f"{parent}.{at}.{part}_proj.weight"] = each.clone().contiguous()
        return new

    def stacked(old):
        new = {name: each for name, each in old.items() if ".experts." not in name}
        for parent in {name.split(".experts.")[0] + ".experts" for name in old.keys() - new.keys()}:
            gate, up, down = (
                torch.stack([old[f"{parent}.{at}.{part}_proj.weight"].T for at in range(4)])
                for part in ("gate", "up", "down")
            )
            new |= {f"{parent}.gate_up_proj": torch.cat([gate, up], 2), f"{parent}.down_proj": down}
        return new

    save_tiny_family("llama4_text", folder := tmp_path / "model")
    widened = write.quantize_folder(edit_tensors(folder, apart), *write.fp8(by_row=True))
    assert_stays_packed(folder, edit_tensors(widened, stacked), formats)


@pytest.mark.parametrize(
    "family", ["aria_text", "dots1", "dbrx", "jetmoe", "llama4_text", "deepseek_v4", "openai-gpt"]
)
def test_layers_of_their_own_kind_run_on_the_cpu_kernels(family, tmp_path, formats):
    save_tiny_family(family, tmp_path)
    model = load(tmp_path, "cpu")
    assert errors_against_transformers(model, tmp_path, DISTINCT_TOKENS).max() < 0.01


@pytest.mark.parametrize("family", ["rwkv", "zaya"])
def test_models_that_change_their_own_weights(family, tmp_path):
    save_tiny_family(family, tmp_path)
    edit_config(tmp_path, **{"rescale_every": 2} if family == "rwkv" else {})
    assert errors_against_transformers(load(tmp_path), tmp_path).max() < FLOAT32_ROUNDING


def test_a_layer_that_reads_its_childs_weight_gets_floats(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    save_tiny_family("mamba", tmp_path)
    assert errors_against_transformers(load(tmp_path, "cpu"), tmp_path).max() < 0.01
    assert "layers.0.mixer.dt_proj.weight in a way that needs a copy" in caplog.text


def test_floats_need_no_file_and_are_refused_without_room(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    stock = save_tiny_family("openai-gpt", folder := tmp_path / "model").transformer
    ours = load(folder, "cpu")._network.module.transformer
    shutil.rmtree(folder)
    table = ours.tokens_embed.weight
    assert torch.allclose(table[7, :], stock.tokens_embed.weight[7], atol=1e-4)
    assert "a copy of it" not in caplog.text
    for name in ("tokens_embed.weight", "h.0.mlp.c_fc.weight", "h.0.attn.c_proj.weight"):
        assert torch.allclose(attrgetter(name)(ours) * 1, attrgetter(name)(stock), atol=1e-4)
    monkeypatch.setattr(packed, "free_device_bytes", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"no room to use transformer\.h\.1"):
        ours.h[1].mlp.c_fc.weight * 1


def test_experts_that_compute_something_else_stay_transformers_own(tmp_path, monkeypatch):
    forward = inspect.unwrap(OlmoeExperts.forward)
    monkeypatch.setattr(OlmoeExperts, "forward", lambda *given: forward(*given) * 1.1)
    save_tiny_family("olmoe", tmp_path)
    assert errors_against_transformers(load(tmp_path), tmp_path).max() < FLOAT32_ROUNDING


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe"])
def test_quantize_rounds_as_for_a_tuned_family(name, quantize, tmp_path):
    folder, ids = save_tiny_model(tmp_path, name), DISTINCT_TOKENS
    tuned = load(folder, quantize=quantize)
    forced = load(edit_config(folder, mlp_bias=True), quantize=quantize)
    assert forced.info.backend == "transformers"
    errors = [errors_against_transformers(each, folder, ids) for each in (tuned, forced)]
    assert errors[0].max() > 0.01
    assert (errors[0] - errors[1]).abs().max() < FLOAT32_ROUNDING


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_inspect_says_what_set_up_checks(quantize, tmp_path, monkeypatch):
    save_tiny_family("glm_moe_dsa", folder := tmp_path / "model")
    pack, settings = write.modelopt_nvfp4()
    settings |= {"ignore": ["lm_head", "*self_attn*"]}
    write.quantize_folder(folder, pack, settings, r".*mlp\..*_proj\.weight")
    checked = []
    monkeypatch.setattr(loader, "check_fits", lambda needed, *rest: checked.append(needed))
    load(folder, "cpu", quantize=quantize).close()
    found = inspect_model(folder, ModelOptions(BackendOptions("cpu"), quantize=quantize))
    assert [found.weight_bytes] == checked
    assert "NVFP4" in found.weight_format
