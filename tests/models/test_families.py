"""Every tuned family against transformers, on tiny random checkpoints."""

from unittest import mock

import pytest
import torch

from tests.models.checkpoints import (
    FLOAT32_ROUNDING,
    edit_config,
    edit_tensors,
    load,
    save_tiny_vision_model,
)
from tests.support.probes import randn
from tests.support.scoring import errors_against_transformers, one_sequence_batch, oracle_score
from tests.support.tiny_models import (
    TUNED,
    VOCAB_SIZE,
    WITH_EXPERTS,
    clearly_routed_tokens,
    load_oracle,
    oracle_logprobs,
    random_tokens,
    save_tiny_model,
)
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import SamplingMetadata, SamplingParams
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.options import ModelOptions
from tokenmill.models.tuned import load_tuned
from tokenmill.weights.weight import Weight

FLOAT16_CACHE_ROUNDING = 0.01
"""The `cpu` back end keeps keys and values in fp16, whatever the checkpoint."""


def assert_matches(folder, backend="reference", token_ids=None, **options):
    model = load(folder, backend, **options)
    assert model.info.backend == backend
    allowed = FLOAT32_ROUNDING if backend == "reference" else FLOAT16_CACHE_ROUNDING
    assert errors_against_transformers(model, folder, token_ids).max() < allowed


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", TUNED)
def test_a_family_matches_transformers(name, backend, tmp_path):
    save_tiny_model(tmp_path, name)
    may_tip = name in WITH_EXPERTS and backend == "cpu"
    token_ids = clearly_routed_tokens(load_oracle(tmp_path), 75) if may_tip else None
    assert_matches(tmp_path, backend, token_ids)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_an_fp16_checkpoint_is_not_rounded_to_bf16(name, backend, tmp_path):
    assert_matches(save_tiny_model(tmp_path, name, dtype=torch.float16), backend)


@pytest.mark.parametrize("name", TUNED)
def test_a_bf16_checkpoint_is_no_further_off_than_transformers_in_bf16(name, tmp_path):
    assert_matches(save_tiny_model(tmp_path, name, dtype=torch.bfloat16))
    ids = random_tokens(150)
    exact = oracle_score(load_oracle(tmp_path), ids)
    theirs = (oracle_score(load_oracle(tmp_path, torch.bfloat16), ids) - exact).abs()
    ours = errors_against_transformers(load(tmp_path, "cpu"), tmp_path, ids)
    # Rounding sends a few tokens to another expert, on either side, and those would swamp a mean.
    typical = torch.median if name in WITH_EXPERTS else torch.mean
    assert typical(ours) <= typical(theirs)


