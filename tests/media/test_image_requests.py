"""Requests with images, from inputs to text, on tiny random checkpoints."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.media.asking import ask, oracle_inputs, oracle_scores, serving
from tests.media.pictures import data_url, file_of, noise
from tests.media.refusals import refused
from tests.media.web import Site, drip, reply
from tests.support.server import running_server
from tests.support.waiting import wait_until
from tokenmill.models.vision.idefics3 import Idefics3

PROMPT = "What is in the picture?"


@pytest.fixture
def service(tiny_vision):
    with serving(tiny_vision("idefics3").folder, backend="cpu", allow_private_urls=True) as service:
        yield service


@pytest.mark.parametrize("kind", ["llava", "idefics3", "smolvlm"])
def test_prompt_and_answer_are_those_of_transformers(tiny_vision, kind):
    tiny, pictures = tiny_vision(kind), [noise(90, 20, seed=1), noise(30, 50, seed=2)]
    with serving(tiny.folder, backend="reference") as service:
        answer = ask(service, image=[data_url(picture) for picture in pictures], prompt=PROMPT)
    inputs = oracle_inputs(tiny.processor, pictures, PROMPT)
    assert answer.prompt_ids == inputs["input_ids"][0].tolist()
    expected = oracle_scores(tiny.model, inputs, answer.ids).max(dim=-1)
    assert answer.ids == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(answer.logprobs), expected.values, atol=1e-3, rtol=0)


def test_image_tokens_are_counted_before_the_tower_runs(service, monkeypatch):
    monkeypatch.setattr(Idefics3, "forward", None)
    counted = ask(service, image=data_url(noise()), prompt=PROMPT, dry_run=True)
    assert counted.prompt_ids.count(49190) == 40
    with refused("E1002", "exceeds maximum input length (511)", "images take"):
        ask(service, image=[data_url(noise())] * 9, prompt=PROMPT)


def test_each_answer_is_that_of_its_own_picture_and_a_repeat_hits_the_prefix_cache(service, web):
    site = web.site()
    first, second, first_again = (
        ask(service, image=site.url(file_of(noise(seed=seed)), path="/camera"), prompt=PROMPT)
        for seed in (1, 2, 1)
    )
    assert first.prompt_ids == second.prompt_ids
    assert first.logprobs != second.logprobs
    assert (second.num_cached, first_again.num_cached) == (
        0,
        (len(first.prompt_ids) - 1) // 16 * 16,
    )
    assert (first_again.ids, first_again.logprobs) == (first.ids, first.logprobs)


def test_same_seed_same_bytes_alone_and_in_a_crowd(service, tiny_vision):
    requests = [
        {"image": [data_url(noise(20 + 25 * seed, 40, seed))] * (seed % 3), "seed": seed}
        for seed in range(6)
    ]

    def sample(service, request):
        answer = ask(service, prompt=PROMPT, temperature=1, max_tokens=12, **request)
        return answer.ids, answer.logprobs

    with serving(tiny_vision("idefics3").folder, backend="cpu", prefix_cache=False) as quiet:
        alone = [sample(quiet, request) for request in requests]
    with ThreadPoolExecutor(12) as callers:
        assert list(callers.map(sample, [service] * 12, requests * 2)) == alone * 2


def test_others_are_served_while_a_picture_is_fetched_or_encoded_or_fails(
    service, web, monkeypatch
):
    known = ask(service, image=data_url(noise()), prompt=PROMPT)
    has_begun, may_end, site = threading.Event(), threading.Event(), web.site()
    monkeypatch.setattr(Idefics3, "forward", lambda *_: (has_begun.set(), may_end.wait(60), 1 / 0))
    slow_url = site.url(lambda handler: (may_end.wait(60), reply(b"", 404)(handler)))
    with ThreadPoolExecutor(2) as callers:
        fetching = callers.submit(ask, service, image=slow_url, prompt=PROMPT)
        encoding = callers.submit(ask, service, image=data_url(noise(seed=1)), prompt=PROMPT)
        wait_until(lambda: has_begun.is_set() and site.requests)
        assert len(ask(service, prompt=PROMPT, min_tokens=8).ids) == 8
        assert ask(service, image=data_url(noise()), prompt=PROMPT).ids == known.ids
        assert not fetching.done() and not encoding.done()
        may_end.set()
    with refused("E1303"):
        fetching.result()
    with refused("E2000"):
        encoding.result()
    assert ask(service, image=data_url(noise()), prompt=PROMPT).ids == known.ids


def test_the_time_limit_ends_a_fetch_and_a_wait_for_the_tower(service, web, monkeypatch):
    may_end, forward = threading.Event(), Idefics3.forward
    monkeypatch.setattr(Idefics3, "forward", lambda *a: (may_end.wait(60), forward(*a))[1])
    slow_url = web.site().url(lambda handler: may_end.wait(60))
    try:
        for image in (slow_url, data_url(noise())):
            answer = ask(service, image=image, prompt=PROMPT, time_limit=0.3)
            assert (answer.ids, answer.finish_reason) == ([], "time_limit")
    finally:
        may_end.set()
    assert ask(service, image=data_url(noise()), prompt=PROMPT).num_cached == 0


def test_through_cogs_server(tiny_vision, request):
    site = Site("127.0.0.1", tls=None)
    request.addfinalizer(site.close)
    photo = file_of(noise(), "JPEG") + random.Random(0).randbytes(6_000_000)
    inputs = {"prompt": PROMPT, "seed": 1, "min_tokens": 8, "max_tokens": 8}
    with running_server(tiny_vision("llava").folder, allow_private_urls=True) as server:
        fetched = server.predict(image=site.url(photo), **inputs)
        inline = server.stream(image=[data_url(photo)], **inputs).finish()
        assert (fetched.status, inline.status) == ("succeeded", "succeeded")
        assert fetched.text == inline.text != ""

        missing = server.predict(image=site.url(reply(b"", 404)) + "?key=sesame", **inputs)
        assert missing.code == "E1303"
        assert "sesame" not in missing.error + missing.logs + server.log()

        slow = server.stream("slow", image=site.url(drip(b"HTTP/1.1 200 OK\r\n\r\n")), **inputs)
        wait_until(lambda: len(site.requests) == 3)
        site.answered.clear()
        assert server.cancel("slow")
        if not site.answered.wait(1):
            server.cancel("slow")  # Cog can lose one this early
        assert site.answered.wait(10)
        assert slow.finish().status == "canceled"
