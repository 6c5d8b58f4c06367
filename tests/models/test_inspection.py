"""What `inspect` says of a config is what loading does."""

import json

import pytest

from tests.models.checkpoints import edit_config, save_tiny_vision_model
from tests.support import quantized_checkpoints as write
from tests.support.server import run_tokenmill
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.step import PAGE_SIZE
from tokenmill.errors import SetupError
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.inspection import inspect_model
from tokenmill.models.loader import ModelOptions, load_model

REFERENCE = BackendOptions("reference")


def configs_of(folder):
    (copy := folder.with_name("configs")).mkdir()
    (copy / "config.json").write_bytes((folder / "config.json").read_bytes())
    return copy


@pytest.mark.parametrize(
    ("name", "options", "served", "said"),
    [
        ("gemma3", {}, "tuned", "Gemma"),
        ("qwen3_5_moe", {"kv_cache_dtype": "int8", "context_length": 99}, "tuned", "Qwen"),
        ("olmoe", {}, "batched", "batched on the paged cache"),
        ("untuned_lfm2", {}, "single", "one request at a time"),
    ],
)
def test_the_way_and_the_sizes_are_those_of_loading(name, options, served, said, tmp_path):
    folder, options = save_tiny_model(tmp_path / "model", name), ModelOptions(REFERENCE, **options)
    found, model = inspect_model(configs_of(folder), options), load_model(folder, options)
    assert (found.served, found.weight_format, found.fits) == (served, "float32", True)
    assert said in model.info.description
    assert found.context_length == model.info.context_length
    budget = model.cache_budget()
    assert found.kv_bytes_per_token * PAGE_SIZE == budget.page_bytes + budget.window_page_bytes
    stored = (folder / "model.safetensors").stat().st_size
    assert found.weight_bytes == pytest.approx(stored, rel=0.04)


@pytest.mark.parametrize(
    ("name", "writer", "pattern", "weight_format"),
    [
        ("llama", write.awq, write.PROJECTIONS, "AWQ int4"),
        ("gpt_oss", write.gpt_oss_mxfp4, write.GPT_OSS_EXPERTS, "MXFP4"),
    ],
)
def test_a_quantized_model_needs_what_loading_asks_for(
    name, writer, pattern, weight_format, tmp_path, monkeypatch
):
    folder = save_tiny_model(tmp_path / "model", name, hidden_size=96, intermediate_size=160)
    write.quantize_folder(folder, *writer(), pattern)
    asked = []
    monkeypatch.setattr("tokenmill.models.memory.check_fits", lambda size, *_: asked.append(size))
    options = ModelOptions(BackendOptions("cpu"))
    load_model(folder, options).close()
    found = inspect_model(configs_of(folder), options)
    assert found.weight_format == weight_format
    assert [found.weight_bytes] == pytest.approx(asked, rel=0.02)


def test_a_vision_model_needs_room_for_its_tower(tmp_path):
    folder = save_tiny_vision_model(tmp_path / "model", "qwen3_vl", "qwen3_vl")
    found = inspect_model(configs_of(folder), ModelOptions(REFERENCE))
    stored = sum(each.num_bytes for each in open_checkpoint(folder).tensors.values())
    assert found.weight_bytes == pytest.approx(stored, rel=0.01)
    assert "vision tower" in found.notes[0]


def test_a_refusal_is_in_the_words_of_loading(tmp_path):
    options = ModelOptions(kv_cache_dtype="int8")
    with pytest.raises(SetupError) as refusal:
        load_model(save_tiny_model(tmp_path, "bloom"), options)
    found = inspect_model(tmp_path, options)
    assert (found.served, found.reason) == ("refused", str(refusal.value))


def test_the_command_exits_with_0_for_a_model_too_large_and_for_a_refused_one(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 1000000000}')
    result = run_tokenmill("inspect", str(tmp_path), cwd=tmp_path)
    assert result.returncode == 0
    assert "Served    tuned" in result.stdout
    assert "Fits      no" in result.stdout
    edit_config(tmp_path, quantization_config={"quant_method": "hqq"})
    result = run_tokenmill("inspect", str(tmp_path), "--json", cwd=tmp_path)
    found = json.loads(result.stdout)
    assert (result.returncode, found["served"], found["weight_bytes"]) == (0, "refused", None)
    assert "(hqq)" in found["reason"]
