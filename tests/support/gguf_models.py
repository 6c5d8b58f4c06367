"""A tiny random model for each GGUF architecture, with widths that hold whole blocks."""

import copy

import torch
import transformers

from tests.support.tiny_models import TUNED, VOCAB_SIZE, WINDOW, randomize

_SIZES = TUNED["llama"] | {"hidden_size": 64, "intermediate_size": 96}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 32}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW}
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 2.0}
_MROPE = {"rope_type": "default", "rope_theta": 900.0, "mrope_interleaved": True}
_QWEN35 = {"head_dim": 32, "layer_types": [_LINEAR, _FULL], "full_attention_interval": 2}
_QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_QWEN35 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
_QWEN35 |= {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6}
_LONGROPE |= {"long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0]}
_GRANITE4 = _GRANITE | {"layer_types": [_LINEAR, _FULL], "shared_intermediate_size": 32}
_GRANITE4 |= {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
_NEMOTRON = {"head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 48, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 16, "chunk_size": 16, "layer_norm_epsilon": 0.01}
_LFM2 = {"layer_types": ["conv", _FULL], "rope_theta": 900.0, "norm_eps": 0.01}
_LATENT = TUNED["deepseek_v3"] | {"hidden_size": 64, "intermediate_size": 96}
_LATENT |= {"moe_intermediate_size": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32}

MODELS = {
    "llama": ("llama", "llama", {"num_attention_heads": 8, "attention_bias": True}),
    "llama2": ("llama", "llama", {"num_key_value_heads": 4}),
    "llama3": (
        "llama",
        "llama",
        TUNED["llama3"] | {"num_key_value_heads": 1} | {"hidden_size": 64, "intermediate_size": 96},
    ),
    "mixtral": ("llama", "mixtral", _EXPERTS),
    "ministral3": (
        "mistral3",
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", "granite", _GRANITE),
    "granitemoe": ("granitemoe", "granitemoe", _GRANITE | _EXPERTS),
    "granite4": ("granitehybrid", "granitemoehybrid", _GRANITE4 | _EXPERTS),
    "granite4_plain": (
        "granite",
        "granitemoehybrid",
        _GRANITE4
        | {"layer_types": [_FULL] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "nemotron_h": (
        "nemotron_h_moe",
        "nemotron_h",
        _NEMOTRON
        | {"hybrid_override_pattern": "M*E", "n_routed_experts": 4, "routed_scaling_factor": 1.5}
        | {"moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 64}
        | {"moe_latent_size": 32},
    ),
    "lfm2": ("lfm2", "lfm2", _LFM2 | {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2moe", "lfm2_moe", _LFM2 | _QWEN_EXPERTS | {"num_dense_layers": 1}),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 32, "rope_parameters": _YARN}),
    "qwen3_moe": (
        "qwen3moe",
        "qwen3_moe",
        _QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    ),
    "qwen3_5": ("qwen35", "qwen3_5_text", _QWEN35),
    "qwen3_5_moe": (
        "qwen35moe",
        "qwen3_5_moe_text",
        _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "qwen3_next": (
        "qwen3next",
        "qwen3_next",
        _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64, "rope_parameters": None},
    ),
    "glm4_moe": (
        "glm4moe",
        "glm4_moe",
        TUNED["glm4_moe"]
        | {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 32},
    ),
    "deepseek_v3": ("deepseek2", "deepseek_v3", _LATENT),
    "deepseek_v2": (
        "deepseek2",
        "deepseek_v2",
        _LATENT
        | {"q_lora_rank": None, "scoring_func": "softmax", "topk_method": "group_limited_greedy"}
        | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "minimax_m2": ("minimax-m2", "minimax_m2", _EXPERTS | {"head_dim": 32, "rotary_dim": 16}),
    "gemma2": (
        "gemma2",
        "gemma2",
        _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "rope_parameters": TUNED["gemma3"]["rope_parameters"]},
    ),
    "gemma4": (
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
    "gemma4_moe": (
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0},
    ),
    "phi3": (
        "phi3",
        "phi3",
        {"partial_rotary_factor": 0.75, "sliding_window": WINDOW}
        | {"original_max_position_embeddings": 32, "rope_parameters": _LONGROPE},
    ),
    "gpt2": ("gpt2", "gpt2", TUNED["gpt2"] | {"n_embd": 64, "n_ctx": 512}),
    "gpt_oss": (
        "gpt-oss",
        "gpt_oss",
        _EXPERTS
        | {
            "head_dim": 16,
            "sliding_window": WINDOW,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
}
"""Each has its GGUF architecture, its model type, and config keys."""
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}}
UNTUNED = {
    "stablelm": ("stablelm", "stablelm", {"partial_rotary_factor": 0.5, "use_qkv_bias": True}),
    "starcoder2": ("starcoder2", "starcoder2", _ROPE),
    "qwen2_moe": (
        "qwen2moe",
        "qwen2_moe",
        _ROPE | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "nemotron": ("nemotron", "nemotron", _ROPE | {"head_dim": 16, "partial_rotary_factor": 0.5}),
    "bloom": ("bloom", "bloom", {"n_layer": 2, "n_head": 4}),
    "mamba": ("mamba", "mamba", {"intermediate_size": 128, "state_size": 8}),
}
_INSIDE_VISION_MODELS = {
    "qwen3_vl": (
        "qwen3vl",
        "qwen3",
        {"head_dim": 32, "rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}},
    ),
    "gemma4_unified": (
        "gemma4",
        "gemma4_unified_text",
        _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
ALL_MODELS = MODELS | UNTUNED | _INSIDE_VISION_MODELS


def tiny_oracle(name, **changes):
    """One of `MODELS`, in transformers."""
    _, model_type, keys = ALL_MODELS[name]
    keys = ({} if name == "gpt2" else _SIZES) | keys | {"model_type": model_type} | changes
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return randomize(transformers.AutoModelForCausalLM.from_config(config, **options))
