import base64
import random
from urllib.parse import quote

import pytest

from tests.media.pictures import data_url, never
from tests.media.refusals import refused
from tokenmill.media.limits import MIB, MediaOptions
from tokenmill.media.sources import Sources

# Several pieces long, and in need of padding.
FILE = random.Random(0).randbytes(700_000)
TEXT = base64.b64encode(FILE).decode()
LINES = base64.encodebytes(FILE).decode()

SPELLINGS = {
    "plain": f"data:image/png;base64,{TEXT}",
    "no media type": f"data:;base64,{TEXT}",
    "no semicolon": f"data:base64,{TEXT}",
    "wrong media type": f"data:text/plain;charset=utf-8;base64,{TEXT}",
    "capitals": f"DATA:IMAGE/PNG; BASE64,{TEXT}",
    "line breaks": f"data:image/png;base64,{LINES}",
    "saved on Windows": f"\ufeffdata:image/png;base64,{LINES}".replace("\n", "\r\n"),
    "indented": f"  data:image/png;base64, {LINES}".replace("\n", "\n\t "),
    "no padding": f"data:image/png;base64,{TEXT.rstrip('=')}",
    "URL-safe": f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
    "escaped base64": f"data:image/png;base64,{quote(LINES, safe='')}",
    "escaped bytes": f"data:image/png,{quote(FILE)}",
}


def read(url, **options):
    return Sources(MediaOptions(**options), never).read(url).read()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_file_and_only_its_bytes_count(spelling):
    assert read(SPELLINGS[spelling], max_image_bytes=len(FILE)) == FILE


def test_one_byte_over_the_cap():
    with refused("E1301", "700000 bytes", "limit is 699999"):
        read(SPELLINGS["plain"], max_image_bytes=len(FILE) - 1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,b'QUJD'", "outside that alphabet"),
        ("data:image/png;base64,QUJé\ud800", "outside that alphabet"),
        ("data:image/png;base64,QQ==QQ==", "follows the padding"),
        ("data:image/png;base64,QUJDR", "cut short"),
    ],
    ids=range(5),
)
def test_bad_base64_is_named(url, cause):
    with refused("E1302", cause):
        read(url)


def test_a_request_has_a_total(monkeypatch):
    monkeypatch.setattr(MediaOptions, "max_request_bytes", 2 * MIB)
    sources = Sources(MediaOptions(), never)
    files = [sources.read(data_url(content)) for content in (FILE, FILE[::-1])]
    with refused("E1301", f"past {2 * MIB} bytes in all"):
        sources.read(data_url(FILE))
    assert [file.read() for file in files] == [FILE, FILE[::-1]]
