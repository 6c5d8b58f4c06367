"""Mamba-2 layers, as the files of every family with them have them."""

from dataclasses import replace

from tokenmill.weights.gguf.metadata import Config, Metadata
from tokenmill.weights.gguf.reader import Source

_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def mamba_names(module: str) -> Config:
    return {stored: f"{module}.{own}" for stored, own in _NAMES.items()}


def mamba_keys(meta: Metadata) -> Config:
    """Under Nemotron-H's names."""
    num_heads = meta("ssm.time_step_rank")
    return {
        "mamba_num_heads": num_heads,
        "mamba_head_dim": meta("ssm.inner_size") // num_heads,
        "n_groups": meta("ssm.group_count"),
        "ssm_state_size": meta("ssm.state_size"),
        "conv_kernel": meta("ssm.conv_kernel"),
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in meta.header.tensors),
    }


def restore_mamba(module: str, source: Source) -> Source:
    if module == "ssm_a":
        return replace(source, restore=lambda values: (-values.float()).log().flatten())
    if module in ("ssm_d", "ssm_norm"):
        return replace(source, restore=lambda values: values.flatten())
    if source.name.endswith("ssm_conv1d.weight"):
        return replace(source, restore=lambda values: values[:, None])
    return source
