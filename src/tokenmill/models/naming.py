"""Finds the language model among a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.models.architecture import Architecture
from tokenmill.weights.checkpoint import Checkpoint

TensorSource = Callable[[str, tuple[int, ...]], Tensor]
"""Gives the tensor of a name, such as `layers.0.mlp.up_proj.weight` or `HEAD`, and a shape."""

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
    checkpoint: Checkpoint, architecture: Architecture
) -> tuple[Architecture, TensorSource]:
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

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        return checkpoint.read(head if name == HEAD else prefix + name, shape)

    return architecture, read
