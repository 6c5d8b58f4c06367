"""From an image's URL to its bytes. Nothing here can name a file on the server."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable

from tokenmill.errors import Code, RequestError
from tokenmill.media.fetching import fetch
from tokenmill.media.inline import EncodingError, decode_data_url, is_data_url
from tokenmill.media.options import MediaOptions
from tokenmill.media.spool import ImageFile, ImageWriter, Spool

MAX_URL_CHARS = 16_384

_HTTP_URL = re.compile(r"[\s\ufeff]{0,64}(?=https?://)", re.IGNORECASE)


class Sources:
    """Reads the images of one request, which share a spool and a deadline."""

    def __init__(
        self, options: MediaOptions, cancelled: Callable[[], bool], scope: bytes = b""
    ) -> None:
        self._options = options
        self._cancelled = cancelled
        self._deadline = time.monotonic() + options.fetch_seconds
        self._spool = Spool()
        # Every cache goes by a file's digest, so a salt keeps a scope's entries its own.
        scope = scope if options.share_images else secrets.token_bytes(16)
        self._salt = hashlib.sha256(scope).digest()

    def read(self, url: str) -> ImageFile:
        writer = ImageWriter(self._spool, self._options, self._salt)
        if is_data_url(url):
            _read_inline(url, writer)
        else:
            fetch(_http_url(url), writer, self._options, self._deadline, self._cancelled)
        return writer.finish()


def _read_inline(url: str, writer: ImageWriter) -> None:
    try:
        for piece in decode_data_url(url):
            writer.write(piece)
    except EncodingError as error:
        raise RequestError(
            Code.IMAGE_UNREADABLE, f"{error}. Send data:image/png;base64, and then the whole file."
        ) from None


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
