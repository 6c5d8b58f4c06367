"""Reading and encoding together: caches, sharing, faults and memory."""

import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from transformers.models.idefics3.modeling_idefics3 import Idefics3EncoderLayer

from tests.media.pictures import data_url, file_of, never, noise, quarters, turned
from tests.media.refusals import refused
from tokenmill.media import media as module
from tokenmill.media.decoding import Decoder
from tokenmill.media.limits import MAX_IMAGES, MIB
from tokenmill.models.vision.idefics3 import Idefics3


@pytest.fixture
def media(tiny_vision, open_media):
    return open_media(tiny_vision("idefics3").folder, allow_private_urls=True)


@pytest.fixture
def tower_runs(monkeypatch):
    """Gets an entry for each tile that goes through the tower."""
    runs, forward = [], Idefics3.forward
    monkeypatch.setattr(Idefics3, "forward", lambda *args: runs.append(1) or forward(*args))
    return runs


def spans_of(media, url, cancelled=never):
    (picture,) = media.read_images([url], cancelled)
    return media.embed(picture, 0, cancelled)


def content_of(spans):
    return [(span.start, span.digest, span.embeddings.numpy().tobytes()) for span in spans]


def test_tokens_are_known_without_the_tower(media, tower_runs):
    wide, square = media.read_images([data_url(noise(90, 20)), data_url(noise(50, 50))], never)
    assert wide.token_ids.count(media.image_token_id) == 4 * (3 + 1)
    assert square.token_ids.count(media.image_token_id) == 4 * (9 + 1)
    assert tower_runs == []


def test_a_phone_photo_is_upright_by_url_and_inline(media, web):
    sideways = quarters(3024, 4032).transpose(Image.Transpose.ROTATE_90)
    grain = Image.fromarray(np.tile(np.asarray(noise(504, 504)), (6, 8, 1)))
    photo = file_of(Image.blend(sideways, grain, 0.3), "JPEG", quality=90, exif=turned(6))
    assert 5e6 < len(photo) < 8e6
    fetched, inline = media.read_images([web.site().url(photo), data_url(photo)], never)
    assert fetched.file.digest == inline.file.digest
    # The last tile is the whole picture; its red quarter is the top left one only when upright.
    whole = media._cut(fetched.file, lambda: None).pixels[-1]
    assert whole[0, 4, 4] > 150 > max(whole[1:, 4, 4])
    assert whole[1, 4, -4] > 150 > max(whole[::2, 4, -4])


def test_two_pictures_served_in_turn_from_one_url(media, web):
    site, seen = web.site(), []
    for seed in (1, 2):
        url = site.url(file_of(noise(seed=seed)), path="/camera.png")
        seen.append(content_of(spans_of(media, url)))
        assert seen[-1] == content_of(spans_of(media, data_url(noise(seed=seed))))
    assert all(a[1] != b[1] and a[2] != b[2] for a, b in zip(*seen, strict=True))


@pytest.mark.parametrize("cache_bytes", [MIB, 100], ids=["small", "larger-than-the-cache"])
def test_a_follow_up_neither_decodes_nor_encodes_again(
    cache_bytes, tiny_vision, open_media, tower_runs, monkeypatch
):
    monkeypatch.setattr(module, "_EMBEDDING_CACHE_BYTES", cache_bytes)
    media = open_media(tiny_vision("idefics3").folder)
    first = spans_of(media, data_url(noise()))
    monkeypatch.setattr(Decoder, "decode", None)
    assert content_of(spans_of(media, data_url(noise()))) == content_of(first)
    assert len(tower_runs) == len(first)


def test_requests_share_nothing_when_told_not_to(tiny_vision, open_media, tower_runs):
    private = open_media(tiny_vision("idefics3").folder, share_images=False)
    first, second = (spans_of(private, data_url(noise())) for _ in range(2))
    assert len(tower_runs) == len(first) + len(second)
    assert all(torch.equal(a.embeddings, b.embeddings) for a, b in zip(first, second, strict=True))


