"""The terms in which a family is described."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    router: str = "mlp.gate"
    sinks: str | None = None
    layer_scale: str | None = None
    """A stored number that multiplies the residual stream after each layer."""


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
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys that the family takes for granted. Another value is unsupported."""
    default_rope: Mapping[str, Any] = field(default_factory=dict)
    """For a config with no `rope_parameters` or `rope_scaling`."""
    rope_options: Mapping[str, Any] = field(default_factory=dict)
    """What the family reads there beside the scaling's own options, with defaults."""
    ends_in_full_attention: bool = False
    value_norm: bool = False
    output_gate: bool = False
    """Whether each query head's rows are followed by those of a gate on its result."""
    expert_biases: bool = False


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

LLAMA_LIKE = {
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

QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
