"""Llama, and the families that differ little from it."""

from tokenmill.models.families.family import LLAMA_LIKE, Family, TensorNames

LLAMA = Family(
    "Llama", "LlamaForCausalLM", LLAMA_LIKE | {"attention_bias": False, "mlp_bias": False}
)

MISTRAL = Family(
    "Mistral",
    "MistralForCausalLM",
    LLAMA_LIKE
    | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "layer_types": None,
    },
)

_MISTRAL_LIKE = LLAMA_LIKE | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}

MIXTRAL = Family(
    "Mixtral",
    "MixtralForCausalLM",
    _MISTRAL_LIKE
    | {
        "max_position_embeddings": 131_072,
        "rope_theta": 1_000_000.0,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    spellings={"num_experts": "num_local_experts"},
    tensors=TensorNames(router="block_sparse_moe.gate"),
    fixed={"norm_topk_prob": True},
)

MINISTRAL3 = Family(
    "Ministral 3",
    "Ministral3ForCausalLM",
    _MISTRAL_LIKE
    | {
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
    },
    default_rope={
        "rope_type": "yarn",
        "rope_theta": 1_000_000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
    rope_options={"llama_4_scaling_beta": 0.0, "max_position_embeddings": None},
)

SMOLLM3 = Family(
    "SmolLM3",
    "SmolLM3ForCausalLM",
    {
        **LLAMA.defaults,
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000.0,
        "tie_word_embeddings": True,
        "sliding_window": None,
        "use_sliding_window": False,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
)

GRANITE = Family(
    "Granite",
    "GraniteForCausalLM",
    {
        **LLAMA.defaults,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    },
)

GRANITE_MOE = Family(
    "Granite MoE",
    "GraniteMoeForCausalLM",
    {**GRANITE.defaults, "num_experts": 8, "num_experts_per_tok": 2},
    spellings=MIXTRAL.spellings,
    tensors=TensorNames(router="block_sparse_moe.router.layer"),
    fixed={"norm_topk_prob": True, "shared_intermediate_size": 0},
)

PHI3 = Family(
    "Phi-3",
    "Phi3ForCausalLM",
    LLAMA_LIKE
    | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
    },
    tensors=TensorNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)),
    rope_aliases={"su": "longrope", "yarn": "longrope"},
)