def test_callers_share_a_picture_only_within_a_scope(media, tower_runs):
    def digests(scope):
        (picture,) = media.read_images([data_url(noise())], never, scope)
        return {span.digest for span in media.embed(picture, 0, never)}

    first, again, other = map(digests, (b"a", b"a", b"b"))
    assert first == again
    assert not first & other
    assert len(tower_runs) == len(first) + len(other)


def test_a_crowd_encodes_each_picture_once_and_gets_the_bytes_of_a_lone_caller(
    media, tower_runs, tiny_vision, open_media, monkeypatch
):
    urls = [data_url(noise(20 + 30 * seed, 40, seed)) for seed in range(4)]
    with ThreadPoolExecutor(16) as callers:
        crowded = list(callers.map(lambda url: content_of(spans_of(media, url)), urls * 4))
    assert len(tower_runs) == sum(map(len, crowded[:4]))
    monkeypatch.setattr(module, "_TILE_CACHE_BYTES", 0)
    forgetful = open_media(tiny_vision("idefics3").folder)
    assert crowded == [content_of(spans_of(forgetful, url)) for url in urls] * 4


def _raise(error):
    def forward(*_):
        raise error

    return forward


@pytest.mark.parametrize(
    ("forward", "number"),
    [
        (_raise(KeyError()), "E2000"),
        (_raise(torch.OutOfMemoryError()), "E2002"),
        (lambda *_: torch.empty(2**60, dtype=torch.uint8), "E2002"),
        (lambda *_: torch.full((1, 4, 72), torch.nan), "E2000"),
        (lambda *_: torch.zeros(1, 3, 72), "E2000"),
    ],
    ids=["exception", "device-memory", "host-memory", "nan", "row-count"],
)
def test_a_tower_fault_has_a_code_and_a_retry_works(media, monkeypatch, forward, number):
    with monkeypatch.context() as patch:
        patch.setattr(Idefics3, "forward", forward)
        with refused(number, "while encoding an image") as caught:
            spans_of(media, data_url(noise()))
    assert caught.value.__cause__ is not None
    assert len(spans_of(media, data_url(noise()))) == 10


def test_a_cancel_stops_the_tower_at_the_next_layer(media, monkeypatch):
    runs, has_left = [], threading.Event()

    def slow_layer(self, hidden, *_, **__):
        runs.append(1)
        has_left.wait()
        return hidden

    monkeypatch.setattr(Idefics3EncoderLayer, "forward", slow_layer)
    with pytest.raises(CancelledError):
        spans_of(media, data_url(noise()), cancelled=lambda: bool(runs))
    has_left.set()
    media.close()
    assert len(runs) == 1


def test_an_error_says_which_image(media):
    good = data_url(noise())
    with refused("E1302", ": Image 2 of 3 is a PDF file."):
        media.read_images([good, data_url(b"%PDF-1.7"), good], never)
    with refused("E1303", ": The image is not an http(s) or data: URL."):
        media.read_images(["cat.png"], never)


def test_the_number_of_images_is_capped(media):
    assert len(media.read_images([data_url(noise())] * MAX_IMAGES, never)) == MAX_IMAGES
    with refused("E1301", f"{MAX_IMAGES + 1} images", f"limit is {MAX_IMAGES}"):
        media.read_images([data_url(noise())] * (MAX_IMAGES + 1), never)


def test_memory_is_bounded_when_64_callers_send_large_pictures(media, web):
    # Held at once, the files would take 400 MiB and their pixels 530 more.
    body, site = file_of(noise(1700, 1280), "BMP"), web.site()

    def respond(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        handler.wfile.write(body)
        handler.wfile.write(handler.path.encode())

    url, process = site.url(respond), psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(64) as callers:
        reads = [callers.submit(media.read_images, [f"{url}?{i}"], never) for i in range(64)]
        while not all(read.done() for read in reads):
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    assert len({read.result()[0].file.digest for read in reads}) == 64
    assert peak - before < 300 * MIB


def test_close_ends_the_threads(media):
    before = set(threading.enumerate())
    spans_of(media, data_url(noise()))
    assert set(threading.enumerate()) - before
    media.close()
    assert not set(threading.enumerate()) - before
