"""Finds a checkpoint's vision tower. For a text-only one, imports nothing and reads one file."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from tokenmill.backends.machine import device_errors, free_device_bytes
from tokenmill.backends.protocol import BackendOptions
from tokenmill.errors import DeviceLostError, SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import Overlay, open_checkpoint, read_config, read_text_config
from tokenmill.models.config import Config, UnsupportedError
from tokenmill.models.memory import size_text
from tokenmill.models.vision.encoder import Encoder, missing_or_spare, tower_dtype
from tokenmill.models.vision.family import NoVisionError, ReadSettings, VisionFamily
from tokenmill.weights.gguf.companions import companions_of
from tokenmill.weights.gguf.header import is_gguf
from tokenmill.weights.gguf.mmproj import Mmproj, find_mmproj
from tokenmill.weights.side_files import DOWNLOAD_AGAIN

NO_MMPROJ = "this model reads only text, and has no mmproj file beside it"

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
_SEEN_BY_TOWERS = ("hidden_size", "use_bidirectional_attention")
"""The language model's keys that a vision family reads."""

log = logging.getLogger(__name__)


def load_encoder(
    folder: Path,
    device: torch.device,
    kernels: BackendOptions | None = None,
    overlay: Overlay | None = None,
) -> Encoder:
    """Raises `NoVisionError` for a model that takes no images here."""
    if is_gguf(folder):
        return _load_mmproj(folder, device, kernels)
    config = read_config(folder)
    family_name = _family_name(config)
    try:
        return _load(family_name, folder, device, kernels, overlay)
    except SetupError as error:
        if config["model_type"] in _FOR_IMAGES:
            raise
        raise NoVisionError(f"its vision tower was not loaded ({error})") from None


def plan_mmproj(file: Path) -> Mmproj:
    """The mmproj file that gives a GGUF model its sight, by headers alone, or `NoVisionError`."""
    with _as_no_vision(file):
        if (mmproj := find_mmproj(file, read_text_config(file))) is None:
            raise NoVisionError(NO_MMPROJ)
        if names := missing_or_spare(_family_of(mmproj, "meta"), mmproj):
            raise SetupError(f"The tensors of {mmproj.path.name} do not fit it, as {names[0]}.")
    return mmproj


def mmproj_bytes(mmproj: Mmproj, device: torch.device, free: int) -> int:
    """Raises `NoVisionError` if the tower would leave the cache too little of `free`."""
    if (size := mmproj.num_weights * tower_dtype(mmproj.dtype, device).itemsize) > free / 2:
        raise NoVisionError(
            f"its vision tower, {mmproj.path.name}, needs {size_text(size)}, which is over half "
            "of the memory that the language model leaves"
        )
    return size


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


def _load_mmproj(file: Path, device: torch.device, kernels: BackendOptions | None) -> Encoder:
    try:
        mmproj = plan_mmproj(file)
        mmproj_bytes(mmproj, device, free_device_bytes(device))
        with _as_no_vision(file), device_errors():
            encoder = Encoder(_family_of(mmproj, "cpu"), mmproj, device, kernels)
    except NoVisionError as error:
        reason = str(error)
    else:
        for note in mmproj.notes:
            log.warning("%s", note)
        encoder.description += f", from {mmproj.path.name}"
        return encoder
    if reason != NO_MMPROJ:
        log.warning("%s takes no images: %s.", file.name, reason)
        gc.collect()  # A half-made tower refers to itself, and the cache is to have its memory.
    raise NoVisionError(reason)


@contextmanager
def _as_no_vision(file: Path) -> Iterator[None]:
    """No fault of an mmproj file stops the model from serving text."""
    try:
        yield
    except (NoVisionError, DeviceLostError):
        raise
    except Exception as error:
        # Callers read this too, and a path would tell them too much.
        reason = str(error).replace(f"{companions_of(file)[0]}/", "") or type(error).__name__
        raise NoVisionError(f"its mmproj file is not used ({reason})") from None


def _family_of(mmproj: Mmproj, device: str) -> VisionFamily:
    from transformers import AutoConfig

    keys, text = mmproj.config | mmproj.token_ids(), mmproj.config["text_config"]
    name, settings = _family_name(keys), mmproj.image_settings()
    seen = {key: text[key] for key in _SEEN_BY_TOWERS if key in text}
    keys |= {"text_config": seen | {"num_attention_heads": 1}, "pad_token_id": None}
    with torch.device(device):
        return _build(name, lambda: AutoConfig.for_model(**deepcopy(keys)), lambda: settings)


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
    from transformers.image_processing_base import ImageProcessingMixin

    family = _build(
        family_name,
        lambda: AutoConfig.from_pretrained(folder, trust_remote_code=False),
        lambda: ImageProcessingMixin.get_image_processor_dict(folder)[0],
    )
    return Encoder(family, open_checkpoint(folder, overlay), device, kernels)


def _build(
    family_name: str, make_config: Callable[[], Any], read_settings: ReadSettings
) -> VisionFamily:
    from transformers.initialization import no_init_weights

    module, name = family_name.split(".")
    build = getattr(import_module(f"{__package__}.{module}"), name)
    try:
        config = make_config()
        config.vision_config._attn_implementation = "sdpa"
        with no_init_weights():
            family: VisionFamily = build(read_settings, config)
    except OSError as error:
        raise SetupError(
            "The model's image settings (preprocessor_config.json) are missing or damaged. "
            + DOWNLOAD_AGAIN
        ) from error
    except NoVisionError:
        raise
    except Exception as error:
        raise _unreadable(error) from error
    return family


def _unreadable(error: Exception) -> SetupError:
    return SetupError(
        "transformers cannot make a vision tower from the model's settings "
        f"({type(error).__name__}: {error}). Correct them, or download the model again."
    )
