"""Everything in a request that is not text. Every method blocks, and is safe on any thread.

Once `cancelled` returns true, a method raises `concurrent.futures.CancelledError`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tokenmill.engine.request import EmbeddedSpan
from tokenmill.errors import Code, RequestError
from tokenmill.media.embeds import read_embeds
from tokenmill.media.options import MediaOptions
from tokenmill.media.picture import Picture
from tokenmill.media.shared_work import background_threads, coding_faults
from tokenmill.models.vision.family import NoVisionError
from tokenmill.models.vision.loader import load_encoder

if TYPE_CHECKING:
    from tokenmill.media.images import Images

__all__ = ["Media", "MediaOptions", "Picture"]


class Media:
    def __init__(
        self, folder: Path, hidden_size: int, device: torch.device | str, options: MediaOptions
    ) -> None:
        self._hidden_size = hidden_size
        self._options = options
        # A fixed number of threads bounds the memory that many payloads at once can take.
        self._unpackers = background_threads("tokenmill-embeds", 2)
        self._images: Images | None = None
        self._refusal = ""
        self.image_token_id: int | None = None
        """What the chat template gives for one image, if the model takes any."""
        self.image_margin = ""
        """Text that goes on both sides of it."""
        try:
            encoder = load_encoder(folder, torch.device(device))
        except NoVisionError as reason:
            self._refusal = str(reason)
            self.description = f"No images: {reason}."
        else:
            # Imported here so that a text-only model loads neither pillow nor requests.
            from tokenmill.media import images

            self._images = images.Images(encoder, options)
            self.image_token_id = encoder.family.placeholder_id
            self.image_margin = encoder.family.margin
            self.description = f"Images: {encoder.description}."

    def require_vision(self) -> Images:
        if self._images is None:
            raise RequestError(
                Code.IMAGES_NOT_SUPPORTED,
                f"The request has an image, but {self._refusal}. "
                "Leave it out, or use a model that reads images, such as Qwen3-VL or Gemma.",
            )
        return self._images

    def read_images(
        self, urls: Sequence[str], cancelled: Callable[[], bool], scope: bytes = b""
    ) -> list[Picture]:
        """Fetches and decodes all the images of one request. The tower does not run.

        Requests share the work on a picture only if their `scope` is equal.
        """
        return self.require_vision().read(urls, cancelled, scope) if urls else []

    def embed(
        self, picture: Picture, start: int, cancelled: Callable[[], bool]
    ) -> list[EmbeddedSpan]:
        """One span for each tile, for a picture whose tokens begin at position `start`."""
        return self.require_vision().embed(picture, start, cancelled)

    def read_embeds(self, payload: str, max_input_tokens: int) -> EmbeddedSpan:
        if not self._options.enable_prompt_embeds:
            raise RequestError(
                Code.BAD_PROMPT_EMBEDS,
                "prompt_embeds is switched off on this server. "
                "Send text, or start the server with TOKENMILL_ENABLE_PROMPT_EMBEDS=1.",
            )
        with coding_faults("reading prompt_embeds"):
            job = self._unpackers.submit(read_embeds, payload, self._hidden_size, max_input_tokens)
            return job.result()

    def close(self) -> None:
        self._unpackers.shutdown()
        if self._images is not None:
            self._images.close()