@pytest.mark.parametrize(
    ("in_fp32", "quantize", "formats", "kv_cache_dtype"),
    [
        ("norm", None, ["bf16"] * 10, torch.bfloat16),
        ("norm", "int8", ["int8"] * 10, torch.bfloat16),
        ("lm_head", None, ["float"] + ["bf16"] * 9, torch.float16),
        ("embed_tokens", None, ["bf16", "float"] + ["bf16"] * 8, torch.float16),
        ("1.self_attn.o_proj", None, ["bf16"] * 7 + ["float"] + ["bf16"] * 2, torch.float16),
        ("1.mlp", "int8", ["int8"] * 10, torch.float16),
    ],
)
def test_bf16_is_asked_for_where_it_is_stored(in_fp32, quantize, formats, kv_cache_dtype, tmp_path):
    """Most processors have no bf16 path, so on them no logprob would show a wrong choice."""
    save_tiny_model(tmp_path, dtype=torch.bfloat16)
    unread = {"model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(4, 4)}
    edit_tensors(
        tmp_path, lambda old: {k: v.float() if in_fp32 in k else v for k, v in old.items()} | unread
    )
    backend = mock.Mock(wraps=ReferenceBackend(), device=torch.device("cpu"))
    architecture = read_architecture(read_config(tmp_path))
    load_tuned(architecture, open_checkpoint(tmp_path), backend, ModelOptions(quantize=quantize))
    asked = [call.args[0] for call in backend.method_calls if call.args]
    assert [each.format for each in asked if isinstance(each, Weight)] == formats
    specs = [call.args[0] for call in backend.attention.call_args_list]
    assert [spec.kv_cache_dtype for spec in specs] == [kv_cache_dtype] * 2


@pytest.mark.parametrize("in_fp32", ["v_proj", "up_proj"])
def test_one_part_of_a_fused_layer_may_be_wider_than_the_others(in_fp32, tmp_path):
    plain = save_tiny_model(tmp_path / "plain", dtype=torch.bfloat16)
    mixed = edit_tensors(
        save_tiny_model(tmp_path / "mixed", dtype=torch.bfloat16),
        lambda old: {k: v.float() if in_fp32 in k else v for k, v in old.items()},
    )
    assert_matches(mixed)
    ours, all_bf16 = (errors_against_transformers(load(e, "cpu"), plain) for e in (mixed, plain))
    assert ours.mean() < max(1.5 * all_bf16.mean(), 1e-3)


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **options}}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"head_dim": 10, "num_key_value_heads": 1, "hidden_act": "gelu_fast"}),
        ("llama", rope("linear", factor=3.0)),
        ("llama", rope("dynamic", factor=3.0) | {"max_position_embeddings": 75}),
        ("llama", rope("yarn", factor=4.0, beta_fast=8, beta_slow=2, truncate=False)),
        ("llama", rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=0.5)),
        ("qwen2", rope("yarn", factor=4.0, attention_factor=0.8)),
        ("llama", rope("yarn", factor=4.0, finetuned=True)),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None}),
        ("gemma2", {"attn_logit_softcapping": None, "tie_word_embeddings": False}),
        ("gemma3", {"final_logit_softcapping": 2.0}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 51}),
        ("gpt2", {"scale_attn_weights": False, "reorder_and_upcast_attn": True}),
        ("llama", rope("proportional", partial_rotary_factor=0.5, factor=2.0)),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9, "no_rope_layers": [0, 1]}),
        ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 5}),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("gpt_oss", {"intermediate_size": 72, "swiglu_alpha": 1.1, "attention_bias": False}),
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2}),
        ("granite4", {"num_local_experts": 3, "intermediate_size": 40, "mamba_conv_bias": False}),
        ("granite4", {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}),
        ("nemotron_h", {"moe_latent_size": None, "hybrid_override_pattern": "E*M", "n_groups": 3}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_ffn_dim_multiplier": 1.3}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
        ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("gemma4", {"model_type": "gemma4_unified_text", "attention_bias": True}),
    ],
)
def test_a_config_feature_is_followed(name, changes, tmp_path):
    assert_matches(save_tiny_model(tmp_path, name, **changes))


