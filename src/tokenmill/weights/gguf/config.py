"""A GGUF file's metadata, as the config.json that it was converted from."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import DOWNLOAD_AGAIN, read_header
from tokenmill.weights.gguf.metadata import (
    FULL,
    Config,
    Metadata,
    decoder_keys,
    expert_keys,
    expert_size,
)
from tokenmill.weights.gguf.untuned import UNTUNED

_SLIDING, _LINEAR = "sliding_attention", "linear_attention"


def read_config(path: Path) -> Config:
    """Raises `SetupError`."""
    return config_of(Metadata(read_header(path)))


def config_of(meta: Metadata) -> Config:
    path = meta.header.file
    _refuse_other_uses(meta)
    try:
        config = _ARCHITECTURES[meta.architecture](meta)
        return config | {
            "vocab_size": meta.shape("token_embd.weight")[0],
            "tie_word_embeddings": not meta.has("output.weight"),
            "bos_token_id": meta.header.metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": meta.header.metadata.get("tokenizer.ggml.eos_token_id"),
            "pad_token_id": None,
        }
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"The metadata of {path} does not describe a working model ({error}). {DOWNLOAD_AGAIN}"
        ) from error


def _refuse_other_uses(meta: Metadata) -> None:
    metadata = meta.header.metadata
    kind = metadata.get("general.type", "model")
    if meta.architecture == "clip":
        problem = "holds a vision tower (mmproj), and no language model"
    elif kind != "model":
        problem = f"is of the type {kind!r}, and not a whole model"
    elif meta("pooling_type", 0) or meta("attention.causal", True) is False:
        problem = "holds an embedding model, which does not generate text"
    elif meta.architecture not in _ARCHITECTURES:
        raise SetupError(
            f"{meta.header.file} has the architecture {meta.architecture!r}. From GGUF, Tokenmill "
            f"reads {', '.join(sorted(_ARCHITECTURES))}. Use the model's safetensors checkpoint."
        )
    elif any(name.startswith(("v.", "mm.")) for name in meta.header.tensors):
        problem = "also holds a vision tower, in a form that only Ollama reads"
    elif any(key.startswith("prism.hadamard.") for key in metadata):
        problem = "holds weights with a Hadamard rotation, which Tokenmill does not undo"
    else:
        return
    raise SetupError(f"{meta.header.file} {problem}. Choose another file.")


def _llama(meta: Metadata) -> Config:
    window = {"sliding_window": meta("attention.sliding_window", None) or None}
    meta("expert_used_count", 0)
    if meta("expert_count", 0):
        return decoder_keys(meta, "mixtral") | expert_keys(meta) | window
    if beta := meta("attention.temperature_scale", 0):
        config = decoder_keys(meta, "ministral3")
        config["rope_parameters"]["llama_4_scaling_beta"] = beta
        return config | window
    return (
        decoder_keys(meta, "mistral") | window
        if window["sliding_window"]
        else decoder_keys(meta, "llama")
    )


def _qwen_moe(meta: Metadata, model_type: str) -> Config:
    sizes = {"moe_intermediate_size": expert_size(meta), "norm_topk_prob": True}
    meta("expert_shared_feed_forward_length", 0)
    if meta.has(shared := "blk.0.ffn_up_shexp.weight"):
        sizes["shared_expert_intermediate_size"] = meta.shape(shared)[0]
    return decoder_keys(meta, model_type) | expert_keys(meta, "num_experts") | sizes


def _qwen35(meta: Metadata, model_type: str = "qwen3_5_text") -> Config:
    value_heads, period = meta("ssm.time_step_rank"), meta("full_attention_interval", 4)
    config = decoder_keys(meta, model_type)
    fraction = config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "partial_rotary_factor": fraction,
        "layer_types": meta.layer_types("attention.recurrent_layers", _LINEAR, period),
        "linear_conv_kernel_dim": meta("ssm.conv_kernel"),
        "linear_key_head_dim": meta("ssm.state_size"),
        "linear_num_key_heads": meta("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": meta("ssm.inner_size") // value_heads,
    }


def _qwen35_moe(meta: Metadata) -> Config:
    return _qwen35(meta, "qwen3_5_moe_text") | {
        **expert_keys(meta, "num_experts"),
        "moe_intermediate_size": expert_size(meta),
        "shared_expert_intermediate_size": meta("expert_shared_feed_forward_length"),
    }


def _windows(meta: Metadata, period: int, usual_window: int = 0) -> Config:
    if not (window := meta("attention.sliding_window", usual_window)):
        return {"layer_types": [FULL] * meta.num_layers}
    layer_types = meta.layer_types("attention.sliding_window_pattern", _SLIDING, period)
    return {"sliding_window": window, "layer_types": layer_types}


def _gemma(meta: Metadata, model_type: str, period: int, layers_of_27b: int = 0) -> Config:
    # The first Gemma 2 files have neither key.
    window, cap = (4096, 30.0) if model_type == "gemma2" else (0, None)
    config = decoder_keys(meta, model_type) | _windows(meta, period, window)
    config["final_logit_softcapping"] = meta("final_logit_softcapping", cap) or None
    if model_type == "gemma2":
        config["attn_logit_softcapping"] = meta("attn_logit_softcapping", 50.0)
    else:
        theta = meta("rope.freq_base_swa", meta("rope.local.freq_base", 10_000.0))
        local = {"rope_type": "default", "rope_theta": theta}
        config["rope_parameters"] = {FULL: config["rope_parameters"], _SLIDING: local}
    if layers_of_27b:
        # No file holds this. Only the 27B models differ from the size of a head.
        per_head = config["hidden_size"] // config["num_attention_heads"]
        is_27b = meta.num_layers == layers_of_27b
        config["query_pre_attn_scalar"] = per_head if is_27b else config["head_dim"]
    return config


def _gemma3(meta: Metadata) -> Config:
    config = _gemma(meta, "gemma3_text", 6, layers_of_27b=62)
    # Ollama's files have their own name for this, and a cap that the model was not trained with.
    if theta := meta("rope.global.freq_base", None):
        config["rope_parameters"][FULL]["rope_theta"] = theta
        config["final_logit_softcapping"] = None
    return config


def _gemma4(meta: Metadata) -> Config:
    config = _gemma(meta, "gemma4_text", 6)
    first_full = config["layer_types"].index(FULL)
    # The pairs that do not turn have a huge divisor.
    factors = meta.floats("rope_freqs.weight")
    fraction = sum(factor < 1e9 for factor in factors) / len(factors)
    full_rope = {"rope_type": "proportional", "partial_rotary_factor": fraction}
    config["rope_parameters"][FULL] |= full_rope
    # Each is a list if it differs by layer.
    kv_heads, widths = (
        np.broadcast_to(config[key], meta.num_layers).tolist()
        for key in ("num_key_value_heads", "intermediate_size")
    )
    config |= {
        "global_head_dim": config["head_dim"],
        "head_dim": meta("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[config["layer_types"].index(_SLIDING)],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": meta.has(f"blk.{first_full}.attn_k.weight")
        and not meta.has(f"blk.{first_full}.attn_v.weight"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": meta("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": meta("embedding_length_per_layer_input", 0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = meta.shape("per_layer_token_embd.weight")[0]
    if count := meta("expert_count", 0):
        config |= {"enable_moe_block": True, "num_experts": count}
        config |= {"top_k_experts": meta("expert_used_count")}
        config |= {"moe_intermediate_size": expert_size(meta)}
    return config


def _phi3(meta: Metadata) -> Config:
    config = decoder_keys(meta, "phi3")
    original = meta("rope.scaling.original_context_length", meta("context_length"))
    return config | {
        "original_max_position_embeddings": original,
        "sliding_window": meta("attention.sliding_window", 0) or None,
    }


def _gpt2(meta: Metadata) -> Config:
    return {
        "model_type": "gpt2",
        "n_embd": meta("embedding_length"),
        "n_inner": meta.shape("blk.0.ffn_up.weight")[0],
        "n_layer": meta.num_layers,
        "n_head": meta("attention.head_count"),
        "n_positions": meta.shape("position_embd.weight")[0],
        "layer_norm_epsilon": meta("attention.layer_norm_epsilon"),
    }


def _gpt_oss(meta: Metadata) -> Config:
    config = decoder_keys(meta, "gpt_oss") | expert_keys(meta) | _windows(meta, 2)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # Earlier files do not say.
    return config | {"intermediate_size": expert_size(meta)}


def _granite(meta: Metadata) -> Config:
    meta("expert_used_count", 0)
    is_sparse = meta("expert_count", 0)
    config = decoder_keys(meta, "granitemoe" if is_sparse else "granite")
    if meta("rope.scaling.finetuned", True) is False:  # Granite's switch for having no positions.
        raise ValueError("it has no rotary positions")
    return config | {
        **(expert_keys(meta) if is_sparse else {}),
        "attention_multiplier": meta("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": meta("embedding_scale", 0) or 1.0,
        "residual_multiplier": meta("residual_scale", 0) or 1.0,
        "logits_scaling": meta("logit_scale", 0) or 1.0,
    }


def _smollm3(meta: Metadata) -> Config:
    kinds = meta.layer_types("attention.rope_pattern", "rotary", 4)
    return decoder_keys(meta, "smollm3") | {"no_rope_layers": [int(kind != FULL) for kind in kinds]}


_ARCHITECTURES: dict[str, Callable[[Metadata], Config]] = {
    "llama": _llama,
    "mistral3": _llama,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": lambda meta: decoder_keys(meta, "qwen2"),
    "qwen2moe": lambda meta: _qwen_moe(meta, "qwen2_moe") | {"norm_topk_prob": False},
    "qwen3": lambda meta: decoder_keys(meta, "qwen3"),
    "qwen3moe": lambda meta: _qwen_moe(meta, "qwen3_moe"),
    "qwen3vl": lambda meta: decoder_keys(meta, "qwen3_vl_text"),
    "qwen3vlmoe": lambda meta: _qwen_moe(meta, "qwen3_vl_moe_text"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "gemma2": lambda meta: _gemma(meta, "gemma2", 2, layers_of_27b=46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
    **UNTUNED,
}
"""By `general.architecture`."""
