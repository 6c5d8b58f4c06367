"""Reads a config into the sizes and switches that the decoder is built from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tokenmill.backends.protocol import Activation
from tokenmill.errors import SetupError
from tokenmill.models.families import FAMILIES, NEUTRAL, VISION_WRAPPERS, Family, UnsupportedError
from tokenmill.models.rotary import Rope

Config = Mapping[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, slots=True)
class LayerAttention:
    scale: float
    window: int | None
    rope: Rope | None


@dataclass(frozen=True, slots=True)
class Architecture:
    family: Family
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerAttention, ...]
    max_positions: int
    activation: Activation
    norm_eps: float
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    attention_cap: float | None
    logit_cap: float | None
    tied: bool
    """Whether the output layer is the embedding table."""
    kv_cache_dtype: torch.dtype = torch.float16

    @property
    def weights_per_layer(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        mlp = (3 if self.family.gated_mlp else 2) * self.mlp_size
        return (attention + mlp) * self.hidden_size

    @property
    def num_weights(self) -> int:
        """Without norms and biases, which are under a thousandth of the whole."""
        table_rows = self.vocab_size * (1 if self.tied else 2)
        if self.family.tensors.positions:
            table_rows += self.max_positions
        return len(self.layers) * self.weights_per_layer + table_rows * self.hidden_size

    @property
    def short_context(self) -> int | None:
        """The length past which LongRoPE turns every position by other angles."""
        rope = self.layers[0].rope
        if rope and rope.kind == "longrope" and rope.original_positions < self.max_positions:
            return rope.original_positions
        return None

    def context_length(self, asked: int | None) -> int:
        return min(asked or self.short_context or self.max_positions, self.max_positions)


def read_architecture(config: Config) -> Architecture:
    """Raises `UnsupportedError` for a config that the decoder would not follow in full."""
    try:
        return _read(*_language_model(config))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"config.json does not describe a working model ({type(error).__name__}: {error}). "
            "Correct it, or download the model again."
        ) from error


def remote_class(config: Config) -> str | None:
    """The name of the class that the checkpoint's own Python files offer, if any."""
    offered = config.get("auto_map") or {}
    path = offered.get("AutoModelForCausalLM") or offered.get("AutoModel")
    return str(path).rpartition(".")[2] if path else None


def _language_model(config: Config) -> tuple[Family, Config]:
    model_type = str(config.get("model_type"))
    family = FAMILIES.get(model_type)
    if family is None and model_type not in VISION_WRAPPERS:
        raise UnsupportedError(f"{model_type!r} is not a tuned family")
    if remote_class(config) not in (None, family and family.class_name):
        raise UnsupportedError("it brings its own model code")
    if family:
        return family, config
    is_mistral3 = model_type == "mistral3"  # Its defaults are its own, and not Mistral's.
    if (is_mistral3 or "num_hidden_layers" in config) and not config.get("text_config"):
        raise UnsupportedError("its language model is not described in a text_config")
    inner = {"model_type": VISION_WRAPPERS[model_type], **(config.get("text_config") or {})}
    if config.get("tie_word_embeddings", is_mistral3):
        inner["tie_word_embeddings"] = True
    return _language_model(inner)


def _settings(family: Family, config: Config) -> Config:
    """Every key that the family reads, under Llama's names, with defaults filled in."""
    for key, neutral in NEUTRAL.items():
        if key not in family.defaults and config.get(key) not in (None, neutral):
            raise UnsupportedError(f"its config sets {key}")
    return dict(NEUTRAL) | {
        key: config.get(family.spellings.get(key, key), default)
        for key, default in family.defaults.items()
    }


