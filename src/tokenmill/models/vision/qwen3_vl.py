"""Qwen3-VL and Qwen 3.5: one tile of the picture's own shape, with a position on three axes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from tokenmill.errors import Code, RequestError
from tokenmill.models.vision.family import Pixels, ReadSettings, Tiles, VisionFamily

_MAX_ASPECT = 200
"""The image processor's own limit."""


class Qwen3VL(VisionFamily):
    def __init__(self, read_settings: ReadSettings, config: Any) -> None:
        vision = config.vision_config
        self._has_deepstack = config.model_type.startswith("qwen3_vl")
        self.name = "Qwen3-VL" if self._has_deepstack else "Qwen 3.5"
        self.image_token_id = self.placeholder_id = config.image_token_id
        self.processor: Any = Qwen2VLImageProcessorPil.from_dict(read_settings())
        self._tower = (Qwen3VLVisionModel if self._has_deepstack else Qwen3_5VisionModel)(vision)
        self.parts = {"visual": self._tower}
        self._patch, self._merge = vision.patch_size, vision.spatial_merge_size
        self.num_deepstack = len(vision.deepstack_visual_indexes) if self._has_deepstack else 0
        self._num_frames = vision.temporal_patch_size

    def cut(self, picture: Pixels) -> Tiles:
        _, height, width = picture.shape
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise RequestError(
                Code.IMAGE_TOO_LARGE,
                f"is {width} × {height} pixels, and this model takes no side over "
                f"{_MAX_ASPECT} times the other. Crop it.",
            )
        settings, side = self.processor, self._patch * self._merge
        pixels = settings.resize(picture, settings.size, settings.resample, factor=side)
        grid = (1, pixels.shape[1] // side, pixels.shape[2] // side)
        positions = np.indices(grid, np.int32).reshape(3, -1).T
        return Tiles(pixels[None].copy(), (self.image_token_id,) * len(positions), positions)

    def forward(self, pixels: Tensor) -> Tensor:
        patch, merge = self._patch, self._merge
        num_rows, num_columns = (side // patch for side in pixels.shape[2:])
        # The patches of one token are neighbours, and a still picture is a repeated frame.
        blocks = pixels.reshape(3, num_rows // merge, merge, patch, -1, merge, patch)
        patches = blocks.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, patch, patch)
        frames = patches.expand(-1, -1, self._num_frames, -1, -1).flatten(1)
        output = self._tower(
            frames, torch.tensor([[1, num_rows, num_columns]], device=frames.device)
        )
        deeper = output.deepstack_features if self._has_deepstack else []
        return torch.cat([output.pooler_output, *deeper], dim=-1)[None]
