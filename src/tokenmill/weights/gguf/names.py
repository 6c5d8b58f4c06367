"""Finds each of transformers' tensors in a GGUF file, and what the converter did to it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.blocks import FORMATS
from tokenmill.weights.gguf.header import TensorInfo
from tokenmill.weights.gguf.metadata import Config, Metadata

_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
_PROJECTIONS = ("gate", "up", "down")

_LLAMA = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in _PROJECTIONS},
    **{f"ffn_{each}_exps": f"mlp.experts.{each}_proj" for each in _PROJECTIONS},
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_QWEN35 = {
    "ssm_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in _PROJECTIONS},
}
_NAMES = {
    "mixtral": {"ffn_gate_inp": "block_sparse_moe.gate"},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router.layer"},
    "gpt_oss": {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
    "qwen2_moe": _QWEN35,
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA
    | {
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt2": {
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}
"""By model type, where they differ from Llama's. A key is a module, or a tensor's whole name."""

_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
"""In these, the two numbers that a rotary position turns together are stored side by side."""
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """Where a tensor is. The rows of a vector are its entries."""

    name: str
    stored: TensorInfo
    rows: range | Tensor
    columns: Tensor | None = None
    restore: Callable[[Tensor], Tensor] | None = None
    """Undoes a change to the values or the shape. Such a tensor is read as floats."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Before `restore`."""
        shape = self.stored.shape
        return (*shape[:-2], len(self.rows), shape[-1]) if len(shape) > 1 else (len(self.rows),)

    def take(self, index: Tensor) -> "Source":
        if len(index) != len(self.rows):
            raise ValueError(f"{self.name} has {len(self.rows)} rows, and not {len(index)}")
        return replace(self, rows=torch.as_tensor(self.rows)[index])


def find_sources(meta: Metadata, config: Config) -> dict[str, Source]:
    names = _LLAMA | _NAMES.get(config["model_type"], {})
    body, layers = ("transformer.", "h") if meta.architecture == "gpt2" else ("model.", "layers")
    sources = {}
    for stored_name, info in meta.header.tensors.items():
        match = _BLOCK.fullmatch(stored_name)
        layer, name = (int(match[1]), match[2]) if match else (None, stored_name)
        module, dot, suffix = name.partition(".")
        if name in _IN_THE_CONFIG or _is_spare(meta, config, layer, module):
            continue
        at = body if layer is None else f"{body}{layers}.{layer}."
        whole = Source(stored_name, info, range(info.shape[-2:][0]))
        for part, source in _split(meta, layer, module, whole):
            if stored_name == "output.weight":
                own_name = "lm_head.weight"
            elif name in names:
                own_name = at + names[name]
            elif part in names and suffix in ("weight", "bias"):
                own_name = at + names[part] + dot + suffix
            else:
                raise unused_tensor(source)
            if own_name in sources:
                raise unused_tensor(source)
            sources[own_name] = _restored(meta, config, part, source)
    return sources


def unused_tensor(source: Source) -> SetupError:
    return SetupError(
        f"{source.stored.file} holds the tensor {source.name}, which has no place in the model "
        "that its metadata describes, so the answers would be wrong. Use the model's safetensors "
        "checkpoint, or a file from llama.cpp's own converter."
    )


def _is_spare(meta: Metadata, config: Config, layer: int | None, module: str) -> bool:
    """Blocks that only draft tokens, and projections that a layer with shared keys has kept."""
    if layer is None:
        return False
    if meta.num_layers <= layer < meta("block_count"):
        return True
    first_shared = meta.num_layers - config.get("num_kv_shared_layers", 0)
    is_shared = first_shared <= layer < meta.num_layers
    return is_shared and module in ("attn_k", "attn_v", "attn_k_norm")


def _split(
    meta: Metadata, layer: int | None, module: str, whole: Source
) -> Iterator[tuple[str, Source]]:
    """The converter may have stacked the rows of several projections."""
    total, sizes = len(whole.rows), {module: len(whole.rows)}
    if module == "attn_qkv" and meta.has(f"blk.{layer}.ssm_a"):
        sizes = {"ssm_qkv": total}
    elif module == "attn_qkv" and meta.architecture not in ("phi3", "gpt2"):
        queries = meta.shape(f"blk.{layer}.attn_output.weight")[1]
        queries *= 2 if meta.architecture.startswith("qwen35") else 1  # With their gates.
        keys = (total - queries) // 2
        sizes = {"attn_q": queries, "attn_k": keys, "attn_v": total - queries - keys}
    elif module == "attn_qkv_gate":
        gate = meta("ssm.inner_size")
        sizes = {"ssm_qkv": total - gate, "attn_gate": gate}
    elif module == "ssm_beta_alpha":
        sizes = {"ssm_beta": total // 2, "ssm_alpha": total - total // 2}
    elif module == "ffn_gate_up_exps":
        sizes = {"ffn_gate_exps": total // 2, "ffn_up_exps": total - total // 2}
    start = 0
    for part, size in sizes.items():
        if size < 1:
            raise ValueError(f"{whole.name} has too few rows")
        yield part, replace(whole, rows=range(start, start + size))
        start += size


def _restored(meta: Metadata, config: Config, module: str, source: Source) -> Source:
    architecture = meta.architecture
    if architecture in _PERMUTED and module in ("attn_q", "attn_k"):
        num_heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        if num_heads * config["head_dim"] != len(source.rows):
            raise ValueError(f"{source.name} does not have {num_heads} heads")
        pairs = torch.arange(len(source.rows)).view(num_heads, -1, 2)
        return source.take(pairs.transpose(1, 2).flatten())
    if architecture in _NORMS_PLUS_ONE and module.endswith("_norm") and module != "ssm_norm":
        return replace(source, restore=lambda values: values.float() - 1)
    if module == "ffn_gate_inp_shexp":
        return replace(source, restore=lambda values: values.reshape(1, -1))
    if module == "attn_gate" or (module.startswith("ssm_") and module != "ssm_norm"):
        return _linear_attention(config, module, source)
    is_float_matrix = len(source.shape) == 2 and source.stored.type.name not in FORMATS
    if architecture == "gpt2" and source.name.startswith("blk.") and is_float_matrix:
        return replace(source, restore=torch.t)
    return source


def _linear_attention(config: Config, module: str, source: Source) -> Source:
    """The file has each key head's first value head, then each one's second, and so on."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    is_per_head = module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
    size = 1 if is_per_head else config["linear_value_head_dim"]
    if (
        value_heads * size > source.shape[1 if module == "ssm_out" else 0]
        or value_heads % key_heads
    ):
        raise ValueError(f"{source.name} does not have {value_heads} heads")
    order = torch.arange(value_heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()
    if module == "ssm_out":
        return source if key_heads == value_heads else replace(source, columns=order)
    before = len(source.rows) - len(order)  # Queries and keys.
    source = source.take(torch.cat([torch.arange(before), before + order]))
    if module == "ssm_a":
        return replace(source, restore=lambda values: (-values.float()).log())
    if module == "ssm_conv1d":
        return replace(source, restore=lambda values: values[:, None])
    return source
