"""GGUF models against transformers in float32, on weights that the `gguf` package dequantizes."""

import numpy as np
import pytest
import torch

from tests.models.checkpoints import FLOAT32_ROUNDING, load
from tests.support.gguf_files import convert, largest_error, tokenizer_metadata, write_gguf
from tests.support.gguf_models import MODELS
from tokenmill import LLM
from tokenmill.errors import SetupError
from tokenmill.models.checkpoint import open_checkpoint, read_config

VECTOR = (np.ones(64, np.float32), "F32")


def by_turns(*kinds):
    """Neighbouring matrices get different types, so that fused projections mix them."""
    seen = []

    def type_of(name):
        seen.append(name)
        return kinds[len(seen) % len(kinds)]

    return type_of


def without(entries, *keys):
    return {key: value for key, value in entries.items() if key not in keys}


@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers(name, tmp_path):
    metadata, tensors, oracle = convert(name, by_turns("Q4_0", "Q5_1", "MXFP4", "F16", "Q8_0"))
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    assert open_checkpoint(path).notes == []
    assert largest_error(path, oracle) < FLOAT32_ROUNDING


@pytest.fixture(scope="module")
def k_quants(tmp_path_factory):
    kinds = by_turns("Q6_K", "Q4_K", "Q4_K", "Q2_K", "Q3_K", "Q5_K", "IQ4_XS", "IQ4_NL", "BF16")
    metadata, tensors, oracle = convert(
        "llama", kinds, hidden_size=256, intermediate_size=256, vocab_size=430
    )
    path = tmp_path_factory.mktemp("k") / "model.gguf"
    return write_gguf(path, metadata | tokenizer_metadata(), tensors), oracle


def test_k_quants_match_transformers(k_quants):
    assert largest_error(*k_quants) < FLOAT32_ROUNDING
    # The kernels round activations to 8 bits, as llama.cpp's do.
    assert largest_error(*k_quants, "cpu") < 0.15


def test_a_seed_gives_the_same_bytes_alone_and_in_a_batch(k_quants):
    requests = [{"prompt": "one two " * n, "seed": n, "max_tokens": 9} for n in (1, 7, 30)]
    with LLM(k_quants[0], kv_cache_tokens=1024, prefix_cache=False) as llm:
        alone = [llm.generate(**request).text for request in requests]
        assert [result.text for result in llm.batch(requests)] == alone
    assert len(set(alone)) == 3


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_small_types_stay_packed_in_any_mix(name, tmp_path):
    kinds = "IQ2_XXS IQ3_S IQ1_M TQ1_0 IQ2_XS Q1_0 IQ1_S IQ3_XXS TQ2_0 IQ2_S NVFP4"
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
    sizes |= {"moe_intermediate_size": 256, "num_experts": 4} if name == "qwen3_moe" else {}
    metadata, tensors, oracle = convert(name, by_turns(*kinds.split()), **sizes)
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    assert all(e.format or e.dtype == "F32" for e in open_checkpoint(path).tensors.values())
    assert largest_error(path, oracle) < FLOAT32_ROUNDING
    assert largest_error(path, oracle, "cpu") < 0.15


