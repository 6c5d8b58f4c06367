"""Embedders and rerankers against transformers, on the reference and the C kernels."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny_encoders import (
    DECODERS,
    ENCODERS,
    modules,
    oracle_outputs,
    random_texts,
    relative_errors,
    save_tiny_embedder,
    save_tiny_reranker,
)
from tokenmill.backends.protocol import BackendOptions
from tokenmill.errors import SetupError
from tokenmill.models.loader import check_config
from tokenmill.models.options import ModelOptions
from tokenmill.models.pooling.loader import load_pooling_model

TOLERANCES = {"reference": 1e-5, "cpu": 2e-3}


def run(folder, texts, backend="reference", **options):
    options = ModelOptions(BackendOptions(backend), **options)
    with closing(load_pooling_model(folder, options)) as model:
        assert model.info.backend == backend
        together = model.run(texts, lambda: None)
        alone = np.concatenate([model.run([each], lambda: None) for each in texts])
    assert together.tobytes() == alone.tobytes()
    return together


@pytest.mark.parametrize("name", [*ENCODERS, *DECODERS])
def test_an_embedder_agrees_with_transformers_and_has_the_same_bits_in_a_batch(tmp_path, name):
    folder = save_tiny_embedder(tmp_path, name, ["cls", "mean", "lasttoken"])
    texts = random_texts(1, 333, 2, 65, 17, 130)
    expected = [np.concatenate([h[0], h.mean(0), h[-1]]) for h in oracle_outputs(folder, texts)]
    for backend, tolerance in TOLERANCES.items():
        assert relative_errors(run(folder, texts, backend), expected).max() < tolerance


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ENCODERS),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True}),
    ],
)
def test_a_reranker_agrees_with_transformers(tmp_path, name, changes):
    folder, texts = save_tiny_reranker(tmp_path, name, **changes), random_texts(9, 300, 40, 3)
    logits = oracle_outputs(folder, texts, transformers.AutoModelForSequenceClassification)
    expected = 1 / (1 + np.exp(-np.stack([*logits])))
    assert np.ptp(expected) > 0.02
    for backend, tolerance in TOLERANCES.items():
        assert np.abs(run(folder, texts, backend) - expected).max() < tolerance


def test_the_other_modes_and_a_dense_module_skip_the_prompt(tmp_path):
    keys = ("weightedmean_tokens", "max_tokens", "mean_sqrt_len_tokens")
    files = {
        "modules.json": modules({"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}),
        "1_Pooling/config.json": {f"pooling_mode_{key}": True for key in keys},
        "2_Dense/config.json": {"in_features": 144, "out_features": 7, "bias": True},
    }
    folder, layer = save_tiny_embedder(tmp_path, files=files), torch.nn.Linear(144, 7)
    weights = {f"linear.{name}": each / 8 for name, each in layer.state_dict().items()}
    save_file(weights, folder / "2_Dense/model.safetensors")
    (text,) = random_texts(20)
    kept = next(oracle_outputs(folder, [text]))[4:]
    weighted = np.arange(5, 21) @ kept / np.arange(5, 21).sum()
    pooled = np.concatenate([kept.max(0), kept.sum(0) / 4, weighted])
    expected = np.tanh(weights["linear.weight"].numpy() @ pooled + weights["linear.bias"].numpy())
    assert relative_errors(run(folder, [text._replace(num_skipped=4)]), expected) < 1e-5


def test_a_masked_language_model_with_the_first_names_of_its_norms_is_pooled_by_its_mean(tmp_path):
    folder, texts = save_tiny_embedder(tmp_path), random_texts(12)
    expected, stored = run(folder, texts), load_file(folder / "model.safetensors")
    (folder / "modules.json").unlink()
    older = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in stored.items()
    }
    save_file(older, folder / "older")
    (folder / "older").replace(folder / "model.safetensors")
    assert run(folder, texts).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.05), ("int4", 0.4)])
def test_quantized_weights_keep_their_bits_in_a_batch(tmp_path, quantize, tolerance):
    folder = save_tiny_embedder(tmp_path, hidden_size=64, intermediate_size=128)
    texts = random_texts(5, 300, 70)
    errors = relative_errors(run(folder, texts, "cpu", quantize=quantize), run(folder, texts))
    assert 1e-3 < errors.max() < tolerance


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", {}, "no list"),
        ("modules.json", modules({"": "Transformer", "1_X": "SpladePooling"}), "SpladePooling"),
        ("modules.json", modules({"": "Transformer", "9_Pooling": "Pooling"}), "is missing"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "no pooling mode median"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "do not describe"),
        ("sentence_bert_config.json", {"query_length": 8}, "set query_length"),
        ("sentence_bert_config.json", {"config_args": {"is_decoder": True}}, "set is_decoder"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_roberta_config.json", {"tokenizer_args": {"do_lower_case": 0}}, "do_lower_case"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "do not describe"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"model_type": "t5"}, "its type is 't5'"),
        ("config.json", {"auto_map": {"AutoModel": "own.JinaBertModel"}}, "its own model code"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_its_configs(tmp_path, file, content, message):
    files = {
        "config.json": {"model_type": "bert"},
        "modules.json": modules({"": "Transformer", "1_Pooling": "Pooling"}),
        "1_Pooling/config.json": {},
    }
    (tmp_path / "1_Pooling").mkdir()
    files[file] = files[file] | content if file == "config.json" else content
    for name, value in files.items():
        (tmp_path / name).write_text(json.dumps(value))
    with pytest.raises(SetupError, match=message):
        check_config(tmp_path)


@pytest.mark.parametrize(
    ("head", "message"),
    [("SequenceClassification", "2 labels"), ("TokenClassification", "neither")],
)
def test_other_heads_are_not_taken_for_embedders(tmp_path, head, message):
    config = {"model_type": "bert", "architectures": [f"BertFor{head}"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=message):
        check_config(tmp_path)
