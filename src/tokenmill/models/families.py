"""How each tuned family differs from Llama, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


class UnsupportedError(Exception):
    """The decoder cannot run this config. The text completes "because ..."."""


@dataclass(frozen=True, slots=True)
class TensorNames:
    """A checkpoint's names for the modules. Several projections may be stored as one."""

    embedding: str = "embed_tokens"
    positions: str | None = None
    """A learned table, in place of rotary positions."""
    layers: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_key_norms: tuple[str, str] | None = None
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    final_norm: str = "norm"


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    class_name: str
    defaults: Mapping[str, Any]
    """The config keys that the family reads, with transformers' values for those left out."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Llama's name for a key, to the family's own."""
    tensors: TensorNames = TensorNames()
    qkv_bias: bool = False
    all_biases: bool = False
    gated_mlp: bool = True
    layer_norm: bool = False
    norm_offset: float = 0.0
    """Added to each norm's stored weight."""
    scales_embedding: bool = False
    transposed: bool = False
    """Whether projections are stored as `[in, out]`."""
    rope_aliases: Mapping[str, str] = field(default_factory=dict)


NEUTRAL: Mapping[str, Any] = {
    "add_cross_attention": False,
    "attention_bias": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "per_layer_config": None,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "sliding_window": None,
    "use_bidirectional_attention": False,
}
"""Features, switched off. One that is on, in a family that does not read it, is unsupported."""

_LLAMA_LIKE = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}

_LLAMA = Family(
    "Llama", "LlamaForCausalLM", _LLAMA_LIKE | {"attention_bias": False, "mlp_bias": False}
)

_MISTRAL = Family(
    "Mistral",
    "MistralForCausalLM",
    _LLAMA_LIKE
    | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "layer_types": None,
    },
)

_QWEN2 = Family(
    "Qwen2",
    "Qwen2ForCausalLM",
    _LLAMA_LIKE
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

_QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")

_QWEN3 = Family(
    "Qwen3",
    "Qwen3ForCausalLM",
    {**_QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    tensors=TensorNames(query_key_norms=_QUERY_KEY_NORMS),
)

_GEMMA_LIKE = _LLAMA_LIKE | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}

_GEMMA2 = Family(
    "Gemma 2",
    "Gemma2ForCausalLM",
    _GEMMA_LIKE
    | {
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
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

_GEMMA3 = replace(
    _GEMMA2,
    name="Gemma 3",
    class_name="Gemma3ForCausalLM",
    defaults=_GEMMA_LIKE
    | {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    tensors=replace(_GEMMA2.tensors, query_key_norms=_QUERY_KEY_NORMS),
)

_PHI3 = Family(
    "Phi-3",
    "Phi3ForCausalLM",
    _LLAMA_LIKE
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

_GPT2 = Family(
    "GPT-2",
    "GPT2LMHeadModel",
    {
        "vocab_size": 50257,
        "hidden_size": 768,
        "intermediate_size": None,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "hidden_act": "gelu_new",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    spellings={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "hidden_act": "activation_function",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    tensors=TensorNames(
        embedding="wte",
        positions="wpe",
        layers="h",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        final_norm="ln_f",
    ),
    all_biases=True,
    gated_mlp=False,
    layer_norm=True,
    transposed=True,
)

FAMILIES: Mapping[str, Family] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "phi3": _PHI3,
    "gpt2": _GPT2,
}
"""By `model_type`."""

VISION_WRAPPERS: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "llava": "llama",
    "mistral3": "mistral",
    "smolvlm": "llama",
}
"""Models that hold a plain language model, and its type where `text_config` names none."""
