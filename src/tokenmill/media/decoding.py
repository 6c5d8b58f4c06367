"""From an image file to the upright RGB picture that a viewer would show.

Each file is decoded in a process of its own. A few bytes can ask a decoder for gigabytes, or keep
Pillow's Python busy for seconds with the GIL, and one wrong byte can crash the decoder of HEIC.
"""

import io
import math
import re
from collections.abc import Iterator
from contextlib import closing
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from tokenmill import children
from tokenmill.errors import Code, RequestError

MAX_PIXELS = 2**26
"""A 64-megapixel photo fits."""
MAX_SIDE = 65_535
MAX_BYTES = 440 * 2**20
"""The memory for decoding. A PNG of the most pixels fits, and a phone's HEIC of 48 megapixels."""
MAX_SECONDS = 20
KEPT_PIXELS = 2**24
"""Larger pictures are reduced at once, by a whole factor. No tower looks at that many."""

_STRIP_PIXELS = 2**17
"""A strip stays in the processor's cache, and its memory serves the next."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ADVICE = "Send a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file."

_MAX_JPEG_SCANS = 100
"""Each scan is a pass over the whole picture. Encoders write about ten."""
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_PNG_START = b"\x89PNG\r\n\x1a\n"
_MAX_PNG_METADATA_BYTES = 1000
"""Deflate cannot turn this much into the 1 MiB that Pillow refuses."""

_SIGNATURES = {
    rb"\Z": "is empty",
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM|....ftypavi[fs]": (
        "has a damaged header, or is a variant of its format that cannot be read"
    ),
    rb"....ftyp|\x1a\x45\xdf\xa3": "is a video",
    rb"\xff\x0a|\0\0\0\x0cJXL": "is a JPEG XL file",
    rb"\0\0\0\x0cjP": "is a JPEG 2000 file",
    rb"\0\0\x01\0": "is an icon file",
    rb"8BPS": "is a Photoshop file",
    rb"%PDF": "is a PDF file",
    rb"%!PS": "is a PostScript file",
    rb"PK\x03\x04|\x1f\x8b": "is an archive",
    rb"\W*(?i:<!doctype html|<html)": "is a web page, not the picture on it",
    rb".*<svg": "is an SVG drawing",
    rb"\s*[\[{<]": "is JSON or XML text",
    rb"data:|/9j/|iVBOR|R0lGOD|UklGR": "is still base64 text after decoding",
}
"""Words for errors only. Half are text, which libraries of file signatures do not tell apart."""


class Decoder:
    """Runs `decode_image` within limits on time and memory. Safe on any thread."""

    def __init__(self) -> None:
        self._server = children.ForkServer(_prepare)

    def warm_up(self) -> None:
        """Spares the first picture the start of an interpreter."""
        self._server.fork().close()

    def decode(self, content: bytes, cancelled: children.Cancelled) -> NDArray[np.uint8]:
        """Gives `[3, height, width]`."""
        with closing(self._server.fork()) as child:
            try:
                child.send((content, MAX_SECONDS, MAX_BYTES))
                if refusal := child.receive(cancelled):
                    raise RequestError(*refusal)
                return _read_ppm(child)
            except children.ChildEndedError as end:
                if end.is_out_of_memory:
                    detail = f"needs more than {MAX_BYTES >> 20} MiB to decode. Scale it down."
                    raise RequestError(Code.IMAGE_TOO_LARGE, detail) from None
                if end.is_over_limit:
                    detail = f"is damaged, or takes more than {MAX_SECONDS} s to decode."
                    raise RequestError(Code.IMAGE_UNREADABLE, detail) from None
                raise

    def close(self) -> None:
        self._server.close()


def _read_ppm(child: children.Child) -> NDArray[np.uint8]:
    """Reads the pixels straight into their array, since a copy would cost as much as decoding."""
    with open(child.connection.fileno(), "rb", closefd=False) as stream:
        _, size, is_whole = stream.readline(), stream.readline().split(), stream.readline()
        if is_whole:
            pixels = np.empty((int(size[1]), int(size[0]), 3), np.uint8)
            if stream.readinto(pixels.data) == pixels.nbytes:
                return pixels.transpose(2, 0, 1)
    raise children.ChildEndedError(child.close())


# The rest runs in the child.


def _prepare() -> children.Main:
    Image.init()
    return _decode_for


def _decode_for(parent: Connection) -> None:
    content, seconds, num_bytes = parent.recv()
    children.limit_time(seconds)
    children.limit_memory(num_bytes)
    try:
        picture = decode_image(content)
    except RequestError as error:
        return parent.send((error.code, error.detail))
    parent.send(None)
    with open(parent.fileno(), "wb", closefd=False) as stream:
        return picture.save(stream, "PPM")


def decode_image(content: bytes) -> Image.Image:
    """Gives the first frame of an animation or a document."""
    try:
        try:
            return _decode(content)
        except (OSError, ValueError):
            if _HEIC.match(content):
                return _render(_open_heic(content))
            if (mended := _repaired(content)) == content:
                raise
        return _decode(mended, is_repaired=True)
    except (RequestError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large("declares too many pixels") from None
    except UnidentifiedImageError:
        raise _unreadable(_describe(content)) from None
    except Exception:
        # Pillow's decoders report damage with many kinds of exception, and a lack of memory alike.
        raise _unreadable("is damaged or cut short, or too large for its format") from None


def _decode(content: bytes, is_repaired: bool = False) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    _check_cost(image, content)
    if (factor := _reduction(image)) > 1:
        # JPEG can decode straight to the smaller size.
        image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
    image.load()
    if is_repaired and image.format != "PNG" and not _is_mostly_there(image):
        raise _unreadable("is damaged or cut short")
    return _render(image)


def _repaired(content: bytes) -> bytes:
    """Mends what browsers show and Pillow refuses: a JPEG's lost end, and a PNG's large metadata.

    Pillow's own switch for them, `LOAD_TRUNCATED_IMAGES`, lets any damage through.
    """
    if content.startswith(b"\xff\xd8\xff"):
        return content + b"\xff\xd9"
    if not content.startswith(_PNG_START):
        return content
    kept, start = bytearray(_PNG_START), len(_PNG_START)
    while start < len(content):
        # A chunk is its length, its type, its data and a checksum.
        length, kind = int.from_bytes(content[start : start + 4]), content[start + 4 : start + 8]
        if kind not in (b"iCCP", b"zTXt", b"iTXt") or length <= _MAX_PNG_METADATA_BYTES:
            kept += content[start : start + length + 12]
        start += length + 12
    return bytes(kept)


def _is_mostly_there(jpeg: Image.Image) -> bool:
    """False if about a tenth is missing. The decoder fills what is missing with middle grey."""
    bottom = jpeg.crop((0, jpeg.height * 4 // 5, jpeg.width, jpeg.height))
    num_grey = min(sum(band.histogram()[127:129]) for band in bottom.split())
    return num_grey <= bottom.width * bottom.height / 2


def _open_heic(content: bytes) -> Image.Image:
    """The primary picture, upright."""
    try:
        import pi_heif  # type: ignore[import-untyped]
    except ModuleNotFoundError:  # An operator may leave it out, for its licences.
        raise _unreadable("is a HEIC file, and this server was built without pi-heif") from None
    try:
        heic = pi_heif.open_heif(content)
        _check_size(*heic.size)
        picture: Image.Image = heic.to_pillow()
    except (EOFError, OSError, RuntimeError, SyntaxError, ValueError):
        raise _unreadable("is a damaged or unusual HEIC file, or too large a one") from None
    picture.info = {}
    return picture.convert("RGBA") if picture.mode == "RGBa" else picture


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large(f"declares {width} x {height} pixels")


def _check_cost(image: Image.Image, content: bytes) -> None:
    """Refuses at once what the header shows to be too costly."""
    _check_size(*image.size)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tags = (TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH)
        _check_size(*(image.tag_v2.get(tag, 0) for tag in tags))
    if image.format in ("JPEG", "MPO"):
        for count, _ in enumerate(_JPEG_SCAN.finditer(content), start=1):
            if count > _MAX_JPEG_SCANS:
                raise _unreadable(f"is a JPEG file of more than {_MAX_JPEG_SCANS} scans")


def _reduction(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / KEPT_PIXELS))


def _render(image: Image.Image) -> Image.Image:
    orientation = _orientation(image)
    factor = _reduction(image)
    if factor == 1 and image.mode == "RGB" and not image.has_transparency_data:
        picture = image
    else:
        # Strip by strip, since each step would copy the whole of a huge picture.
        picture = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
        levels = _black_and_white(image)
        for top, strip in _strips(image, factor):
            flat = _on_white(_in_8_bits(strip, *levels) if levels else strip)
            picture.paste(flat.reduce(factor) if factor > 1 else flat, (0, top // factor))
        image.close()
    # Or an image processor would apply the orientation and transparency again.
    picture.info = {}
    picture.getexif().clear()
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _orientation(image: Image.Image) -> object:
    """Called after `load`, which turns a TIFF by itself and drops its tag."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:
        # Viewers show a picture whose metadata is damaged.
        return 1


