"""The keys of a GGUF file's architecture, and those of transformers that most families share."""

from typing import Any

import numpy as np

from tokenmill.weights.gguf.header import Header

Config = dict[str, Any]

FULL = "full_attention"
_REQUIRED: Any = object()
_MAX_LAYERS = 1024

_WITHOUT_EFFECT = {
    "attention.causal",
    "attention.value_length",
    "attention.value_length_swa",
    "context_length",
    "expert_group_count",
    "expert_group_used_count",
    "feed_forward_length",
    "n_deepstack_layers",
    "rope.dimension_count_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "vocab_size",
}
"""Keys that repeat what others or the tensors' shapes say, or that only images need."""


class Metadata:
    """Remembers which keys were asked for."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.architecture = str(header.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self._values = {
            key.removeprefix(prefix): value
            for key, value in header.metadata.items()
            if key.startswith(prefix)
        }
        self.unread = self._values.keys() - _WITHOUT_EFFECT
        self.freqs_are_scaling = True
        """A family that gives the tensor `rope_freqs` another meaning turns this off."""

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if default is _REQUIRED and key not in self._values:
            raise LookupError(f"{self.architecture}.{key} is missing")
        return self._values.get(key, default)

    def given(self, **keys: str) -> Config:
        """Gives the values of those keys that the file has, each under its keyword."""
        return {name: self(key) for name, key in keys.items() if key in self._values}

    def has(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    def shape(self, tensor: str) -> tuple[int, ...]:
        if not self.has(tensor):
            raise LookupError(f"the tensor {tensor} is missing")
        return self.header.tensors[tensor].shape

    def floats(self, tensor: str) -> list[float]:
        (count,), info = self.shape(tensor), self.header.tensors[tensor]
        dtype = {"F32": "<f4", "F16": "<f2"}[info.type.name]
        return np.fromfile(info.file, dtype, count, offset=info.start).astype(float).tolist()  # type: ignore[no-any-return]

    @property
    def num_layers(self) -> int:
        """Leaves out the blocks for predicting several tokens at once, which come last."""
        count: int = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < count <= _MAX_LAYERS:
            raise ValueError(f"it has {count} layers")
        return count

    def layer_types(self, key: str, kind: str, period: int) -> list[str]:
        """`key` flags each layer that is of this kind, or says how often one is not."""
        flags = self(key, period)
        if isinstance(flags, int):
            flags = [(index + 1) % flags for index in range(self.num_layers)]
        return [kind if flag else FULL for flag in flags[: self.num_layers]]


def decoder_keys(meta: Metadata, model_type: str, layer_norm_key: str | None = None) -> Config:
    hidden_size, num_heads = meta("embedding_length"), meta("attention.head_count")
    head_dim = meta("attention.key_length", hidden_size // num_heads)
    rope = _rope(meta)
    eps = "layer_norm_epsilon" if layer_norm_key else "layer_norm_rms_epsilon"
    if (rotated := meta("rope.dimension_count", head_dim)) != head_dim:
        # Nudged, because readers round the product down.
        rope["partial_rotary_factor"] = (rotated + 1e-6 * (head_dim % rotated > 0)) / head_dim
    if sections := meta("rope.dimension_sections", None):
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return meta.given(intermediate_size="feed_forward_length") | {
        "model_type": model_type,
        "hidden_size": hidden_size,
        "num_hidden_layers": meta.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": meta("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": meta("context_length"),
        layer_norm_key or "rms_norm_eps": meta(f"attention.{eps}"),
        "rope_parameters": rope,
        **({"attention_bias": True} if meta.has("blk.0.attn_output.bias") else {}),
        **({"mlp_bias": True} if meta.has("blk.0.ffn_down.bias") else {}),
    }


def expert_keys(meta: Metadata, count_key: str = "num_local_experts") -> Config:
    return {count_key: meta("expert_count"), "num_experts_per_tok": meta("expert_used_count")}


def routing_keys(meta: Metadata) -> Config:
    """For experts as DeepSeek has them, with llama.cpp's values for keys that are left out."""
    return expert_keys(meta, "n_routed_experts") | {
        "moe_intermediate_size": meta("expert_feed_forward_length"),
        "first_k_dense_replace": meta("leading_dense_block_count", 0),
        "n_shared_experts": meta("expert_shared_count", 0),
        "routed_scaling_factor": meta("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": meta("expert_weights_norm", False),
        "n_group": meta("expert_group_count", 0) or 1,
        "topk_group": meta("expert_group_used_count", 0) or 1,
    }


def expert_size(meta: Metadata) -> int:
    """Some early files leave the key out."""
    return int(meta("expert_feed_forward_length", meta.shape("blk.0.ffn_down_exps.weight")[2]))


def require_sigmoid_routing(meta: Metadata) -> None:
    if meta("expert_gating_func", 0) not in (0, 2):
        raise ValueError("its experts are not routed by sigmoid")


def _rope(meta: Metadata) -> Config:
    kind = meta("rope.scaling.type", "linear")
    factor = meta("rope.scaling.factor", meta("rope.scale_linear", 1.0)) or 1.0
    rope = {"rope_type": "default", "rope_theta": meta("rope.freq_base", 10_000.0)}
    if meta.has("rope_freqs.weight") and meta.freqs_are_scaling:
        # Llama 3's scaling, as a divisor for each frequency. LongRoPE has those too.
        factors = meta.floats("rope_freqs.weight")
        if kind != "none" and factor != 1:
            raise ValueError(f"it has both rope_freqs and {kind} scaling")
        return rope | _longrope(factors, factors, meta("context_length"), 1.0)
    if meta.has("rope_factors_long.weight"):
        short, long = (meta.floats(f"rope_factors_{each}.weight") for each in ("short", "long"))
        original = meta("rope.scaling.original_context_length")
        return rope | _longrope(short, long, original, meta("rope.scaling.attn_factor", 1.0))
    if kind == "none" or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return rope
    original = meta("rope.scaling.original_context_length", meta("context_length"))
    rope |= {"original_max_position_embeddings": original} | meta.given(
        beta_fast="rope.scaling.yarn_beta_fast",
        beta_slow="rope.scaling.yarn_beta_slow",
        attn_factor="rope.scaling.yarn_attn_factor",
        truncate="rope.scaling.yarn_truncate",
    )
    if strength := meta("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
    return rope


def _longrope(short: list[float], long: list[float], original: int, gain: float) -> Config:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "attention_factor": gain,
    }
