"""Gemma 3 and 4: one tile between a start and an end token, whose tokens may all see each other."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder
from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

from tokenmill.models.vision.family import AS_BYTES, Pixels, ReadSettings, Tiles, VisionFamily


class Gemma3(VisionFamily):
    name = "Gemma 3"
    margin = "\n\n"
    is_bidirectional = True
    siglip = "vision_tower"

    def __init__(self, read_settings: ReadSettings, config: Any) -> None:
        config.vision_config.vision_use_head = False
        self.image_token_id = config.image_token_id
        self.placeholder_id = config.boi_token_id
        self.processor: Any = Gemma3ImageProcessorPil.from_dict(read_settings())
        self._tower = AutoModel.from_config(config.vision_config)
        self._projector = Gemma3MultiModalProjector(config)
        self.parts = {"vision_tower": self._tower, "multi_modal_projector": self._projector}
        inner = (self.image_token_id,) * config.mm_tokens_per_image
        self._token_ids = (config.boi_token_id, *inner, config.eoi_token_id)

    def cut(self, picture: Pixels) -> Tiles:
        pixels = self.processor([picture], do_pan_and_scan=False, **AS_BYTES)["pixel_values"]
        return Tiles(np.stack(pixels), self._token_ids)

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings: Tensor = self._projector(self._tower(pixels).last_hidden_state)
        return embeddings


class _Gemma4Tiling(VisionFamily):
    """The tile has the picture's own shape, at a fixed area."""

    name = "Gemma 4"

    def __init__(self, read_settings: ReadSettings, config: Any) -> None:
        self.image_token_id = self.placeholder_id = config.image_token_id
        self.is_bidirectional = config.text_config.use_bidirectional_attention == "vision"
        # The unified model's own processor has the same settings and sizes, and needs torchvision.
        self.processor: Any = Gemma4ImageProcessorPil.from_dict(read_settings())
        self._start_id, self._end_id = config.boi_token_id, config.eoi_token_id

    def cut(self, picture: Pixels) -> Tiles:
        settings = self.processor
        patch, pooled = settings.patch_size, settings.pooling_kernel_size
        pixels = settings.aspect_ratio_preserving_resize(
            picture,
            patch_size=patch,
            max_patches=settings.max_soft_tokens * pooled**2,
            pooling_kernel_size=pooled,
            resample=settings.resample,
        )
        inner = (self.image_token_id,) * (pixels[0].size // (patch * pooled) ** 2)
        return Tiles(pixels[None].copy(), (self._start_id, *inner, self._end_id))


class Gemma4(_Gemma4Tiling):
    def __init__(self, read_settings: ReadSettings, config: Any) -> None:
        super().__init__(read_settings, config)
        self._tower = AutoModel.from_config(config.vision_config)
        self._embedder = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        self.parts = {"vision_tower": self._tower, "embed_vision": self._embedder}

    def forward(self, pixels: Tensor) -> Tensor:
        features = self._tower(*_patches(pixels, self.processor.patch_size)).last_hidden_state
        embeddings: Tensor = self._embedder(features)
        return embeddings[None]


class Gemma4Unified(_Gemma4Tiling):
    """No tower: each token is a projection of its own pixels."""

    def __init__(self, read_settings: ReadSettings, config: Any) -> None:
        super().__init__(read_settings, config)
        self._embedder = Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)
        self.parts = {"embed_vision": self._embedder}

    def forward(self, pixels: Tensor) -> Tensor:
        side = self.processor.patch_size * self.processor.pooling_kernel_size
        embeddings: Tensor = self._embedder(*_patches(pixels, side), return_dict=True).pooler_output
        return embeddings


def _patches(pixels: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """One tile's squares, row by row, and the column and row of each."""
    num_rows, num_columns = (each // side for each in pixels.shape[2:])
    grid = pixels.reshape(3, num_rows, side, num_columns, side)
    patches = grid.permute(1, 3, 2, 4, 0).reshape(1, num_rows * num_columns, -1)
    index = torch.arange(num_rows * num_columns, device=pixels.device)
    return patches, torch.stack([index % num_columns, index // num_columns], dim=-1)[None]
