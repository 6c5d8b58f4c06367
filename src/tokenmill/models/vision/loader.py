"""Finds a checkpoint's vision tower. For a text-only one, imports nothing and reads one file."""

from pathlib import Path

import torch

from tokenmill.errors import SetupError
from tokenmill.models.vision.encoder import Encoder
from tokenmill.models.vision.family import NoVisionError, VisionFamily
from tokenmill.weights.checkpoint import Checkpoint, read_config

_VISION_KEYS = ("vision_config", "mm_vision_tower", "visual")


def load_encoder(folder: Path, device: torch.device) -> Encoder:
    """Raises `NoVisionError` for a model that takes no images here."""
    config = read_config(folder)
    if not any(key in config for key in _VISION_KEYS):
        raise NoVisionError("this model reads only text")
    try:
        family = _build_family(config.get("model_type"), folder)
    except OSError as error:
        raise SetupError(
            f"The image settings in {folder} (preprocessor_config.json) are missing or damaged. "
            "Download the model again, for example with `tokenmill download`."
        ) from error
    return Encoder(family, Checkpoint(folder), device)


def _build_family(model_type: object, folder: Path) -> VisionFamily:
    if model_type not in ("idefics3", "smolvlm", "llava"):
        raise NoVisionError(f"this model's vision family ({model_type}) is not supported")

    from transformers.initialization import no_init_weights

    if model_type == "llava":
        from tokenmill.models.vision.llava import Llava

        with no_init_weights():
            return Llava(folder)

    from tokenmill.models.vision.idefics3 import Idefics3

    with no_init_weights():
        return Idefics3(folder)
