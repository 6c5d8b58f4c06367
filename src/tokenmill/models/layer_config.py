"""Reads each layer's shape from a config."""

from collections.abc import Sequence
from functools import cache, partial

from tokenmill.backends.protocol import ClampedSwiglu
from tokenmill.models.families import UnsupportedError
from tokenmill.models.family_config import Config, FamilyConfig, positive
from tokenmill.models.layer_shapes import AttentionShape, ExpertsShape, GatedDeltaShape, LayerShape
from tokenmill.models.rotary import Rope

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def read_layers(config: FamilyConfig) -> tuple[LayerShape, ...]:
    kinds = _kinds(config)
    first_shared = len(kinds) - (config.get("num_kv_shared_layers") or 0)
    if set(kinds[: max(first_shared, 0)]) != set(kinds):
        raise UnsupportedError("some of its layers share keys and values that no layer makes")
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:first_shared])}
    rope_of = cache(partial(_rope, config))  # Layers with the same one share its tables.

    def attention(index: int, kind: str) -> AttentionShape:
        shared_layer = last_of_kind[kind] if index >= first_shared else None
        heads = num_heads, num_kv_heads, head_dim = _heads(config, index, kind)
        if shared_layer is not None and _heads(config, shared_layer, kind) != heads:
            raise ValueError(f"layers {shared_layer} and {index} share keys, but differ in heads")
        return AttentionShape(
            num_heads,
            num_kv_heads,
            head_dim,
            scale=_attention_scale(config, head_dim, index),
            window=config.size("sliding_window") if kind == _SLIDING else None,
            rope=rope_of(kind, head_dim) if _rotates(config, index) else None,
            has_gate=config.family.output_gate,
            sees_ahead=_sees_ahead(config, kind),
            keys_are_values=kind == _FULL and bool(config.get("attention_k_eq_v")),
            shared_layer=shared_layer,
        )

    def layer(index: int, kind: str) -> LayerShape:
        experts = _experts(config, index)
        if experts and not experts.has_own_norms:
            shared = "shared_expert_intermediate_size"
            mlp_size = config.size(shared) if shared in config else 0
        else:
            mlp_size = config.size("intermediate_size", 4 * config.size("hidden_size"))
            mlp_size *= 2 if index >= first_shared and config["use_double_wide_mlp"] else 1
        mixer = _gated_delta(config) if kind == _LINEAR else attention(index, kind)
        return LayerShape(mixer, mlp_size, experts)

    return tuple(layer(index, kind) for index, kind in enumerate(kinds))


def _kinds(config: FamilyConfig) -> Sequence[str]:
    num_layers = config.size("num_hidden_layers")
    has_window = config["sliding_window"] is not None and config.get("use_sliding_window", True)
    is_hybrid = "full_attention_interval" in config

    def implied_kind(index: int) -> str:
        if is_hybrid:
            return _LINEAR if (index + 1) % config.size("full_attention_interval") else _FULL
        if not has_window or index < config.get("max_window_layers", 0):
            return _FULL
        if "no_rope_layers" in config:
            return _FULL if _rotates(config, index) else _SLIDING
        full_every = config.get("sliding_window_pattern") or num_layers + 1
        return _SLIDING if (index + 1) % full_every else _FULL

    implied = list(map(implied_kind, range(num_layers)))
    listed: list[str] = config.written.get("layer_types") or implied
    allowed = {_FULL, _LINEAR if is_hybrid else _SLIDING if has_window else _FULL}
    is_unread = listed != implied and "layer_types" not in config
    if not allowed.issuperset(listed) or is_unread or set(listed) == {_LINEAR}:
        raise UnsupportedError(f"its layer_types hold {', '.join(sorted(set(listed)))}")
    if len(listed) != num_layers:
        raise ValueError(f"layer_types lists {len(listed)} of {num_layers} layers")
    return [*listed[:-1], _FULL] if config.family.ends_in_full_attention else listed


