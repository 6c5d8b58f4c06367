"""Idefics3 and SmolVLM: a grid of tiles, and then the whole picture as one more."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import (
    Idefics3Connector,
    Idefics3VisionTransformer,
)

from tokenmill.models.vision.family import AS_BYTES, Pixels, Tiles, VisionFamily

_BORDER = "<fake_token_around_image>"


class Idefics3(VisionFamily):
    """SmolVLM's own classes in transformers are these under other names."""

    name = "Idefics3"
    siglip = "vision_model"

    def __init__(self, folder: Path, config: Any) -> None:
        vision = config.vision_config
        self.image_token_id = self.placeholder_id = config.image_token_id
        self.processor: Any = Idefics3ImageProcessorPil.from_pretrained(folder)
        self._tower = Idefics3VisionTransformer(vision)
        self._connector = Idefics3Connector(config)
        self.parts = {"vision_model": self._tower, "connector": self._connector}
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        side = self.processor.max_image_size["longest_edge"] // vision.patch_size
        self._tile_text = "<image>" * (side // config.scale_factor) ** 2

    def cut(self, picture: Pixels) -> Tiles:
        cut = self.processor([[picture]], do_pad=False, return_row_col_info=True, **AS_BYTES)
        text = self._layout(cut["rows"][0][0], cut["cols"][0][0])
        token_ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return Tiles(np.stack(cut["pixel_values"][0]), tuple(token_ids))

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
