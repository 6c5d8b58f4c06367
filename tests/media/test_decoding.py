import gzip
import random
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from tests.media.pictures import (
    QUARTERS,
    banner,
    colours_of_quarters,
    file_of,
    noise,
    quarters,
    turned,
)
from tests.media.refusals import refused
from tokenmill.errors import RequestError
from tokenmill.media import decoding
from tokenmill.media.decoding import decode_image

KINDS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]
LOSSY_ERROR = 8
HEIC = Path(__file__).with_name("quarters.heic").read_bytes()
"""`quarters()`, stored on its side as a phone does. Made with pillow-heif, which can encode."""


def assert_shows_quarters(content, size=(96, 64)):
    picture = decode_image(content)
    assert (picture.mode, picture.size) == ("RGB", size)
    assert np.abs(colours_of_quarters(picture) - QUARTERS).max() <= LOSSY_ERROR


def png_declaring(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    content = file_of(quarters())
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [(kind, "RGB", {}) for kind in KINDS]
    + [
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "LAB", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("TIFF", "RGB", {"big_tiff": True}),
        ("WEBP", "RGB", {"lossless": True}),
        ("PNG", "P", {}),
        ("BMP", "P", {}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0not a directory"}),
        ("PNG", "RGB", {"exif": b"Exif\0\0not a directory"}),
    ],
)
def test_colours_survive(kind, mode, options):
    picture = quarters().quantize(4) if mode == "P" else quarters().convert(mode)
    assert_shows_quarters(file_of(picture, kind, **options))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    later = [ImageOps.invert(quarters())]
    assert_shows_quarters(file_of(quarters(), kind, save_all=True, append_images=later))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright_and_stays_so(kind, orientation):
    as_stored = quarters()
    as_stored.info["exif"] = turned({6: 8, 8: 6}.get(orientation, orientation)).tobytes()
    content = file_of(ImageOps.exif_transpose(as_stored), kind, exif=turned(orientation))
    assert_shows_quarters(content)
    assert ImageOps.exif_transpose(decode_image(content)).size == (96, 64)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, "RGBA") for kind in ("PNG", "WEBP", "GIF", "TIFF", "AVIF")]
    + [("PNG", "LA"), ("PNG", "P")],
)
def test_black_text_on_a_transparent_background_is_seen_on_white(kind, mode):
    clear = banner("OPEN", background=(0, 0, 0, 0)).convert(mode)
    seen = np.asarray(decode_image(file_of(clear, kind)), dtype=float)
    assert np.abs(seen - np.asarray(banner("OPEN").convert("RGB"))).mean() < 3


@pytest.mark.parametrize(
    ("kind", "samples", "options", "expected"),
    [
        ("PNG", np.uint8([0, 100, 255]), {}, [0, 100, 255]),
        ("PNG", np.array([False, True, False]), {}, [0, 255, 0]),
        ("PNG", np.uint8([0, 100, 7]), {"transparency": 7}, [0, 100, 255]),
        ("PNG", np.uint16([0, 25700, 65535]), {}, [0, 100, 255]),
        ("PNG", np.uint16([0, 25700, 7]), {"transparency": 7}, [0, 100, 255]),
        ("TIFF", np.array([0, 25700, 65535], ">u2"), {}, [0, 100, 255]),
        ("TIFF", np.int32([0, 25700, 51400]), {}, [0, 100, 200]),
        ("TIFF", np.float32([np.nan, 0.4, 1]), {}, [0, 102, 255]),
        ("TIFF", np.float32([-1e6, 0.2e6, 2e6]), {}, [0, 102, 255]),
    ],
)
def test_greys_of_any_depth_keep_their_levels(kind, samples, options, expected):
    picture = decode_image(file_of(Image.fromarray(samples[None]), kind, **options))
    assert np.asarray(picture)[0].tolist() == [[level] * 3 for level in expected]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_huge_picture_is_reduced(kind, monkeypatch):
    monkeypatch.setattr(decoding, "KEPT_PIXELS", 96 * 64)
    assert_shows_quarters(file_of(quarters(192, 128), kind))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(9000, 8000), (12_000, 12_000), (60_000, 60_000), (1, 70_000)])
def test_the_pixel_cap_is_checked_before_decoding(size, monkeypatch):
    content = png_declaring(*size)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with refused("E1301", "pixels", f"limit is {decoding.MAX_PIXELS}"):
        decode_image(content)


def test_a_small_tiff_with_huge_tiles_is_refused():
    # Pillow writes no tile sizes, so two private tags are renamed to those.
    content = file_of(quarters(), "TIFF", tiffinfo={65_000: 40_000, 65_001: 40_000})
    for old, new in [(65_000, 322), (65_001, 323)]:
        content = content.replace(struct.pack("<H", old), struct.pack("<H", new), 1)
    with refused("E1301", "40000 x 40000"):
        decode_image(content)