def _strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Gives each strip with its first row, which is a multiple of `multiple`."""
    rows = max(1, _STRIP_PIXELS // image.width // multiple) * multiple
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _black_and_white(image: Image.Image) -> tuple[float, float] | None:
    """The range of a deep grey, which Pillow's `convert` would clip to white. None for others."""
    if not image.mode.startswith(("I", "F")):
        return None
    if image.mode.startswith("I;16"):
        return 0.0, 65535.0
    # 32-bit files declare no range, so take the smallest usual one that fits.
    black = peak = 0.0
    for _, strip in _strips(image):
        levels = _finite(strip)
        black, peak = min(black, float(levels.min())), max(peak, float(levels.max()))
    return black, next((top for top in (1.0, 255.0, 65535.0) if peak <= top), peak)


def _finite(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)


def _in_8_bits(image: Image.Image, black: float, white: float) -> Image.Image:
    levels = _finite(image)
    levels -= black
    levels *= 255 / (white - black)
    if "transparency" in image.info:
        levels[np.asarray(image) == image.info["transparency"]] = 255
    return Image.fromarray(np.rint(levels, out=levels).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    if layer.getchannel("A").getextrema() == (255, 255):  # As in a screenshot. Blending is slow.
        return layer.convert("RGB")
    picture = Image.new("RGB", image.size, "white")
    picture.paste(layer, mask=layer)
    return picture


def _describe(content: bytes) -> str:
    for signature, description in _SIGNATURES.items():
        if re.match(signature, content[:1024], re.DOTALL):
            return description
    return "is in no known image format"


def _unreadable(problem: str) -> RequestError:
    return RequestError(Code.IMAGE_UNREADABLE, f"{problem}. {_ADVICE}")


def _too_large(problem: str) -> RequestError:
    return RequestError(
        Code.IMAGE_TOO_LARGE,
        f"{problem}, and the limit is {MAX_PIXELS} in all and {MAX_SIDE} a side. Scale it down.",
    )
