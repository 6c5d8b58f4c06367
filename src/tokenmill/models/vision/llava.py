"""LLaVA: one tile for each picture, through a CLIP or SigLIP tower."""

from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from tokenmill.models.vision.family import (
    AS_BYTES,
    NoVisionError,
    Pixels,
    ReadSettings,
    Tiles,
    VisionFamily,
)

_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}
_PROCESSORS = ("CLIP", "Llava", "Siglip")

_MAX_ASPECT = 32
_MAX_PADDED_SIDE = 4096


class Llava(VisionFamily):
    name = "LLaVA"

    def __init__(self, read_settings: ReadSettings, config: Any) -> None:
        vision = config.vision_config
        if vision.model_type not in _CLASS_TOKENS:
            raise NoVisionError(f"this model's vision tower ({vision.model_type}) is not supported")
        self.image_token_id = self.placeholder_id = config.image_token_id
        self.processor = _load_processor(read_settings())
        wanted = config.vision_feature_layer
        states = range(vision.num_hidden_layers + 1)
        self._layers = [states[i] for i in ([wanted] if isinstance(wanted, int) else wanted)]
        self._num_dropped = int(config.vision_feature_select_strategy == "default")
        self._num_tokens = (
            (vision.image_size // vision.patch_size) ** 2
            + _CLASS_TOKENS[vision.model_type]
            - self._num_dropped
        )
        # Layers past the last wanted one, and SigLIP's pooling head, would run for nothing.
        vision.num_hidden_layers = max(1, *self._layers)
        vision.vision_use_head = False
        self._tower = transformers.AutoModel.from_config(vision)
        self._tower.post_layernorm = torch.nn.Identity()  # It comes after every hidden state.
        self._projector = LlavaMultiModalProjector(config)
        self.parts = {"vision_tower": self._tower, "multi_modal_projector": self._projector}

    def cut(self, picture: Pixels) -> Tiles:
        pixels = self.processor([self._tamed(picture)], **AS_BYTES)["pixel_values"]
        return Tiles(np.stack(pixels), (self.image_token_id,) * self._num_tokens)

    def forward(self, pixels: Tensor) -> Tensor:
        states = self._tower(pixels, output_hidden_states=True).hidden_states
        features = torch.cat([states[layer] for layer in self._layers], dim=-1)
        embeddings: Tensor = self._projector(features[:, self._num_dropped :])
        return embeddings

    def _tamed(self, picture: Pixels) -> Pixels:
        """A thin picture would grow to gigabytes, padded square or scaled by its short side."""
        _, height, width = picture.shape
        if getattr(self.processor, "do_pad", False):
            if (factor := -(-max(width, height) // _MAX_PADDED_SIDE)) == 1:
                return picture
            reduced = Image.fromarray(picture.transpose(1, 2, 0)).reduce(factor)
            return np.asarray(reduced).transpose(2, 0, 1)
        if self.processor.do_center_crop:
            longest = _MAX_ASPECT * min(width, height)
            left, top = max(0, width - longest) // 2, max(0, height - longest) // 2
            return picture[:, top : height - top, left : width - left]
        return picture


def _load_processor(settings: dict[str, Any]) -> Any:
    """Always the pillow variant, so that pixels do not depend on whether torchvision is there."""
    kind = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
    for prefix in _PROCESSORS:
        if kind.startswith((f"{prefix}ImageProcessor", f"{prefix}FeatureExtractor")):
            return getattr(transformers, f"{prefix}ImageProcessorPil").from_dict(settings)
    raise NoVisionError(f"this model's image processor ({kind}) is not supported")
