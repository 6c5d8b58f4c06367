"""From an image file to the upright RGB picture that a viewer would show."""

import io
import math
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from tokenmill.errors import Code, RequestError
from tokenmill.media.repair import is_mostly_there, repaired

MAX_PIXELS = 2**26
"""A 64-megapixel photo fits."""

MAX_SIDE = 65_535

KEPT_PIXELS = 2**24
"""Larger pictures are reduced at once, by a whole factor. No tower looks at that many."""

_STRIP_PIXELS = 2**20

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ADVICE = "Send a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file."

_MAX_JPEG_SCANS = 100
"""Each scan is a pass over the whole picture. Encoders write about ten."""
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")

_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)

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


def decode_image(content: bytes) -> Image.Image:
    """Of an animation or a document, the first frame. A caller's file goes through `Decoder`."""
    try:
        try:
            return _decode(content)
        except (OSError, ValueError):
            if _HEIC.match(content):
                return _render(_open_heic(content))
            if (mended := repaired(content)) is None:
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
    if is_repaired and image.format != "PNG" and not is_mostly_there(image):
        raise _unreadable("is damaged or cut short")
    return _render(image)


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
    """Reads the header alone."""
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
        for top, strip in strips(image, factor):
            flat = _on_white(_in_8_bits(strip, *levels) if levels else strip)
            picture.paste(flat.reduce(factor), (0, top // factor))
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


def strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Each with its first row, which is a multiple of `multiple`."""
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
    for _, strip in strips(image):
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
