"""Finds the language model among a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

import torch

from tokenmill.models.architecture import Architecture
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.weight import Quantization, Weight

WeightSource = Callable[[str, tuple[int, ...]], Weight]
"""Gives the weight of a name, such as `layers.0.mlp.up_proj.weight` or `HEAD`, and a shape."""

HEAD = "lm_head.weight"

_BODY_PREFIXES = (
    "model.",
    "",
    "transformer.",
    "model.text_model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
)
_HEAD_NAMES = (HEAD, f"language_model.{HEAD}")


def find_language_model(
    checkpoint: Checkpoint, architecture: Architecture, quantize: Quantization | None
) -> tuple[Architecture, WeightSource]:
    """Unties the architecture if the checkpoint has its own output layer, as transformers does."""
    names, stored = architecture.family.tensors, checkpoint.tensors
    landmark = f"{names.final_norm}.weight"
    prefix = next((each for each in _BODY_PREFIXES if each + landmark in stored), _BODY_PREFIXES[0])
    head = next((name for name in _HEAD_NAMES if name in stored), HEAD)
    table = f"{prefix}{names.embedding}.weight"
    if architecture.tied and head not in stored:
        head = table
    elif architecture.tied and table in stored:
        shape = (architecture.vocab_size, architecture.hidden_size)
        same = torch.equal(checkpoint.read(head, shape), checkpoint.read(table, shape))
        architecture = replace(architecture, tied=same)

    def stored_name(name: str) -> str:
        return head if name == HEAD else prefix + name

    def is_bf16(matmul: list[str]) -> bool:
        parts = [stored.get(stored_name(name)) for name in matmul]
        return all(part and part.dtype == "BF16" for part in parts)

    # The bytes that a seed gives depend on this rule, so it must not change.
    matmuls = _matmuls(architecture)
    in_bf16 = {name for matmul in takewhile(is_bf16, matmuls) for name in matmul}

    def read(name: str, shape: tuple[int, ...]) -> Weight:
        tensor = checkpoint.read(stored_name(name), shape)
        return Weight(tensor, quantize or ("bf16" if name in in_bf16 else "float"))

    kv_cache_dtype = torch.bfloat16 if all(map(is_bf16, matmuls)) else torch.float16
    return replace(architecture, kv_cache_dtype=kv_cache_dtype), read


def _matmuls(architecture: Architecture) -> list[list[str]]:
    """The names of each one's parts, in the order of loading."""
    names = architecture.family.tensors
    block = (names.qkv, [names.attention_out], names.mlp_in, [names.mlp_out])
    tables = [[HEAD]] if architecture.tied else [[HEAD], [f"{names.embedding}.weight"]]
    return tables + [
        [f"{names.layers}.{index}.{module}.weight" for module in modules]
        for index in range(len(architecture.layers))
        for modules in block
    ]
