"""Idefics3 and SmolVLM: a grid of tiles, and then the whole picture as one more."""

from typing import Any

import numpy as np
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import (
    Idefics3Connector,
    Idefics3VisionTransformer,
)

from tokenmill.models.vision.family import AS_BYTES, Pixels, ReadSettings, Tiles, VisionFamily

_BORDER = "<fake_token_around_image>"


class Idefics3(VisionFamily):
    """SmolVLM's own classes in transformers are these under other names."""

    name = "Idefics3"
    siglip = "vision_model"
    writes_text = True

    def __init__(self, read_settings: ReadSettings, config: Any) -> None:
        vision = config.vision_config
        self.image_token_id = self.placeholder_id = config.image_token_id
        self.processor: Any = Idefics3ImageProcessorPil.from_dict(read_settings())
        self._tower = Idefics3VisionTransformer(vision)
        self._connector = Idefics3Connector(config)
        self.parts = {"vision_model": self._tower, "connector": self._connector}
        side = self.processor.max_image_size["longest_edge"] // vision.patch_size
        self._tile_text = "<image>" * (side // config.scale_factor) ** 2

    def cut(self, picture: Pixels) -> Tiles:
        cut = self.processor([[picture]], do_pad=False, return_row_col_info=True, **AS_BYTES)
        text = self._layout(cut["rows"][0][0], cut["cols"][0][0])
        return Tiles(np.stack(cut["pixel_values"][0]), tuple(self.tokenize(text)))

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings: Tensor = self._connector(self._tower(pixels).last_hidden_state)
        return embeddings

    def _layout(self, num_rows: int, num_columns: int) -> str:
        whole = f"{_BORDER}<global-img>{self._tile_text}{_BORDER}"
        rows = [
            "".join(
                f"{_BORDER}<row_{row}_col_{column}>{self._tile_text}"
                for column in range(1, num_columns + 1)
            )
            for row in range(1, num_rows + 1)
        ]
        return "\n".join([*rows, "", whole]) if rows else whole
