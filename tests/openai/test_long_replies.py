"""A reply is bounded, and the event loop has its turns while a long one is read and written."""

import asyncio
import json

import pytest

from tokenmill import LLM
from tokenmill.entrypoints.http.replies import EventStream, json_response
from tokenmill.entrypoints.openai.completion import Completion, respond
from tokenmill.entrypoints.openai.translation import CHAT_PATH, TEXT_PATH
from tokenmill.runtime.output_formats import to_json, to_json_in_steps
from tokenmill.runtime.prediction import no_pause

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with LLM(tiny_model, kv_cache_tokens=65536, threads=1) as llm:
        yield llm._service


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (TEXT_PATH, {"prompt": [[9] * 2000] * 16, "n": 16, "echo": True, "logprobs": 20}, "reply"),
        (TEXT_PATH, {"prompt": [[9] * 2000] * 16, "echo": True, "logprobs": 20}, "reply"),
        (TEXT_PATH, {"prompt": [[9] * 2000] * 16, "n": 16, "echo": True}, "reply"),
        (TEXT_PATH, {"prompt": ["a"] * 100, "logprobs": 20, "max_tokens": 1000}, "reply"),
        (TEXT_PATH, {"prompt": [[9] * 20_000] * 7, "n": 16}, "prompts have more than"),
        (CHAT_PATH, CHAT | {"n": 16, "max_tokens": 2000}, "reply"),
    ],
    ids=range(6),
)
def test_a_request_past_the_limit_is_refused_before_it_runs(tiny, path, body, words):
    before = tiny.generator.engine.stats().prompt_tokens
    status, reply = asyncio.run(respond(tiny, path, body))
    assert (status, reply["error"]["code"]) == (400, "E1100")
    assert words in reply["error"]["message"]
    assert tiny.generator.engine.stats().prompt_tokens == before


def test_an_unset_maximum_shrinks_to_the_limit(tiny):
    inputs = {"prompt": "Hi", "logprobs": 20, "n": 16, "output_format": "json"}
    validated = tiny.generator.processor.validate(inputs, defaults={"max_tokens": 60_000})
    assert validated.request.max_tokens == 500_000 // (21 * 16)


def test_a_long_reply_is_encoded_in_steps_with_turns_between(tiny):
    body = {"prompt": [[9] * 1000] * 2, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 1}
    _, reply = asyncio.run(respond(tiny, TEXT_PATH, body))
    whole, steps, sent = to_json(reply), list(to_json_in_steps(reply)), []
    assert "".join(steps) == whole
    assert max(map(len, steps)) < len(whole) / 10

    async def send(message):
        sent.append(message)

    async def count_turns():
        sending, turns = asyncio.create_task(json_response(reply)({}, None, send)), 0
        while not sending.done():
            turns += 1
            await asyncio.sleep(0)
        return turns

    assert asyncio.run(count_turns()) > 10
    assert dict(sent[0]["headers"])[b"content-length"] == b"%d" % len(whole)
    assert json.loads(b"".join(each["body"] for each in sent[1:])) == reply


def test_a_stream_that_was_not_read_ends_as_soon_as_it_is_closed(tiny):
    async def stream():
        completion = Completion(
            tiny, CHAT_PATH, CHAT | {"n": 2, "min_tokens": 400, "max_tokens": 400}
        )
        await completion.start()
        [(prediction, _)] = completion._predictions
        closed = asyncio.Event()

        async def send(message):
            """Waits for a reader who never reads, and takes anything once that has left."""
            if "body" in message and not closed.is_set():
                for generation in prediction._generations:
                    await generation.wait_for_end_async()
                closed.set()

        async def receive():
            await closed.wait()
            return {"type": "http.disconnect"}

        await EventStream(completion.chunks(no_pause), completion.close)({}, receive, send)
        return prediction

    prediction = asyncio.run(stream())
    assert prediction.outcome == "canceled"
    assert prediction.metrics["output_token_count"] < 200
