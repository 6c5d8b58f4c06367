"""A model that cannot be served is refused with the cause and the cure."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers

from tests.models.checkpoints import edit_config, edit_tensors, load
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.fallback.plan import make_plan
from tokenmill.models.loader import ModelOptions, check_config
from tokenmill.models.memory import check_room
from tokenmill.models.tuned import load_tuned
from tokenmill.weights.checkpoint import SafetensorsCheckpoint


@pytest.fixture(scope="module", params=["llama", "bloom"])
def saved(request, tmp_path_factory):
    """A tuned model, and one for the fallback."""
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def whole(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def assert_refused(folder, *phrases, **options):
    with pytest.raises(SetupError) as refusal:
        load(folder, **options)
    for phrase in phrases:
        assert phrase in str(refusal.value)


def test_the_files_are_checked_before_anything_is_loaded(whole):
    (whole / "model.safetensors").write_bytes(b"")
    assert_refused(whole, "model.safetensors is truncated", "Download")


def test_a_missing_tensor_is_never_filled_with_random_numbers(whole):
    edit_tensors(whole, lambda tensors: {k: v for k, v in tensors.items() if ".1.mlp" not in k})
    assert_refused(whole, ".1.mlp", "Download")


def test_a_config_of_another_size(whole):
    assert_refused(edit_config(whole, vocab_size=400), "config.json", "these weights")


def test_a_config_that_is_missing_or_not_json(tmp_path):
    assert_refused(tmp_path, "no config.json", "TOKENMILL_MODEL")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "only an adapter", "whole model")
    (tmp_path / "config.json").write_text('{"model_type": ')
    assert_refused(tmp_path, "not valid JSON")


@pytest.mark.parametrize("method", ["hqq", "exl2"])
def test_a_kind_of_quantization_that_is_not_read(whole, method):
    edit_config(whole, quantization_config={"quant_method": method})
    assert_refused(whole, f"quantized ({method})", "16-bit checkpoint")


def test_quantized_tensors_that_the_config_does_not_mention(whole):
    def to_fp8(tensors):
        return {k: v.to(torch.float8_e4m3fn) if ".mlp" in k else v for k, v in tensors.items()}

    assert_refused(edit_tensors(whole, to_fp8), "quantized", "F8_E4M3", "16-bit checkpoint")


@pytest.mark.parametrize("changes", [{}, {"model_type": "homemade"}])
def test_remote_code_is_never_run(whole, changes):
    witness = whole / "ran"
    (whole / "homemade.py").write_text(f"open({str(witness)!r}, 'w')")
    auto_map = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.HomemadeLM"}
    assert_refused(edit_config(whole, auto_map=auto_map, **changes), "remote code", "Use a version")
    assert not witness.exists()


@pytest.mark.parametrize(
    ("model_type", "phrase"),
    [
        ("distilbert", "encoder-only"),
        ("electra", "encoder-only"),
        ("t5", "encoder-decoder"),
        ("vit", "does not generate text"),
    ],
)
def test_a_model_that_does_not_continue_text(tmp_path, model_type, phrase):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert_refused(tmp_path, phrase, model_type, "Use a causal language model")


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "quantization_config": {"quant_method": "awq", "bits": 3}},
        {"model_type": "llava", "text_config": {"quantization": {"bits": 4}}},
        {"model_type": "llama", "num_key_value_heads": 5},
        {"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "mine.HomemadeLM"}},
        {"model_type": "mixtral", "hidden_size": "wide"},
        *({"model_type": name} for name in ("distilbert", "t5", "vit", "novel", None)),
        [],
    ],
    ids=str,
)
def test_a_config_alone_is_refused_in_the_words_of_loading(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError) as early:
        check_config(tmp_path)
    assert_refused(tmp_path, str(early.value))


def test_a_sound_config_passes_without_weights_or_memory(whole, monkeypatch):
    (whole / "model.safetensors").unlink()
    monkeypatch.setattr("tokenmill.backends.machine.free_host_bytes", lambda: 0)
    assert check_config(whole) is None


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma3"},
        {"model_type": "gemma3_text"},
        {"model_type": "gemma3_text", "hidden_activation": "relu"},
        {"model_type": "llava", "text_config": {"model_type": "gemma3_text"}},
    ],
)
def test_gemma3_is_refused_by_its_config_on_a_gpu_with_no_bf16(config, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(SetupError, match="overflow float16") as early:
        check_config(tmp_path, ModelOptions())
    assert_refused(tmp_path, str(early.value), backend="auto")
    check_config(tmp_path)
    check_config(tmp_path, ModelOptions(BackendOptions("cpu")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    check_config(tmp_path, ModelOptions())


def test_a_decoder_made_bidirectional(tmp_path):
    assert_refused(save_tiny_model(tmp_path, "gemma3", use_bidirectional_attention=True), "encoder")


def test_an_unknown_model_type(whole):
    assert_refused(edit_config(whole, model_type="novel"), "'novel'", "upgrade transformers")


def test_a_model_too_large_for_memory_is_refused_before_a_matrix_is_read(whole, monkeypatch):
    def load_vector(checkpoint, name, *others, read=SafetensorsCheckpoint.load):
        assert len(checkpoint.tensors[name].shape) == 1
        return read(checkpoint, name, *others)

    monkeypatch.setattr("tokenmill.backends.machine.free_host_bytes", lambda: 200_000)
    monkeypatch.setattr(SafetensorsCheckpoint, "load", load_vector)
    needed = (whole / "model.safetensors").stat().st_size / 1e6
    assert_refused(whole, f"need {needed:.1f} MB", "0.2 MB is free", "smaller model")


def test_a_70b_llama_is_told_its_size_and_to_quantize(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.backends.machine.free_host_bytes", lambda: 80 * 10**9)
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128_256}
    edit_config(save_tiny_model(tmp_path), ["head_dim"], **sizes)
    assert_refused(tmp_path, "282.21 GB", "80.00 GB is free", "TOKENMILL_QUANTIZE=int8")


def test_a_gpus_slots_for_adapters_count_with_the_weights(tmp_path):
    checkpoint = open_checkpoint(save_tiny_model(tmp_path))
    card = mock.Mock(wraps=ReferenceBackend(), device=torch.device("cuda"))
    card.free_bytes = lambda: 2_000_000
    architecture = read_architecture(checkpoint.config)
    check_room(architecture, checkpoint, card, ModelOptions())
    with pytest.raises(SetupError, match=r"with 5\.8 MB of slots .* lower TOKENMILL_MAX_LORAS"):
        check_room(architecture, checkpoint, card, ModelOptions(BackendOptions(max_loras=8)))


def test_a_setting_that_the_fallback_lacks_is_not_ignored(tmp_path):
    save_tiny_model(tmp_path, "bloom")
    assert_refused(tmp_path, "TOKENMILL_KV_CACHE_DTYPE", "'bloom'", kv_cache_dtype="int8")
    assert_refused(tmp_path, "TOKENMILL_TENSOR_PARALLEL", "'bloom'", tensor_parallel=2)


def test_a_split_that_cannot_work(tmp_path):
    save_tiny_model(tmp_path, num_attention_heads=6, num_key_value_heads=3)
    assert_refused(tmp_path, "6 attention heads", "at most 6", tensor_parallel=7)


def test_more_ranks_than_gpus(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert_refused(tmp_path, "a GPU for each rank", "finds 1", tensor_parallel=2)


def test_room_is_checked_again_on_the_back_end_that_takes_over(tmp_path, monkeypatch, caplog):
    checkpoint, faulty = open_checkpoint(save_tiny_model(tmp_path)), ReferenceBackend()
    faulty.free_bytes, faulty.check = lambda: 10**9, lambda vocab_size: "A kernel is wrong."
    monkeypatch.setattr(ReferenceBackend, "free_bytes", lambda self: 1000)
    with pytest.raises(SetupError, match="too large"):
        load_tuned(read_architecture(checkpoint.config), checkpoint, faulty, ModelOptions())
    assert "A kernel is wrong." in caplog.text


def test_a_class_that_transformers_ships_under_another_spelling_needs_no_remote_code():
    """Kimi K2.5's is `Kimi_K25ForConditionalGeneration` there."""
    offered = {"AutoModelForCausalLM": "modeling_kimi_k25.KimiK25ForConditionalGeneration"}
    plan = make_plan({"model_type": "kimi_k25", "auto_map": offered}, ModelOptions(), "a test")
    assert plan.model_class.__name__ != "KimiK25ForConditionalGeneration"