OLD_SPELLINGS = {
    "llama2": {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {"rope_scaling": TUNED["llama3"]["rope_parameters"]},
    "mistral": {"rope_theta": 50.0, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": {"rope_theta": 50.0, "rope_scaling": None},
    "qwen3": {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    "gemma2": {"rope_theta": 50.0, "hidden_act": "gelu"},
    "gemma3": {
        "rope_theta": 700.0,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 3,
    },
    "phi3": {"rope_theta": 50.0, "partial_rotary_factor": 0.5},
    "gpt_oss": {"rope_theta": 50.0},
    "minimax_m2": {"rope_theta": 50.0, "rotary_dim": 6},
    "smollm3": {"rope_theta": 50.0, "no_rope_layers": None},
    "qwen3_5": {"rope_theta": 50.0, "full_attention_interval": 2},
    "granite4": {"layer_types": ["attention", "mamba"], "mamba_d_head": "auto"},
    "nemotron_h": {"hybrid_override_pattern": "M-M*E", "layers_block_type": None},
    "lfm2": {
        "rope_theta": 50.0,
        "intermediate_size": 9,
        "full_attn_idxs": [1],
        "block_ff_dim": 107,
    },
    "gemma4": {"global_head_dim": 24, "num_global_key_value_heads": 1},
}


@pytest.mark.parametrize("name", OLD_SPELLINGS)
def test_a_config_written_by_transformers_4(name, tmp_path):
    save_tiny_model(tmp_path, name)
    newer = ["rope_parameters", "partial_rotary_factor", "layer_types", "per_layer_config"]
    assert_matches(edit_config(tmp_path, newer, **OLD_SPELLINGS[name]))


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "mixtral", "granitemoe", "qwen3_5_moe", "minimax_m2"]
)
def test_experts_stored_as_transformers_5_holds_them(name, tmp_path):
    """The other tests have them as they were published: one by one, or under Granite's names."""
    save_tiny_model(tmp_path, name, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in open_checkpoint(tmp_path).tensors)
    assert_matches(tmp_path)


@pytest.fixture
def longrope(tmp_path):
    """Phi-3 as Microsoft spells it, stretched from `original` positions to 512."""

    def save(original):
        scaling = {
            "type": "longrope",
            "short_factor": [1.0 + index / 10 for index in range(9)],
            "long_factor": [2.0 + index for index in range(9)],
        }
        return edit_config(
            save_tiny_model(tmp_path, "phi3"),
            ["rope_parameters"],
            rope_scaling=scaling,
            partial_rotary_factor=0.75,
            original_max_position_embeddings=original,
        )

    return save


def test_longrope_serves_its_original_context_unless_more_is_asked_for(longrope):
    folder = longrope(original=80)
    info = load(folder).info
    assert info.context_length == 80
    assert "TOKENMILL_CONTEXT_LENGTH above that, up to 512" in info.description
    assert_matches(folder)


def test_longrope_in_a_long_context_uses_the_long_factors_from_the_first_chunk(longrope):
    assert_matches(longrope(original=40), context_length=200)


@pytest.mark.parametrize("save_original_format", [True, False])
@pytest.mark.parametrize(
    ("wrapper", "name"),
    [
        ("idefics3", "llama"),
        ("smolvlm", "llama"),
        ("llava", "mistral"),
        ("llava", "llama3"),
        ("gemma3", "gemma3"),
        ("mistral3", "mistral"),
        ("mistral3", "ministral3"),
        ("gemma4", "gemma4_small"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_vl_moe", "qwen3_vl_moe"),
        ("qwen3_5_moe", "qwen3_5_moe"),
    ],
)
def test_the_language_model_in_a_vision_checkpoint(wrapper, name, save_original_format, tmp_path):
    save_tiny_vision_model(tmp_path, wrapper, name, save_original_format=save_original_format)
    assert_matches(tmp_path)


@pytest.mark.parametrize("has_own_head", [False, True])
def test_mistral3_is_tied_by_default_unless_it_stores_a_head(has_own_head, tmp_path):
    """Mistral Small 3's config leaves the key out, and has a head of its own."""
    save_tiny_vision_model(tmp_path, "mistral3", "mistral")
    head = {"language_model.lm_head.weight": randn(VOCAB_SIZE, 72) / 8} if has_own_head else {}
    edit_tensors(tmp_path, lambda tensors: tensors | head)
    assert_matches(edit_config(tmp_path, ["tie_word_embeddings"]))


def test_the_layers_of_nemotron_that_only_draft_are_left_out(tmp_path):
    save_tiny_model(tmp_path, "nemotron_h", num_nextn_predict_layers=1)
    edit_tensors(tmp_path, lambda old: old | {"mtp.layers.0.enorm.weight": torch.ones(72)})
    assert "backbone.norm_f.weight" in open_checkpoint(tmp_path).tensors
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    ("name", "keys"), [("glm4_moe", {}), ("minimax_m2", {"num_mtp_modules": 3})]
)
def test_a_layer_for_multi_token_prediction_after_the_last_is_left_out(tmp_path, name, keys):
    extra = {"model.layers.2.enorm.weight": torch.ones(72)}
    assert_matches(edit_tensors(save_tiny_model(tmp_path, name, **keys), lambda old: old | extra))


def test_a_sharded_checkpoint(tmp_path):
    save_tiny_model(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    assert_matches(tmp_path)


def test_a_stored_output_layer_wins_over_a_config_that_says_tied(tmp_path):
    assert_matches(edit_config(save_tiny_model(tmp_path), tie_word_embeddings=True))


def test_a_tied_table_may_be_stored_as_the_output_layer(tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        return tensors

    assert_matches(edit_tensors(save_tiny_model(tmp_path, "llama3"), rename))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["gemma2", "gpt2", "granite"])
def test_given_embeddings_and_a_few_logit_rows(name, backend, tmp_path):
    oracle = load_oracle(save_tiny_model(tmp_path, name))
    ids, rows = random_tokens(40), [7, 39]
    given = oracle.get_input_embeddings()(torch.tensor(ids[5:30])).detach()
    batch = one_sequence_batch(ids[:5] + [-1] * 25 + ids[30:], 0, 40, rows, embeddings=[(5, given)])
    model = load(tmp_path, backend)
    model.open_cache(3)
    tokens = model.launch(batch, [SamplingMetadata(SamplingParams(), num_top=0)] * 2)()
    model.close()
    best = oracle_logprobs(oracle, ids)[rows].max(dim=1)
    assert [token.id for token in tokens] == best.indices.tolist()
    assert [token.logprob for token in tokens] == pytest.approx(
        best.values.tolist(), abs=FLOAT16_CACHE_ROUNDING
    )