def test_nvfp4_is_multiplied_by_the_scale_of_its_matrix_or_expert(tmp_path):
    kinds = {"blk.0.attn_q.weight": "NVFP4", "blk.1.ffn_up_exps.weight": "NVFP4"}
    metadata, tensors, oracle = convert("qwen3_moe", lambda name: kinds.get(name, "F32"))
    stack = oracle.model.layers[1].mlp.experts.gate_up_proj.data.chunk(2, 1)[1]
    scales = np.linspace(0.7, 3, len(stack), dtype=np.float32)
    stack *= torch.tensor(scales)[:, None, None]
    tensors["blk.1.ffn_up_exps.scale"] = (scales, "F32")
    tensors["blk.0.attn_q.input_scale"] = (scales[:1], "F32")
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    assert largest_error(path, oracle) < FLOAT32_ROUNDING

    name = "model.layers.0.self_attn.q_proj.weight"
    plain = open_checkpoint(path).load(name).dequantize()
    write_gguf(path, metadata, tensors | {"blk.0.attn_q.scale": (scales[-1:], "F32")})
    assert torch.equal(open_checkpoint(path).load(name).dequantize(), 3 * plain)
    write_gguf(path, metadata, tensors | {"blk.0.attn_q.scale": (scales, "F32")})
    with pytest.raises(SetupError, match=r"attn_q\.scale is not one float for each matrix"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "whole", "parts", "axis"),
    [
        ("llama", "blk.1.attn_qkv", "attn_q attn_k attn_v", 0),
        ("qwen3_5", "blk.1.attn_qkv", "attn_q attn_k attn_v", 0),
        ("qwen3_5", "blk.0.attn_qkv_gate", "attn_qkv attn_gate", 0),
        ("qwen3_5", "blk.0.ssm_beta_alpha", "ssm_beta ssm_alpha", 0),
        ("qwen3_moe", "blk.0.ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", 1),
    ],
)
def test_projections_that_the_converter_fused_are_taken_apart(name, whole, parts, axis, tmp_path):
    metadata, tensors, oracle = convert(name, lambda name: "Q4_0")
    for suffix in (".weight", ".bias"):
        names = [whole[:6] + part + suffix for part in parts.split()]
        if names[0] in tensors:
            kind = tensors[names[0]][1]
            tensors[whole + suffix] = (
                np.concatenate([tensors.pop(n)[0] for n in names], axis),
                kind,
            )
    assert (
        largest_error(write_gguf(tmp_path / "m.gguf", metadata, tensors), oracle) < FLOAT32_ROUNDING
    )


@pytest.mark.parametrize(
    ("name", "architecture"), [("qwen3", "qwen3vl"), ("qwen3_moe", "qwen3vlmoe")]
)
def test_qwen3_vl_reads_text_as_qwen3_does(name, architecture, tmp_path):
    metadata, tensors, oracle = convert(name)
    metadata = {key.replace(MODELS[name][0], architecture): each for key, each in metadata.items()}
    metadata["general.architecture"] = architecture
    metadata[f"{architecture}.rope.dimension_sections"] = [6, 5, 5, 0]
    assert (
        largest_error(write_gguf(tmp_path / "m.gguf", metadata, tensors), oracle) < FLOAT32_ROUNDING
    )


@pytest.mark.parametrize("name", ["stablelm", "qwen2_moe"])
def test_a_family_that_is_not_tuned_runs_through_transformers(name, tmp_path):
    metadata, tensors, oracle = convert(name, by_turns("Q4_0", "Q8_0", "F16"))
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    assert largest_error(path, oracle, served_by="transformers") < FLOAT32_ROUNDING
    assert largest_error(path, oracle, "cpu", served_by="transformers") < 0.15


