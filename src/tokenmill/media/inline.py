"""Bytes sent inside a request, as base64 or as a `data:` URL.

Decoding goes piece by piece, so that a cap can stop it early and other threads get the GIL:
one library call on the largest payload holds it for 0.29 s, and every stream waits.
"""

import binascii
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

_PIECE_CHARS = 2**18
_DATA_URL = re.compile(r"[\s\ufeff]{0,64}data:", re.IGNORECASE)
_MAX_HEADER_CHARS = 1024
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITE_SPACE = b" \t\r\n\f\v"
_BYTE_ORDER_MARK = "\ufeff".encode()
_NOT_BASE64 = re.compile(rb"[^A-Za-z0-9+/]")


class PayloadError(Exception):
    """The message completes "it ..."."""


def is_data_url(text: str) -> bool:
    return _DATA_URL.match(text) is not None


def decode_data_url(url: str) -> Iterator[bytes]:
    """The media type is ignored: it is often wrong, and the content says what it is."""
    comma = url.find(",", 0, _MAX_HEADER_CHARS)
    if comma < 0:
        raise PayloadError("is a data: URL with no comma before its content")
    pieces = _unquoted_pieces(url, comma + 1)
    is_base64 = "base64" in re.split(r"[\s:;]+", url[:comma].lower())
    return _from_base64(pieces) if is_base64 else pieces


def decode_base64(text: str) -> Iterator[bytes]:
    """Takes either alphabet, with or without padding and line breaks."""
    return _from_base64(_unquoted_pieces(text, 0))


def _unquoted_pieces(text: str, start: int) -> Iterator[bytes]:
    while start < len(text):
        end = start + _PIECE_CHARS
        split_escape = text.find("%", end - 2, end)
        if split_escape >= 0:
            end = split_escape
        yield unquote_to_bytes(text[start:end].encode(errors="replace"))
        start = end


def _from_base64(pieces: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    has_ended = False
    for piece in pieces:
        padded = piece.translate(_URL_SAFE_TO_STANDARD, _WHITE_SPACE).removeprefix(_BYTE_ORDER_MARK)
        digits = padded.rstrip(b"=")
        if (has_ended and digits) or b"=" in digits:
            raise PayloadError("is not valid base64: more data follows the padding")
        if _NOT_BASE64.search(digits):
            raise PayloadError("is not valid base64: it has characters outside that alphabet")
        has_ended = has_ended or len(digits) < len(padded)
        digits = rest + digits
        whole = len(digits) - len(digits) % 4
        rest = digits[whole:]
        yield binascii.a2b_base64(digits[:whole])
    if len(rest) == 1:
        raise PayloadError("is not valid base64: it is cut short")
    yield binascii.a2b_base64(rest + b"==")