def _heads(config: FamilyConfig, index: int, kind: str) -> tuple[int, int, int]:
    """How many of queries, how many of keys, and how wide."""
    num_heads = config.size("num_attention_heads")
    sizes = {
        "num_key_value_heads": config.size("num_key_value_heads", num_heads),
        "head_dim": config.size("head_dim", config.size("hidden_size") // num_heads),
    }
    own = _own_sizes(config, index, kind)
    if unread := own.keys() - sizes.keys():
        raise UnsupportedError(f"its per_layer_config sets {', '.join(sorted(unread))}")
    num_kv_heads, head_dim = (positive(key, own.get(key, size)) for key, size in sizes.items())
    if num_heads % num_kv_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    return num_heads, num_kv_heads, head_dim


def _own_sizes(config: FamilyConfig, index: int, kind: str) -> Config:
    """Gemma 4's full layers have other heads. Newer transformers saves them layer by layer."""
    if "per_layer_config" in config.written:
        by_layer = config["per_layer_config"] or {}
        return next((own for key, own in by_layer.items() if int(key) == index), {})
    if kind != _FULL or "global_head_dim" not in config:
        return {}
    own = {"head_dim": config.size("global_head_dim")}
    if config["attention_k_eq_v"] and config["num_global_key_value_heads"] is not None:
        own["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return own


def _attention_scale(config: FamilyConfig, head_dim: int, index: int) -> float:
    if "attention_multiplier" in config:
        return float(config["attention_multiplier"])
    scale: float = config.get("query_pre_attn_scalar", head_dim) ** -0.5
    if not config["scale_attn_weights"]:
        scale = 1.0
    return scale / (index + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


def _sees_ahead(config: FamilyConfig, kind: str) -> bool:
    setting = config["use_bidirectional_attention"]
    if setting and setting != "vision":
        raise UnsupportedError("its config sets use_bidirectional_attention")
    if config.outer is config.written:
        return False
    return config.outer["model_type"] == "gemma3" or (setting == "vision" and kind == _SLIDING)


def _rotates(config: FamilyConfig, index: int) -> bool:
    if "no_rope_layers" not in config:
        return not config.family.tensors.positions
    if config["no_rope_layers"] is None:
        return bool((index + 1) % config.size("no_rope_layer_interval"))
    return bool(config["no_rope_layers"][index])  # Despite the name, 1 rotates.


def _rope(config: FamilyConfig, layer_kind: str, head_dim: int) -> Rope:
    family = config.family
    parameters, theta = _rope_parameters(config, layer_kind)
    options = {key: value for key, value in parameters.items() if value is not None}
    own = {key: options.pop(key, default) for key, default in family.rope_options.items()}
    if not own.get("mrope_interleaved", True):
        raise UnsupportedError("its mrope_interleaved is off")
    kind = options.pop("rope_type", options.pop("type", "default"))
    fraction = options.pop("partial_rotary_factor", config["partial_rotary_factor"])
    if kind == "proportional":
        options["partial_rotary_factor"], fraction = fraction, 1
    elif fraction != 1 and "partial_rotary_factor" not in family.defaults:
        raise UnsupportedError("its config sets partial_rotary_factor")
    original = "original_max_position_embeddings"
    own_original = options.pop(original, config["max_position_embeddings"])
    return Rope(
        kind=family.rope_aliases.get(kind, kind),
        theta=options.pop("rope_theta", theta),
        num_dims=int(head_dim * fraction),
        max_positions=config["max_position_embeddings"],
        original_positions=config.written.get(original) or config.get(original) or own_original,
        options=options,
        sections=tuple(own.get("mrope_section", ())),
        query_growth=float(own.get("llama_4_scaling_beta", 0)),
    )


def _rope_parameters(config: FamilyConfig, kind: str) -> tuple[Config, float]:
    """With the theta for parameters that name none.

    Before transformers 5, theta and `rope_scaling` stood at the top level.
    """
    old, new = config.written.get("rope_scaling") or {}, config.written.get("rope_parameters")
    new = config.family.default_rope if new is None else new
    is_by_kind = "rope_local_base_freq" in config
    if not is_by_kind and _FULL not in config.family.default_rope:
        return old or new, config["rope_theta"]
    if (new if is_by_kind else old or new).keys() - {_FULL, _SLIDING}:
        raise UnsupportedError("its rope_parameters are not given for each kind of layer")
    if not is_by_kind:
        return (old or new)[kind], config["rope_theta"]
    if kind == _SLIDING:
        return new.get(kind) or {}, config["rope_local_base_freq"]
    return (new.get(kind) or {}) | old, config["rope_theta"]


def _gated_delta(config: FamilyConfig) -> GatedDeltaShape:
    keys = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    shape = GatedDeltaShape(*(config.size(f"linear_{key}") for key in keys))
    if shape.num_heads % shape.num_kv_heads:
        raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
    return shape


def _experts(config: FamilyConfig, index: int) -> ExpertsShape | None:
    if "num_experts" not in config or not config.get("enable_moe_block", True):
        return None
    if "mlp_only_layers" in config:
        is_listed = index in (config["mlp_only_layers"] or ())
        if (
            is_listed
            or (index + 1) % config.size("decoder_sparse_step")
            or not config["num_experts"]
        ):
            return None
    count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    if top_k > count:
        raise ValueError(f"each token is to use {top_k} of {count} experts")
    size_key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    return ExpertsShape(
        count,
        top_k,
        config.size(size_key),
        activation=(
            ClampedSwiglu(float(config["swiglu_alpha"]), float(config["swiglu_limit"]))
            if "swiglu_limit" in config
            else config.activation
        ),
        renormalize=bool(config.get("norm_topk_prob", True)),
        has_own_norms="enable_moe_block" in config,
    )