def test_a_jpeg_of_endless_scans_is_refused():
    content = file_of(quarters(), "JPEG", progressive=True)
    last_scan = content[content.rindex(b"\xff\xda") : -2]
    with refused("E1302", "scans"):
        decode_image(content[:-2] + last_scan * 200 + content[-2:])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42", "video"),
        (b'<?xml version="1.0"?>\n<svg width="1"/>', "SVG"),
        (b"\n<!DOCTYPE html><html><svg/></html>", "web page"),
        (b'{"error": "expired"}', "JSON or XML"),
        (b"iVBORw0KGgoAAAANSUhEUg", "still base64"),
        (gzip.compress(file_of(quarters()), mtime=0), "archive"),
        (file_of(quarters(), "PDF"), "PDF"),
        (file_of(quarters(), "EPS"), "PostScript"),
        (file_of(quarters(), "ICO"), "icon"),
        (file_of(quarters(), "PPM"), "no known image format"),
        (file_of(quarters())[:20], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_named(content, cause):
    with refused("E1302", cause, "Send a JPEG, PNG"):
        decode_image(content)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_refused(kind):
    content = file_of(noise(), kind)
    with refused("E1302", "damaged"):
        decode_image(content[: len(content) * 3 // 4])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_random_damage_gives_a_picture_or_a_callers_error(kind):
    chance = random.Random(kind)
    original = file_of(noise(), kind)
    outcomes = set()
    for _ in range(60):
        content = bytearray(original)
        for _ in range(3):
            content[chance.randrange(200)] = chance.randrange(256)
        try:
            outcomes.add(decode_image(bytes(content)).mode)
        except RequestError as error:
            outcomes.add(error.code)
    assert "E1302" in outcomes
    assert outcomes <= {"RGB", "E1301", "E1302"}


@pytest.mark.parametrize("chunk", ["tEXt", "zTXt", "iTXt", "iCCP"])
def test_a_png_with_megabytes_of_metadata_is_seen_upright(chunk):
    text, info = "a" * 2**21, PngImagePlugin.PngInfo()
    if chunk == "iTXt":
        info.add_itxt("XML:com.adobe.xmp", text, zip=True)
    elif chunk != "iCCP":
        info.add_text("workflow", text, zip=chunk == "zTXt")
    profile = text.encode() if chunk == "iCCP" else None
    stored = quarters().transpose(Image.Transpose.ROTATE_90)
    content = file_of(stored, pnginfo=info, icc_profile=profile, exif=turned(6))
    assert chunk.encode() in content
    assert_shows_quarters(content)
    with refused("E1302", "damaged"):
        decode_image(content[:-60])


@pytest.mark.parametrize("num_missing", [1, 2, 40, 1000])
@pytest.mark.parametrize(
    ("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)]
)
def test_a_jpeg_that_lacks_its_last_bytes_is_seen(mode, progressive, num_missing):
    content = file_of(noise(320, 240).convert(mode), "JPEG", progressive=progressive)
    whole, cut = (np.asarray(decode_image(file)) for file in (content, content[:-num_missing]))
    assert cut.shape == whole.shape
    assert np.array_equal(cut[:160], whole[:160])


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_lacks_a_fifth_is_refused(mode):
    content = file_of(noise(320, 240).convert(mode), "JPEG")
    with refused("E1302", "cut short"):
        decode_image(content[: len(content) * 4 // 5])


def test_heic_is_seen_upright_and_within_the_limits(monkeypatch):
    assert_shows_quarters(HEIC)
    with refused("E1302", "damaged"):
        decode_image(HEIC[:-100])
    monkeypatch.setattr(decoding, "MAX_PIXELS", 96 * 64 - 1)
    with refused("E1301", "96 x 64"):
        decode_image(HEIC)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16", "F", "CMYK"])
def test_strips_leave_no_seams(mode, monkeypatch):
    picture = noise(61, 47).convert("L" if mode in ("I;16", "F") else "RGB").convert(mode)
    content = file_of(picture, "TIFF")
    expected = decode_image(content).reduce(3)
    monkeypatch.setattr(decoding, "KEPT_PIXELS", 400)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 61 * 7)
    assert decode_image(content).tobytes() == expected.tobytes()


def test_heic_is_refused_clearly_without_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with refused("E1302", "without pi-heif"):
        decode_image(HEIC)


def test_the_notice_names_the_libraries_that_are_installed():
    import pi_heif

    notice, info = Path(decoding.__file__).with_name("NOTICE").read_text(), pi_heif.libheif_info()
    assert list(info["decoders"]) == ["libde265"]
    assert f"libheif/tree/v{info['libheif']}\n" in notice
    assert f"libde265/tree/v{info['decoders']['libde265'].split()[-1]}\n" in notice
    assert f"pillow_heif/tree/v{pi_heif.__version__}." in notice
