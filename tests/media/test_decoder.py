"""Whatever a picture costs, its own process pays."""

import struct
import zlib
from concurrent.futures import CancelledError
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from tests.media.pictures import file_of, never, noise
from tests.media.refusals import refused
from tests.media.test_decoding import HEIC
from tokenmill.media import decoding as module
from tokenmill.media.decoding import Decoder, decode_image


@pytest.fixture(scope="module")
def decoder():
    with closing(Decoder()) as decoder:
        yield decoder


def png_chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of_many_chunks():
    content = file_of(noise())
    return content[:33] + png_chunk(b"abCd") * 1_500_000 + content[33:]


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIC"])
def test_the_picture_arrives_whole(decoder, kind):
    size = (1500, 800) if kind == "PNG" else (40, 30)
    content = HEIC if kind == "HEIC" else file_of(noise(*size), kind)
    assert np.array_equal(decoder.decode(content, never).transpose(1, 2, 0), decode_image(content))


def test_a_refusal_arrives(decoder):
    with refused("E1302", "PDF"):
        decoder.decode(b"%PDF-1.7", never)


def test_the_largest_png_fits(decoder):
    packer = zlib.compressobj(1)
    rows = b"".join(packer.compress(bytes(1 + 4 * 8192)) for _ in range(8192)) + packer.flush()
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 8192, 8192, 8, 6, 0, 0, 0))
    picture = decoder.decode(
        b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", rows) + png_chunk(b"IEND"), never
    )
    assert (picture.shape, picture.min()) == ((3, 4096, 4096), 255)


def test_a_small_file_cannot_take_much_memory(decoder, monkeypatch):
    content = file_of(Image.new("RGB", (2048, 2048)), "WEBP", lossless=True, method=0)
    monkeypatch.setattr(module, "MAX_BYTES", 48 * 2**20)
    with refused("E1301", "48 MiB"):
        decoder.decode(content, never)


def test_a_slow_file_is_given_up_or_cancelled(decoder, monkeypatch):
    content = png_of_many_chunks()
    with pytest.raises(CancelledError):
        decoder.decode(content, lambda: True)
    monkeypatch.setattr(module, "MAX_SECONDS", 0.1)
    with refused("E1302", "more than 0.1 s"):
        decoder.decode(content, never)


def test_a_heic_file_that_crashes_the_library_fails_alone(decoder):
    # pi-heif 1.4.0 dies of a metadata type that is not UTF-8.
    with refused("E1302", "damaged"):
        decoder.decode(HEIC.replace(b"Exif", b"Exi\xb6", 1), never)
    assert decoder.decode(HEIC, never).shape == (3, 64, 96)
