"""Finds a checkpoint's vision tower. For a text-only one, imports nothing and reads one file."""

from importlib import import_module
from pathlib import Path

import torch

from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.families import UnsupportedError
from tokenmill.models.vision.encoder import Encoder
from tokenmill.models.vision.family import NoVisionError, VisionFamily
from tokenmill.weights.checkpoint import open_checkpoint, read_config

_VISION_KEYS = ("vision_config", "mm_vision_tower", "visual")
_FOR_IMAGES = {
    "idefics3": "idefics3.Idefics3",
    "smolvlm": "idefics3.Idefics3",
    "llava": "llava.Llava",
}
_ALSO_FOR_TEXT = {
    "gemma3": "gemma.Gemma3",
    "gemma4": "gemma.Gemma4",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3_vl.Qwen3VL"),
}
"""Text fine-tunes of these often come without the tower or its settings, and are still served."""


def load_encoder(folder: Path, device: torch.device) -> Encoder:
    """Raises `NoVisionError` for a model that takes no images here."""
    config = read_config(folder)
    if not any(config.get(key) is not None for key in _VISION_KEYS):
        raise NoVisionError("this model reads only text")
    model_type = str(config.get("model_type"))
    if model_type in _FOR_IMAGES:
        return _load(_FOR_IMAGES[model_type], folder, device)
    if model_type not in _ALSO_FOR_TEXT:
        raise NoVisionError(f"this model's vision family ({model_type}) is not supported")
    try:
        # Through transformers, image tokens would get the positions and the mask of text.
        read_architecture(config)
        return _load(_ALSO_FOR_TEXT[model_type], folder, device)
    except UnsupportedError as reason:
        raise NoVisionError(f"its language model is not tuned, since {reason}") from None
    except SetupError as error:
        raise NoVisionError(f"its vision tower was not loaded ({error})") from None


def _load(family_name: str, folder: Path, device: torch.device) -> Encoder:
    from transformers.initialization import no_init_weights

    module, name = family_name.split(".")
    build = getattr(import_module(f"{__package__}.{module}"), name)
    try:
        with no_init_weights():
            family: VisionFamily = build(folder)
    except OSError as error:
        raise SetupError(
            "The model's image settings (preprocessor_config.json) are missing or damaged. "
            "Download the model again, for example with `tokenmill download`."
        ) from error
    return Encoder(family, open_checkpoint(folder), device)
