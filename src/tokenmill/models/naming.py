"""Finds the language model among a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tokenmill.models.architecture import Architecture
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.weight import Quantization, Weight, WeightFormat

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

    is_bf16 = all(
        tensor.dtype == "BF16"
        for name, tensor in stored.items()
        if len(tensor.shape) == 2 and name.startswith((head, table, f"{prefix}{names.layers}."))
    )
    weight_format: WeightFormat = quantize or ("bf16" if is_bf16 else "float")

    def read(name: str, shape: tuple[int, ...]) -> Weight:
        tensor = checkpoint.read(head if name == HEAD else prefix + name, shape)
        return Weight(tensor, weight_format)

    return replace(architecture, kv_cache_dtype=torch.bfloat16 if is_bf16 else torch.float16), read
