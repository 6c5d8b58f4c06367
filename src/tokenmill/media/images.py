"""The way of an image: its file, its tiles, its embeddings.

A waiting request holds only its files, on disk. Pixels and activations exist on a fixed number of
threads and in two bounded caches, so memory does not grow with the number of callers.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from tokenmill.backends.machine import available_threads
from tokenmill.backends.step import Ints
from tokenmill.engine.request import EmbeddedSpan
from tokenmill.errors import Code, RequestError
from tokenmill.media.decoder import Decoder
from tokenmill.media.options import MAX_IMAGES, MIB, MediaOptions
from tokenmill.media.picture import Picture
from tokenmill.media.shared_work import SharedWork, coding_faults
from tokenmill.media.sources import Sources
from tokenmill.media.spool import ImageFile
from tokenmill.models.vision.encoder import Encoder
from tokenmill.models.vision.family import Tiles

_TILE_CACHE_BYTES = 32 * MIB
_EMBEDDING_CACHE_BYTES = 64 * MIB
_MAX_DECODING_THREADS = 4


@dataclass(frozen=True, slots=True)
class _Encoded:
    token_ids: tuple[int, ...]
    embeddings: Tensor
    """`[tiles, tokens of a tile, width]`."""
    rotary_positions: Ints | None

    @property
    def nbytes(self) -> int:
        """A photo can take Qwen more than the whole cache. It is then kept alone, not dropped."""
        return min(self.embeddings.nbytes, _EMBEDDING_CACHE_BYTES)


class Images:
    def __init__(self, encoder: Encoder, options: MediaOptions) -> None:
        self._encoder = encoder
        self._options = options
        self._decoder = Decoder()
        self._num_threads = options.threads or available_threads()
        num_decoders = min(_MAX_DECODING_THREADS, max(1, self._num_threads // 2))
        self._tiles = SharedWork[Tiles]("tokenmill-decode", num_decoders, _TILE_CACHE_BYTES)
        self._encoded = SharedWork[_Encoded]("tokenmill-tower", 1, _EMBEDDING_CACHE_BYTES)

    def read(
        self, urls: Sequence[str], cancelled: Callable[[], bool], scope: bytes
    ) -> list[Picture]:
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
                known = self._encoded.peek(file.digest) or self._tiles_of(file, cancelled)
                pictures.append(Picture(known.token_ids, file))
        return pictures

    def embed(
        self, picture: Picture, start: int, cancelled: Callable[[], bool]
    ) -> list[EmbeddedSpan]:
        file = picture.file

        def encode(stop_if_unwanted: Callable[[], None]) -> _Encoded:
            # The count is each thread's own, and torch's default ignores a container's limit.
            if torch.get_num_threads() != self._num_threads:
                torch.set_num_threads(self._num_threads)
            tiles = self._tiles.peek(file.digest) or self._cut(file, stop_if_unwanted)
            embeddings = self._encoder.encode(tiles, stop_if_unwanted)
            return _Encoded(tiles.token_ids, embeddings, tiles.rotary_positions)

        with coding_faults("encoding an image"):
            encoded = self._encoded.get(file.digest, encode, cancelled)
        family = self._encoder.family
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

    def close(self) -> None:
        self._encoded.close()
        self._tiles.close()
        self._decoder.close()

    def _tiles_of(self, file: ImageFile, cancelled: Callable[[], bool]) -> Tiles:
        return self._tiles.get(file.digest, partial(self._cut, file), cancelled)

    def _cut(self, file: ImageFile, stop_if_unwanted: Callable[[], None]) -> Tiles:
        picture = self._decoder.decode(file.read(), lambda: bool(stop_if_unwanted()))
        return self._encoder.cut(picture)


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