def _read(family: Family, config: Config) -> Architecture:
    settings = _settings(family, config)

    def size(key: str, when_unset: int | None = None) -> int:
        value = when_unset if settings.get(key) is None else settings[key]
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{family.spellings.get(key, key)} is {value!r}")
        return value

    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
    num_kv_heads = size("num_key_value_heads", num_heads)
    head_dim = size("head_dim", hidden_size // num_heads)
    max_positions = size("max_position_embeddings")
    if num_heads % num_kv_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    if settings["hidden_act"] not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation is {settings['hidden_act']!r}")
    if settings["mlp_bias"]:
        raise UnsupportedError("its config sets mlp_bias")

    kinds = _layer_kinds(size("num_hidden_layers"), settings, config)
    ropes = {} if family.tensors.positions else _ropes(family, settings, config, head_dim)
    layers = tuple(
        LayerAttention(
            scale=_attention_scale(settings, head_dim, index),
            window=size("sliding_window") if kind == _SLIDING else None,
            rope=ropes.get(kind),
        )
        for index, kind in enumerate(kinds)
    )
    return Architecture(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=size("intermediate_size", 4 * hidden_size),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        layers=layers,
        max_positions=min((rope.reach for rope in ropes.values()), default=max_positions),
        activation=_ACTIVATIONS[settings["hidden_act"]],
        norm_eps=float(settings["rms_norm_eps"]),
        qkv_bias=family.all_biases or family.qkv_bias or bool(settings["attention_bias"]),
        attention_out_bias=family.all_biases or bool(settings["attention_bias"]),
        mlp_bias=family.all_biases,
        attention_cap=settings["attn_logit_softcapping"],
        logit_cap=settings["final_logit_softcapping"],
        tied=bool(settings["tie_word_embeddings"]),
    )


def _attention_scale(settings: Config, head_dim: int, layer_index: int) -> float:
    scale: float = settings.get("query_pre_attn_scalar", head_dim) ** -0.5
    if not settings["scale_attn_weights"]:
        scale = 1.0
    return scale / (layer_index + 1) if settings["scale_attn_by_inverse_layer_idx"] else scale


def _layer_kinds(num_layers: int, settings: Config, config: Config) -> list[str]:
    has_window = settings["sliding_window"] is not None and settings.get("use_sliding_window", True)
    first_sliding = settings.get("max_window_layers", 0) if has_window else num_layers
    full_every = settings.get("sliding_window_pattern") or num_layers + 1
    implied = [
        _SLIDING if index >= first_sliding and (index + 1) % full_every else _FULL
        for index in range(num_layers)
    ]
    listed: list[str] = config.get("layer_types") or implied
    allowed = {_FULL, _SLIDING} if has_window else {_FULL}
    if not allowed.issuperset(listed) or (listed != implied and "layer_types" not in settings):
        raise UnsupportedError(f"its layer_types hold {', '.join(sorted(set(listed)))}")
    if len(listed) != num_layers:
        raise ValueError(f"layer_types lists {len(listed)} of {num_layers} layers")
    return listed


def _ropes(family: Family, settings: Config, config: Config, head_dim: int) -> dict[str, Rope]:
    """By kind of layer. Before transformers 5, theta and `rope_scaling` stood at the top level."""

    def rope(parameters: Config, theta: float) -> Rope:
        options = {key: value for key, value in parameters.items() if value is not None}
        kind = options.pop("rope_type", options.pop("type", "default"))
        fraction = options.pop("partial_rotary_factor", settings["partial_rotary_factor"])
        if fraction != 1 and "partial_rotary_factor" not in family.defaults:
            raise UnsupportedError("its config sets partial_rotary_factor")
        original = "original_max_position_embeddings"
        own_original = options.pop(original, settings["max_position_embeddings"])
        return Rope(
            kind=family.rope_aliases.get(kind, kind),
            theta=options.pop("rope_theta", theta),
            num_dims=int(head_dim * fraction),
            max_positions=settings["max_position_embeddings"],
            original_positions=config.get(original) or settings.get(original) or own_original,
            options=options,
        )

    old, new = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if "rope_local_base_freq" not in settings:
        return dict.fromkeys((_FULL, _SLIDING), rope(old or new, settings["rope_theta"]))
    if new.keys() - {_FULL, _SLIDING}:
        raise UnsupportedError("its rope_parameters are not given for each kind of layer")
    return {
        _FULL: rope((new.get(_FULL) or {}) | old, settings["rope_theta"]),
        _SLIDING: rope(new.get(_SLIDING) or {}, settings["rope_local_base_freq"]),
    }
