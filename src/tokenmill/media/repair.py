"""Files that browsers show and Pillow refuses.

Pillow's own switch for them, `LOAD_TRUNCATED_IMAGES`, is global, and lets any damage through.
"""

from PIL import Image

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_PNG_START = b"\x89PNG\r\n\x1a\n"
_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")
_MAX_METADATA_BYTES = 1000
"""Deflate cannot turn this much into the 1 MiB that Pillow refuses."""
_MAX_CHUNKS = 100_000


def repaired(content: bytes) -> bytes | None:
    """None if there is nothing to try."""
    if content.startswith(_JPEG_START):
        return content + _JPEG_END
    if content.startswith(_PNG_START):
        lighter = _without_large_metadata(content)
        return lighter if len(lighter) < len(content) else None
    return None


def is_mostly_there(jpeg: Image.Image) -> bool:
    """False if about a tenth is missing. The decoder fills what is missing with middle grey."""
    bottom = jpeg.crop((0, jpeg.height * 4 // 5, jpeg.width, jpeg.height))
    num_grey = min(sum(band.histogram()[127:129]) for band in bottom.split())
    return num_grey <= bottom.width * bottom.height / 2


def _without_large_metadata(png: bytes) -> bytes:
    """A chunk is its length, its type, its data and a checksum."""
    kept, start = [_PNG_START], len(_PNG_START)
    for _ in range(_MAX_CHUNKS):
        if start >= len(png):
            break
        length, kind = int.from_bytes(png[start : start + 4]), png[start + 4 : start + 8]
        if kind not in _COMPRESSED_METADATA or length <= _MAX_METADATA_BYTES:
            kept.append(png[start : start + length + 12])
        start += length + 12
    return b"".join([*kept, png[start:]])
