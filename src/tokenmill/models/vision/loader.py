"""Finds a checkpoint's vision tower. For a text-only one, imports nothing and reads one file."""

from importlib import import_module
from pathlib import Path

import torch

from tokenmill.backends.protocol import BackendOptions
from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import Overlay, open_checkpoint, read_config
from tokenmill.models.config import Config, UnsupportedError
from tokenmill.models.vision.encoder import Encoder, tower_dtype
from tokenmill.models.vision.family import NoVisionError, VisionFamily
from tokenmill.weights.side_files import DOWNLOAD_AGAIN

_VISION_KEYS = ("vision_config", "mm_vision_tower", "visual")
_FOR_IMAGES = {
    "idefics3": "idefics3.Idefics3",
    "smolvlm": "idefics3.Idefics3",
    "llava": "llava.Llava",
}
_ALSO_FOR_TEXT = {
    "gemma3": "gemma.Gemma3",
    "gemma4": "gemma.Gemma4",
    "gemma4_unified": "gemma.Gemma4Unified",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3_vl.Qwen3VL"),
}
"""Text fine-tunes of these often come without the tower or its settings, and are still served."""
_NOT_FOR_IMAGES = ("language_model", "text_model", "audio_tower", "embed_audio")


def load_encoder(
    folder: Path,
    device: torch.device,
    kernels: BackendOptions | None = None,
    overlay: Overlay | None = None,
) -> Encoder:
    """Raises `NoVisionError` for a model that takes no images here."""
    config = read_config(folder)
    family_name = _family_name(config)
    try:
        return _load(family_name, folder, device, kernels, overlay)
    except SetupError as error:
        if config["model_type"] in _FOR_IMAGES:
            raise
        raise NoVisionError(f"its vision tower was not loaded ({error})") from None


def tower_bytes(folder: Path, stored: torch.dtype, device: torch.device) -> int:
    """What `load_encoder` would take, by the config alone: 0 for a model that takes no images."""
    try:
        _family_name(read_config(folder))
    except NoVisionError:
        return 0
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config)
    except Exception as error:
        raise _unreadable(error) from error
    parts = (part for name, part in model.named_children() if name not in _NOT_FOR_IMAGES)
    num_weights: int = sum(each.numel() for part in parts for each in part.parameters())
    return num_weights * tower_dtype(stored, device).itemsize


def _family_name(config: Config) -> str:
    if not any(config.get(key) is not None for key in _VISION_KEYS):
        raise NoVisionError("this model reads only text")
    model_type = str(config.get("model_type"))
    if model_type in _FOR_IMAGES:
        return _FOR_IMAGES[model_type]
    if model_type not in _ALSO_FOR_TEXT:
        raise NoVisionError(f"this model's vision family ({model_type}) is not supported")
    try:
        # Through transformers, image tokens would get the positions and the mask of text.
        read_architecture(config)
    except UnsupportedError as reason:
        raise NoVisionError(f"its language model is not tuned, since {reason}") from None
    return _ALSO_FOR_TEXT[model_type]


def _load(
    family_name: str,
    folder: Path,
    device: torch.device,
    kernels: BackendOptions | None,
    overlay: Overlay | None,
) -> Encoder:
    from transformers import AutoConfig
    from transformers.initialization import no_init_weights

    module, name = family_name.split(".")
    build = getattr(import_module(f"{__package__}.{module}"), name)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.vision_config._attn_implementation = "sdpa"
        with no_init_weights():
            family: VisionFamily = build(folder, config)
    except OSError as error:
        raise SetupError(
            "The model's image settings (preprocessor_config.json) are missing or damaged. "
            + DOWNLOAD_AGAIN
        ) from error
    except NoVisionError:
        raise
    except Exception as error:
        raise _unreadable(error) from error
    return Encoder(family, open_checkpoint(folder, overlay), device, kernels)


def _unreadable(error: Exception) -> SetupError:
    return SetupError(
        "transformers cannot make a vision tower from the model's settings "
        f"({type(error).__name__}: {error}). Correct them, or download the model again."
    )
