"""What a family of vision models supplies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

Pixels = NDArray[np.uint8]
"""A picture in RGB, as `[3, height, width]`."""
ReadSettings = Callable[[], dict[str, Any]]
"""Gives what preprocessor_config.json holds."""


class NoVisionError(Exception):
    """The model is served, but without images. The message is a clause that says why."""


@dataclass(frozen=True, slots=True)
class Tiles:
    """A picture as the tower takes it."""

    pixels: NDArray[np.uint8]
    """`[tiles, 3, height, width]`."""
    token_ids: tuple[int, ...]
    """The picture's place in the prompt, with one run of image tokens for each tile."""
    rotary_positions: NDArray[np.int32] | None = None
    """The positions of a picture that is one tile: see `EmbeddedSpan.rotary_positions`."""

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


class VisionFamily(Protocol):
    """A family is made from its image settings and transformers' config."""

    name: str
    image_token_id: int
    placeholder_id: int
    """What the chat template writes for a picture."""
    margin: str = ""
    """Text on both sides of that. It is tokenized together with the text that it touches."""
    is_bidirectional: bool = False
    num_deepstack: int = 0
    processor: Any
    """transformers' image processor, for its scale, mean and deviation."""
    parts: dict[str, nn.Module]
    """Modules with no weights yet, each under its prefix in the checkpoint."""
    siglip: str | None = None
    """The part, if any, that is SigLIP's tower, and of which only the last states are used."""
    writes_text: bool = False
    """Whether a picture's place holds text. `tokenize` must then be set before `cut`."""
    tokenize: Callable[[str], list[int]]

    def cut(self, picture: Pixels) -> Tiles: ...

    def forward(self, pixels: Tensor) -> Tensor:
        """From normalized tiles to `[tiles, tokens of a tile, width]`.

        A row is the token's embedding, and then its `num_deepstack` further ones.
        """


AS_BYTES = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
"""Asks an image processor for 8-bit pixels: a quarter of the size to keep and to transfer."""
