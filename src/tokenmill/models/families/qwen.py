"""The Qwen families."""

from dataclasses import replace

from tokenmill.models.families.family import LLAMA_LIKE, QUERY_KEY_NORMS, Family, TensorNames

QWEN2 = Family(
    "Qwen2",
    "Qwen2ForCausalLM",
    LLAMA_LIKE
    | {
        "vocab_size": 151_936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "max_window_layers": 28,
        "layer_types": None,
    },
    qkv_bias=True,
)

QWEN3 = Family(
    "Qwen3",
    "Qwen3ForCausalLM",
    {**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    tensors=TensorNames(query_key_norms=QUERY_KEY_NORMS),
)

_QWEN3_LIKE = LLAMA_LIKE | {"vocab_size": 151_936, "attention_bias": False}
_EXPERT_LAYERS = {"decoder_sparse_step": 1, "mlp_only_layers": None}

QWEN3_MOE = Family(
    "Qwen3 MoE",
    "Qwen3MoeForCausalLM",
    _QWEN3_LIKE
    | _EXPERT_LAYERS
    | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    tensors=QWEN3.tensors,
    fixed={"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
)

QWEN3_VL = Family(
    "Qwen3-VL",
    "Qwen3VLTextModel",
    _QWEN3_LIKE
    | {
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 128_000,
        "rope_theta": 500_000.0,
    },
    tensors=QWEN3.tensors,
    rope_options={"mrope_section": (24, 20, 20), "mrope_interleaved": True},
)

QWEN3_VL_MOE = replace(
    QWEN3_VL,
    name="Qwen3-VL MoE",
    class_name="Qwen3VLMoeTextModel",
    defaults={
        **QWEN3_VL.defaults,
        **_EXPERT_LAYERS,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": None,
        "tie_word_embeddings": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
    },
)

QWEN3_5 = Family(
    "Qwen 3.5",
    "Qwen3_5ForCausalLM",
    _QWEN3_LIKE
    | {
        "vocab_size": 248_320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    tensors=QWEN3.tensors,
    norm_offset=1.0,
    output_gate=True,
    fixed={"hidden_act": "silu", "attn_output_gate": True, "output_gate_type": "silu"},
    rope_options={"mrope_section": (11, 11, 10), "mrope_interleaved": True},
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    name="Qwen 3.5 MoE",
    class_name="Qwen3_5MoeForCausalLM",
    defaults={
        **QWEN3_5.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    tensors=replace(
        QWEN3.tensors,
        mlp_in=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        mlp_out="mlp.shared_expert.down_proj",
    ),
    fixed={**QWEN3_5.fixed, "mlp_only_layers": [], "decoder_sparse_step": 1},
)
