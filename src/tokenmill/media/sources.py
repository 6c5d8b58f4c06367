"""From an image's URL to its bytes, which wait on disk. Nothing here can name a server's file."""

import hashlib
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile

from tokenmill.errors import Code, RequestError
from tokenmill.media.fetching import fetch
from tokenmill.media.inline import PayloadError, decode_data_url, is_data_url
from tokenmill.media.limits import MIB, MediaOptions

MAX_URL_CHARS = 16_384

_HTTP_URL = re.compile(r"[\s\ufeff]{0,64}(?=https?://)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ImageFile:
    digest: bytes
    read: Callable[[], bytes]


class Sources:
    """Reads the images of one request, which share a deadline and a nameless temporary file.

    That file goes away with the last of its `ImageFile`s.
    """

    def __init__(
        self, options: MediaOptions, cancelled: Callable[[], bool], scope: bytes = b""
    ) -> None:
        self._options = options
        self._cancelled = cancelled
        self._deadline = time.monotonic() + options.fetch_seconds
        self._spool = SpooledTemporaryFile(max_size=MIB)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._lock = threading.Lock()
        self._start = self._end = 0
        """Where the image that is being read lies in the spool."""
        # Every cache goes by a file's digest, so a salt keeps a scope's entries its own.
        scope = scope if options.share_images else secrets.token_bytes(16)
        self._salt = hashlib.sha256(scope).digest()

    def read(self, url: str) -> ImageFile:
        self._start, self._hash = self._end, hashlib.sha256(self._salt)
        try:
            if is_data_url(url):
                for piece in decode_data_url(url):
                    self.write(piece)
            else:
                fetch(_http_url(url), self, self._options, self._deadline, self._cancelled)
        except PayloadError as error:
            advice = "Send data:image/png;base64, and then the whole file."
            raise RequestError(Code.IMAGE_UNREADABLE, f"{error}. {advice}") from None
        return ImageFile(self._hash.digest(), partial(self._content, self._start, self._end))

    def expect(self, size: int, qualifier: str = "") -> None:
        """Refuses an image of this size."""
        if size > self._options.max_image_bytes:
            raise RequestError(
                Code.IMAGE_TOO_LARGE,
                f"has {qualifier}{size} bytes, and the limit is {self._options.max_image_bytes} "
                "(TOKENMILL_MAX_IMAGE_BYTES). Scale it down or compress it.",
            )
        if self._start + size > self._options.max_request_bytes:
            raise RequestError(
                Code.IMAGE_TOO_LARGE,
                f"takes the request's images past {self._options.max_request_bytes} bytes in all. "
                "Send fewer or smaller ones.",
            )

    def write(self, piece: bytes) -> None:
        self.expect(self._end - self._start + len(piece), "at least ")
        self._hash.update(piece)
        with self._lock:
            self._spool.seek(self._end)
            self._end += self._spool.write(piece)

    def _content(self, start: int, end: int) -> bytes:
        with self._lock:
            self._spool.seek(start)
            return self._spool.read(end - start)


def _http_url(url: str) -> str:
    leading_space = _HTTP_URL.match(url)
    if leading_space is None:
        raise RequestError(
            Code.IMAGE_FETCH_FAILED,
            "is not an http(s) or data: URL. Paths are never read: send a file, or bare base64, "
            "as data:image/png;base64, and then its content.",
        )
    if len(url) > MAX_URL_CHARS:
        raise RequestError(
            Code.IMAGE_FETCH_FAILED,
            f"has a URL of {len(url)} characters, and the limit is {MAX_URL_CHARS}. "
            "Use a shorter one, or a data: URL.",
        )
    return url[leading_space.end() :].rstrip()
