"""Finds each of transformers' tensors in a GGUF file, and what the converter did to it.

Each family's file has a subclass of `GgufReader` for what is particular to it.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import GgufTensor
from tokenmill.weights.gguf.metadata import FULL, Config, Metadata

_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
_NOT_APPLIED = ("input_scale", "k_scale", "v_scale")
"""The suffixes of scales for rounding activations and the cache."""
_PROJECTIONS = ("gate", "up", "down")

_USUAL_NAMES = {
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
    **{f"ffn_{each}_shexp": f"mlp.shared_experts.{each}_proj" for each in _PROJECTIONS},
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """Where a tensor is. The rows of a vector are its entries."""

    name: str
    stored: GgufTensor
    rows: range | Tensor
    columns: Tensor | None = None
    restore: Callable[[Tensor], Tensor] | None = None
    """Undoes a change to the values or the shape. Such a tensor is read as floats."""
    scale: GgufTensor | None = None
    """NVFP4's factor for the whole matrix, or for each expert."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape before `restore`."""
        shape = self.stored.shape
        return (*shape[:-2], len(self.rows), shape[-1]) if len(shape) > 1 else (len(self.rows),)

    def take(self, index: Tensor) -> "Source":
        if len(index) != len(self.rows):
            raise ValueError(f"{self.name} has {len(self.rows)} rows, and not {len(index)}")
        return replace(self, rows=torch.as_tensor(self.rows)[index])

    def minus_one(self) -> "Source":
        """For a norm that is trained as `1 + weight`, and that the converter stores as the sum."""
        return replace(self, restore=lambda values: values.float() - 1)


class GgufReader(ABC):
    body, layers = "model.", "layers"
    names: ClassVar[Mapping[str, Any]] = {}
    """The names that differ from the usual ones. A key is a module, or a tensor's whole name."""
    rows_per_query = 1
    """The rows of queries in `attn_qkv`, for each column of `attn_output`."""

    def __init__(self, meta: Metadata) -> None:
        self.meta = meta

    @abstractmethod
    def read_config(self) -> Config:
        """The metadata as the config.json that it was converted from, but for the vocabulary."""

    @cached_property
    def config(self) -> Config:
        return self.read_config()

    def windows(self, period: int, usual_window: int = 0) -> Config:
        if not (window := self.meta("attention.sliding_window", usual_window)):
            return {"layer_types": [FULL] * self.meta.num_layers}
        types = self.meta.layer_types(
            "attention.sliding_window_pattern", "sliding_attention", period
        )
        return {"sliding_window": window, "layer_types": types}

    def is_spare(self, layer: int, module: str) -> bool:
        """Blocks that only draft tokens are not loaded."""
        return bool(self.meta.num_layers <= layer < self.meta("block_count"))

    def split(self, layer: int | None, module: str, total: int) -> dict[str, int]:
        """How many of the `total` rows belong to each projection that the converter stacked."""
        if module == "attn_qkv" and module not in self.names:
            queries = self.rows_per_query * self.meta.shape(f"blk.{layer}.attn_output.weight")[1]
            keys = (total - queries) // 2
            return {"attn_q": queries, "attn_k": keys, "attn_v": total - queries - keys}
        if module == "ffn_gate_up_exps":
            return {"ffn_gate_exps": total // 2, "ffn_up_exps": total - total // 2}
        return {module: total}

    def restore(self, module: str, source: Source) -> Source:
        """Undoes what else the converter did to a tensor."""
        return source

    def find_sources(self) -> dict[str, Source]:
        """Gives each tensor's source, by transformers' name for it."""
        names, sources = {**_USUAL_NAMES, **self.names}, {}
        scales = find_scales(self.meta.header.tensors, names)
        for stored_name, info in self.meta.header.tensors.items():
            match = _BLOCK.fullmatch(stored_name)
            layer, name = (int(match[1]), match[2]) if match else (None, stored_name)
            module, dot, suffix = name.partition(".")
            if name in _IN_THE_CONFIG or (layer is not None and self.is_spare(layer, module)):
                continue
            if stored_name in scales or suffix in _NOT_APPLIED:
                continue
            scale = scales.get(stored_name.replace(".weight", ".scale"))
            at, start = self.body if layer is None else f"{self.body}{self.layers}.{layer}.", 0
            for part, size in self.split(layer, module, info.shape[-2:][0]).items():
                if size < 1:
                    raise ValueError(f"{stored_name} has too few rows")
                source = Source(stored_name, info, range(start, start + size), scale=scale)
                start += size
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
                sources[own_name] = self.restore(part, source)
        return sources


Readers = Mapping[str, type[GgufReader]]
"""The families' readers, by `general.architecture`."""


def find_scales(tensors: Mapping[str, GgufTensor], others: Container[str]) -> dict[str, GgufTensor]:
    """The scales of matrices in NVFP4, but for `others`, which the model applies itself."""
    scales = {}
    for name, info in tensors.items():
        weight = tensors.get(name.removesuffix(".scale") + ".weight")
        if weight and weight.type.name == "NVFP4" and _BLOCK.sub(r"\2", name) not in others:
            if info.type.name != "F32" or info.shape != (math.prod(weight.shape[:-2]),):
                raise ValueError(f"{name} is not one float for each matrix")
            scales[name] = info
    return scales


def unused_tensor(source: Source) -> SetupError:
    return SetupError(
        f"{source.stored.file} holds the tensor {source.name}, which has no place in the model "
        "that its metadata describes, so the answers would be wrong. Use the model's safetensors "
        "checkpoint, or a file from llama.cpp's own converter."
    )
