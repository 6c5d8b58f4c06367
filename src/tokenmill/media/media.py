"""Everything in a request that is not text: pictures, and prompt embeddings.

A picture goes from its file to tiles to embeddings. A waiting request holds only its files, on
disk. Pixels and activations exist on a fixed number of threads and in two bounded caches, so memory
does not grow with the number of callers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tokenmill.backends.machine import available_threads
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.step import Ints
from tokenmill.children import Cancelled
from tokenmill.engine.request import EmbeddedSpan
from tokenmill.errors import Code, RequestError
from tokenmill.media.embeds import read_embeds
from tokenmill.media.limits import MAX_IMAGES, MIB, MediaOptions
from tokenmill.media.shared_work import SharedWork, background_threads, coding_faults
from tokenmill.models.checkpoint import Overlay
from tokenmill.models.vision.encoder import Encoder
from tokenmill.models.vision.family import NoVisionError, Tiles
from tokenmill.models.vision.loader import load_encoder
from tokenmill.tokenizer.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from tokenmill.media.sources import ImageFile

__all__ = ["Media", "MediaOptions", "Picture"]

_TILE_CACHE_BYTES = 32 * MIB
_EMBEDDING_CACHE_BYTES = 64 * MIB
_MAX_DECODING_THREADS = 4


@dataclass(frozen=True, slots=True)
class Picture:
    """An image that has been read and checked, and not yet encoded."""

    token_ids: tuple[int, ...]
    """What replaces the chat template's one image token."""
    file: ImageFile


@dataclass(frozen=True, slots=True)
class _Encoded:
    token_ids: tuple[int, ...]
    embeddings: torch.Tensor
    """`[tiles, tokens of a tile, width]`."""
    rotary_positions: Ints | None

    @property
    def nbytes(self) -> int:
        """A photo can take Qwen more than the whole cache. It is then kept alone, not dropped."""
        return min(self.embeddings.nbytes, _EMBEDDING_CACHE_BYTES)


class Media:
    """Every method blocks, is safe on any thread, and raises `CancelledError` once `cancelled`."""

    def __init__(
        self,
        folder: Path,
        hidden_size: int,
        device: torch.device | str,
        options: MediaOptions,
        kernels: BackendOptions | None = None,
        overlay: Overlay | None = None,
    ) -> None:
        """`kernels` are the back end for a tower that can run on one."""
        self._hidden_size = hidden_size
        self._options = options
        # A fixed number of threads bounds the memory that many payloads at once can take.
        self._unpackers = background_threads("tokenmill-embeds", 2)
        self._num_threads = options.threads or available_threads()
        num_decoders = min(_MAX_DECODING_THREADS, max(1, self._num_threads // 2))
        self._tiles = SharedWork[Tiles]("tokenmill-decode", num_decoders, _TILE_CACHE_BYTES)
        self._encoded = SharedWork[_Encoded]("tokenmill-tower", 1, _EMBEDDING_CACHE_BYTES)
        self._encoder: Encoder | None = None
        self.image_token_id: int | None = None
        """What the chat template gives for one image, if the model takes any."""
        self.image_margin = ""
        """Text that goes on both sides of that token."""
        try:
            self._encoder = encoder = load_encoder(folder, torch.device(device), kernels, overlay)
        except NoVisionError as reason:
            self._refusal, self.description = str(reason), f"No images: {reason}."
            return
        from tokenmill.media.decoding import Decoder  # A model for text has no use for Pillow.

        if encoder.family.writes_text:
            encoder.family.tokenize = load_tokenizer(folder).encode
        self._decoder = Decoder()
        self._unpackers.submit(self._decoder.warm_up)
        self.image_token_id = encoder.family.placeholder_id
        self.image_margin = encoder.family.margin
        self.description = f"Images: {encoder.description}."

    def require_vision(self) -> Encoder:
        if self._encoder is None:
            raise RequestError(
                Code.IMAGES_NOT_SUPPORTED,
                f"The request has an image, but {self._refusal}. "
                "Leave it out, or use a model that reads images, such as Qwen3-VL or Gemma.",
            )
        return self._encoder

    def read_images(
        self, urls: Sequence[str], cancelled: Cancelled, scope: bytes = b""
    ) -> list[Picture]:
        """Fetches and decodes all the images of one request. The tower does not run.

        Requests share the work on a picture only if their `scope` is equal.
        """
        if not urls:
            return []
        self.require_vision()
        from tokenmill.media.sources import Sources  # It imports requests.

        if len(urls) > MAX_IMAGES:
            raise RequestError(
                Code.IMAGE_TOO_LARGE,
                f"The request has {len(urls)} images, and the limit is {MAX_IMAGES}. Send fewer.",
            )
        # All are fetched first, so that a wait for a decoder does not count against the deadline.
        sources = Sources(self._options, cancelled, scope)
        files = []
        for index, url in enumerate(urls):
            with _naming_image(index, len(urls)):
                files.append(sources.read(url))
        pictures = []
        for index, file in enumerate(files):
            with _naming_image(index, len(urls)):
                known, cut = self._encoded.peek(file.digest), partial(self._cut, file)
                token_ids = (known or self._tiles.get(file.digest, cut, cancelled)).token_ids
                pictures.append(Picture(token_ids, file))
        return pictures

    def embed(self, picture: Picture, start: int, cancelled: Cancelled) -> list[EmbeddedSpan]:
        """Gives one span for each tile of a picture whose tokens begin at position `start`."""
        file, encoder = picture.file, self.require_vision()

        def encode(stop_if_unwanted: Callable[[], None]) -> _Encoded:
            # The count is each thread's own, and torch's default ignores a container's limit.
            if torch.get_num_threads() != self._num_threads:
                torch.set_num_threads(self._num_threads)
            tiles = self._tiles.peek(file.digest) or self._cut(file, stop_if_unwanted)
            embeddings = encoder.encode(tiles, stop_if_unwanted)
            return _Encoded(tiles.token_ids, embeddings, tiles.rotary_positions)

        with coding_faults("encoding an image"):
            encoded = self._encoded.get(file.digest, encode, cancelled)
        family = encoder.family
        offsets = _run_starts(picture.token_ids, family.image_token_id)
        levels = encoded.embeddings.unflatten(-1, (1 + family.num_deepstack, -1))
        return [
            EmbeddedSpan(
                start + offset,
                tile[:, 0].contiguous(),
                hashlib.sha256(file.digest + b"%d" % offset).digest(),
                encoded.rotary_positions,
                family.is_bidirectional,
                tile[:, 1:] if family.num_deepstack else None,
            )
            for offset, tile in zip(offsets, levels, strict=True)
        ]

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
        self._encoded.close()
        self._tiles.close()
        if self._encoder:
            self._encoder.close()
            self._decoder.close()

    def _cut(self, file: ImageFile, stop_if_unwanted: Callable[[], object]) -> Tiles:
        picture = self._decoder.decode(file.read(), lambda: bool(stop_if_unwanted()))
        return self.require_vision().cut(picture)


def _run_starts(token_ids: Sequence[int], wanted: int) -> Iterator[int]:
    position = 0
    for token_id, run in groupby(token_ids):
        if token_id == wanted:
            yield position
        position += len(list(run))


@contextmanager
def _naming_image(index: int, count: int) -> Iterator[None]:
    """The modules below say what is wrong with an image; this puts the subject in front."""
    with coding_faults("reading an image"):
        try:
            yield
        except RequestError as error:
            if error.code.is_server_fault:
                raise
            subject = "The image" if count == 1 else f"Image {index + 1} of {count}"
            raise RequestError(error.code, f"{subject} {error.detail}") from None
