"""Holds a request's image files, within their caps, without holding memory."""

import hashlib
import threading
import weakref
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

from tokenmill.errors import Code, RequestError
from tokenmill.media.options import MIB, MediaOptions


class Spool:
    """One nameless temporary file, which goes away with the last reference to it."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(max_size=MIB)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = 0
        weakref.finalize(self, self._file.close)

    def append(self, piece: bytes) -> None:
        with self._lock:
            self._file.seek(self.size)
            self._file.write(piece)
            self.size += len(piece)

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


@dataclass(frozen=True, slots=True)
class ImageFile:
    digest: bytes
    spool: Spool
    start: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.start, self.size)


class ImageWriter:
    """Adds one file to a spool."""

    def __init__(self, spool: Spool, options: MediaOptions, salt: bytes) -> None:
        self._spool = spool
        self._options = options
        self._start = spool.size
        self._hash = hashlib.sha256(salt)

    def expect(self, size: int) -> None:
        """Refuses a file by the size that it declares."""
        self._check(size, f"{size} bytes")

    def write(self, piece: bytes) -> None:
        size = self._spool.size - self._start + len(piece)
        self._check(size, f"at least {size} bytes")
        self._hash.update(piece)
        self._spool.append(piece)

    def finish(self) -> ImageFile:
        size = self._spool.size - self._start
        return ImageFile(self._hash.digest(), self._spool, self._start, size)

    def _check(self, size: int, size_in_words: str) -> None:
        if size > self._options.max_image_bytes:
            raise RequestError(
                Code.IMAGE_TOO_LARGE,
                f"has {size_in_words}, and the limit is {self._options.max_image_bytes} "
                "(TOKENMILL_MAX_IMAGE_BYTES). Scale it down or compress it.",
            )
        if self._start + size > self._options.max_request_bytes:
            raise RequestError(
                Code.IMAGE_TOO_LARGE,
                f"takes the request's images past {self._options.max_request_bytes} bytes in all. "
                "Send fewer or smaller ones.",
            )
