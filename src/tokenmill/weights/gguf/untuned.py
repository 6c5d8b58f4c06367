"""The configs of families whose GGUF tensors transformers reads itself.

Its own reading of their metadata leaves keys out, such as StarCoder2's theta, and answers wrongly.
"""

from collections.abc import Callable

from tokenmill.weights.gguf.metadata import Config, Metadata, decoder_keys


def _stablelm(meta: Metadata) -> Config:
    meta("use_parallel_residual", False)  # The converter always sets it, and the tensors decide.
    config = decoder_keys(meta, "stablelm", "layer_norm_eps")
    return config | {
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
        "use_qkv_bias": meta.has("blk.0.attn_q.bias"),
        "use_parallel_residual": not meta.has("blk.0.ffn_norm.weight"),
        "qk_layernorm": meta.has("blk.0.attn_q_norm.weight"),
    }


def _bloom(meta: Metadata) -> Config:
    meta("attention.head_count_kv", 0)
    return {
        "model_type": "bloom",
        "hidden_size": meta("embedding_length"),
        "n_layer": meta.num_layers,
        "n_head": meta("attention.head_count"),
        "layer_norm_epsilon": meta("attention.layer_norm_epsilon"),
    }


def _mamba(meta: Metadata) -> Config:
    meta("attention.head_count", 0)
    if meta("ssm.dt_b_c_rms", False):
        raise ValueError("it is a Falcon Mamba")
    return {
        "model_type": "mamba",
        "hidden_size": meta("embedding_length"),
        "num_hidden_layers": meta.num_layers,
        "layer_norm_epsilon": meta("attention.layer_norm_rms_epsilon"),
        "expand": meta("ssm.inner_size") // meta("embedding_length"),
        "conv_kernel": meta("ssm.conv_kernel"),
        "state_size": meta("ssm.state_size"),
        "time_step_rank": meta("ssm.time_step_rank"),
    }


UNTUNED: dict[str, Callable[[Metadata], Config]] = {
    "bloom": _bloom,
    "mamba": _mamba,
    "nemotron": lambda meta: decoder_keys(meta, "nemotron", "norm_eps"),
    "stablelm": _stablelm,
    "starcoder2": lambda meta: decoder_keys(meta, "starcoder2", "norm_epsilon"),
}
"""The readers of configs, by `general.architecture`."""