def test_a_block_that_only_drafts_tokens_is_left_out(llama, tmp_path):
    metadata = llama[0] | {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    path = write_gguf(
        tmp_path / "m.gguf", metadata, llama[1] | {"blk.2.nextn.enorm.weight": VECTOR}
    )
    assert largest_error(path, llama[2]) < FLOAT32_ROUNDING


@pytest.mark.parametrize(
    "name", ["blk.0.attn_q.scale", "blk.0.attn_k.bias", "blk.2.ffn_norm.weight"]
)
def test_a_tensor_that_is_never_loaded_is_an_error(llama, tmp_path, name):
    with pytest.raises(SetupError, match=f"holds the tensor {name}, which has no place"):
        load(write_gguf(tmp_path / "model.gguf", llama[0], llama[1] | {name: VECTOR}))


@pytest.mark.parametrize(
    ("changes", "missing", "complaint"),
    [
        ({}, "llama.embedding_length", "llama.embedding_length is missing"),
        ({}, "blk.1.ffn_up.weight", "no tensor for model.layers.1.mlp.up_proj.weight"),
        ({"llama.feed_forward_length": 128}, None, r"ffn_gate.weight as \[96, 64\]"),
        ({"llama.attention.head_count_kv": 2}, None, "attn_k.weight does not have 2 heads"),
        ({"llama.block_count": 2**30}, None, "it has 1073741824 layers"),
        ({"llama.pooling_type": 1}, None, "an embedding model"),
        ({"general.type": "adapter"}, None, "'adapter', and not a whole model"),
        ({"general.architecture": "clip"}, None, "a vision tower"),
        ({"general.architecture": "homemade"}, None, "architecture 'homemade'"),
    ],
)
def test_a_file_that_is_no_whole_model_is_explained(llama, tmp_path, changes, missing, complaint):
    metadata, tensors = without(llama[0] | changes, missing), without(llama[1], missing)
    with pytest.raises(SetupError, match=complaint):
        load(write_gguf(tmp_path / "model.gguf", metadata, tensors))


def test_gemma_3_as_ollama_converts_it(tmp_path):
    metadata, tensors, oracle = convert("gemma3")
    metadata["gemma3.rope.global.freq_base"] = metadata.pop("gemma3.rope.freq_base")
    metadata["gemma3.rope.local.freq_base"] = metadata.pop("gemma3.rope.freq_base_swa")
    metadata["gemma3.final_logit_softcapping"] = 30.0
    path = write_gguf(tmp_path / "text.gguf", metadata, tensors)
    assert largest_error(path, oracle) < FLOAT32_ROUNDING
    with pytest.raises(SetupError, match="only Ollama reads"):
        load(write_gguf(tmp_path / "m.gguf", metadata, tensors | {"v.post_ln.weight": VECTOR}))


def test_gemma_2_has_its_window_and_caps_where_the_file_does_not_say(llama, tmp_path):
    metadata = {key.replace("llama", "gemma2"): value for key, value in llama[0].items()}
    metadata["general.architecture"] = "gemma2"
    config = read_config(write_gguf(tmp_path / "model.gguf", metadata, llama[1]))
    keys = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    assert [config[key] for key in keys] == [4096, 50, 30]


@pytest.mark.parametrize(
    "key",
    ["attention.clamp_kqv", "logit_scale", "rope.scaling.attn_factor", "attn_logit_softcapping"],
)
def test_a_key_that_would_change_the_answers_is_refused_unless_it_is_off(llama, tmp_path, key):
    metadata, tensors, oracle = llama
    path = write_gguf(tmp_path / "on.gguf", metadata | {f"llama.{key}": 8.0}, tensors)
    with pytest.raises(SetupError, match=f"sets llama.{key}, which Tokenmill does not apply"):
        read_config(path)
    path = write_gguf(tmp_path / "off.gguf", metadata | {f"llama.{key}": 0.0}, tensors)
    assert largest_error(path, oracle) < FLOAT32_ROUNDING


def test_any_other_key_that_is_not_read_is_named(llama, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", llama[0] | {"llama.image_token_id": 8}, llama[1])
    assert open_checkpoint(path).notes == [
        "m.gguf sets llama.image_token_id, which is not applied."
    ]


@pytest.mark.parametrize(("architecture", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_queries_by_its_width(llama, tmp_path, architecture, layers):
    metadata = {key.replace("llama", architecture): value for key, value in llama[0].items()}
    metadata |= {"general.architecture": architecture, f"{architecture}.block_count": layers}
    metadata |= {f"{architecture}.attention.key_length": 128}
    config = read_config(write_gguf(tmp_path / "model.gguf", metadata, llama[1]))
    assert (config["head_dim"], config["query_pre_attn_scalar"]) == (128, 64 // 4)
