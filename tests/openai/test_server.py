import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import openai
import pytest

from tests.openai.calls import (
    CHAT,
    ENDLESS,
    KEY,
    QUESTION,
    TEXT,
    begin,
    chat,
    complete,
    is_idle,
    send,
    serving,
)
from tests.support.waiting import wait_until
from tokenmill.entrypoints.http.admission import MAX_BODY_BYTES, Uploads
from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.runtime.settings import Settings


@pytest.fixture
def held(service, monkeypatch):
    """Validations wait for `release`. `waiting` has the `cancelled` function of each."""
    validate, release, waiting = service.generator.processor.validate, threading.Event(), []

    def slow(inputs, cancelled, *others, **options):
        waiting.append(cancelled)
        release.wait()
        return validate(inputs, cancelled, *others, **options)

    monkeypatch.setattr(service.generator.processor, "validate", slow)
    yield waiting, release
    release.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_ends_the_generation(client, service, stream):
    wait_until(lambda: is_idle(service))
    before = service.generator.engine.stats().output_tokens
    with begin(client, ENDLESS | {"stream": stream, "n": 2}):
        wait_until(lambda: service.generator.engine.stats().output_tokens > before)
    wait_until(lambda: is_idle(service))
    assert service.generator.engine.stats().output_tokens - before < ENDLESS["min_tokens"]


def test_a_closed_connection_ends_the_validation(client, held):
    waiting, _ = held
    with begin(client, ENDLESS):
        wait_until(lambda: waiting)
        assert not waiting[0]()
    wait_until(waiting[0])


def test_slow_chats_to_tokenize_hold_up_no_text_and_end_with_their_connections(client, held):
    waiting, _ = held
    with ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(
                begin(client, {"messages": QUESTION, "regex": "a"}, path="/tokenize")
            )
        wait_until(lambda: len(waiting) == 12)
        assert send(client, "/tokenize", {"prompt": "a"}).json()["count"] == 1
    wait_until(lambda: all(cancelled() for cancelled in waiting))


def test_a_key_that_fills_the_queue_leaves_another_room_and_the_next_place(service, monkeypatch):
    limits, stats = service.model_info.limits, service.generator.engine.stats
    engine = service.generator.engine
    monkeypatch.setattr(engine, "_options", replace(engine._options, max_queue=40))
    with serving(service, Settings(api_key=[KEY, "b"]), max_queue=40) as (client, _):
        wait_until(lambda: is_idle(service))
        with ExitStack() as stack:
            connections = []
            for count in range(1, limits.max_sequences + 41):
                connections.append(stack.enter_context(begin(client, ENDLESS)))
                running = min(count, limits.max_sequences)
                expected = (running, count - running)
                if not count % 8:
                    wait_until(lambda e=expected: (stats().num_running, stats().num_waiting) == e)
            body = {"messages": QUESTION, "max_tokens": 1}
            assert send(client, CHAT, body).status_code == 429
            with ThreadPoolExecutor() as pool:
                other = pool.submit(send, client, CHAT, body, headers={"x-api-key": "b"})
                wait_until(lambda: other.done() or stats().num_waiting > 40)
                for connection in connections[:2]:
                    connection.close()
                assert other.result().status_code == 200
        wait_until(lambda: is_idle(service))


def test_requests_that_wait_for_validation_count_as_queued(service, settings, held):
    waiting, release = held
    with serving(service, settings, max_queue=2) as (client, _), ThreadPoolExecutor() as callers:
        first = [callers.submit(chat, client, max_tokens=1) for _ in range(2)]
        wait_until(lambda: len(waiting) == 2)
        try:
            with pytest.raises(openai.RateLimitError) as refusal:
                chat(client, max_tokens=1, timeout=30)
        finally:
            release.set()
        assert (refusal.value.code, refusal.value.response.headers["Retry-After"]) == ("E2001", "1")
        assert all(each.result().choices for each in first)
        assert chat(client, max_tokens=1).choices


def test_a_list_that_the_engine_has_no_room_for_leaves_nothing_behind(client, service, monkeypatch):
    wait_until(lambda: is_idle(service))
    engine = service.generator.engine
    monkeypatch.setattr(engine, "_options", replace(engine._options, max_queue=2))
    body = {"prompt": ["word " * 20] * 200, "min_tokens": 4000, "max_tokens": 4000, "stream": True}
    response = send(client, TEXT, body)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: is_idle(service))


def test_a_list_that_is_as_long_as_the_queue_leaves_room_for_others(service, settings):
    endless = {"stream": True, "max_tokens": 4000, "extra_body": {"min_tokens": 4000}}
    with serving(service, settings, max_queue=900) as (client, _):
        with complete(client, ["a"] * 1024, **endless):
            assert service.generator.engine.stats().num_waiting > 900
            assert send(client, TEXT, {"prompt": "b", "max_tokens": 1}).status_code == 200
        wait_until(lambda: is_idle(service))


def test_the_prompts_of_a_list_hold_their_schema_and_biases_once(service):
    body = {"prompt": ["a", "b"], "json_schema": {"type": "array"}, "logit_bias": {"5": 1}}
    with closing(Completion(service, "/v1/completions", body)) as completion:
        asyncio.run(completion.start())
    (_, first), (_, second) = completion._predictions
    assert first.schemas.subjects and first.schemas is second.schemas
    assert first.request.sampling is second.request.sampling
    assert first.request.token_ids != second.request.token_ids


def test_more_callers_at_once_than_cog_has_slots(client):
    body = {"prompt": "a", "max_tokens": 1}
    with ThreadPoolExecutor(80) as callers:
        replies = callers.map(lambda seed: send(client, TEXT, body | {"seed": seed}), range(80))
        assert [reply.json()["seed"] for reply in replies] == list(range(80))


def test_a_large_body_is_refused_before_it_is_sent(client):
    with begin(client, {}, length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_in_chunks_is_refused(client):
    response = send(client, TEXT, (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1)))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_stalled_upload_gives_way_to_others(service, settings):
    body = {"prompt": "a", "dry_run": True, "user": "x" * 60_000}
    with (
        serving(service, settings, uploads=Uploads(100_000)) as (client, _),
        begin(client, body, length=90_000) as stalled,
    ):
        assert send(client, TEXT, {"prompt": "a", "dry_run": True}).status_code == 200
        assert [send(client, TEXT, body).status_code for _ in range(3)] == [200] * 3
        assert stalled.recv(100).startswith(b"HTTP/1.1 429")
        assert send(client, TEXT, body | {"user": "x" * 100_000}).status_code == 429


def test_closing_lets_an_open_response_end(service, settings):
    with serving(service, settings) as (client, server), ThreadPoolExecutor() as beside:
        stream = chat(client, QUESTION, stream=True, max_tokens=20, extra_body={"min_tokens": 20})
        closed = beside.submit(server.close, 120)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        closed.result()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))


def test_closing_cuts_off_what_outlasts_the_grace_period(service, settings):
    with serving(service, settings) as (client, server), begin(client, ENDLESS):
        wait_until(lambda: not is_idle(service))
        server.close(0)
        wait_until(lambda: is_idle(service))
