"""The Gemma families."""

from dataclasses import replace

from tokenmill.models.families.family import LLAMA_LIKE, QUERY_KEY_NORMS, Family, TensorNames

_GEMMA_LIKE = LLAMA_LIKE | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window": 4096,
    "layer_types": None,
}

GEMMA2 = Family(
    "Gemma 2",
    "Gemma2ForCausalLM",
    _GEMMA_LIKE
    | {
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    spellings={"hidden_act": "hidden_activation"},
    tensors=TensorNames(
        attention_out_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out_norm="post_feedforward_layernorm",
    ),
    norm_offset=1.0,
    scales_embedding=True,
)

GEMMA3 = replace(
    GEMMA2,
    name="Gemma 3",
    class_name="Gemma3ForCausalLM",
    defaults=_GEMMA_LIKE
    | {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    tensors=replace(GEMMA2.tensors, query_key_norms=QUERY_KEY_NORMS),
)

_GEMMA4_LIKE = _GEMMA_LIKE | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window_pattern": 6,
    "final_logit_softcapping": None,
    "scale_attn_weights": False,
    "per_layer_config": None,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}

GEMMA4 = replace(
    GEMMA3,
    name="Gemma 4",
    class_name="Gemma4ForCausalLM",
    defaults=_GEMMA4_LIKE
    | {
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "use_bidirectional_attention": None,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "pad_token_id": 0,
        "enable_moe_block": False,
        "num_experts": None,
        "num_experts_per_tok": None,
        "moe_intermediate_size": None,
    },
    spellings={**GEMMA3.spellings, "num_experts_per_tok": "top_k_experts"},
    tensors=replace(GEMMA3.tensors, router="router.proj", layer_scale="layer_scalar"),
    norm_offset=0.0,
    value_norm=True,
    ends_in_full_attention=True,
    default_rope={
        "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1_000_000.0,
            "partial_rotary_factor": 0.25,
        },
    },
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    class_name="Gemma4UnifiedForCausalLM",
    defaults=_GEMMA4_LIKE
    | {
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    },
    fixed={"enable_moe_block": False, "hidden_size_per_layer_input": 0},
)
