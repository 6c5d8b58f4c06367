import asyncio
from contextlib import closing

import pytest
import torch
import transformers
from openai.types import Completion

from tests.openai.calls import CHAT, QUESTION, TEXT, chat, complete, send, serving
from tests.support.hub import model_folder
from tests.support.processors import without_bf16
from tests.support.tiny_models import load_oracle, oracle_logprobs
from tokenmill.entrypoints.openai.completion import respond
from tokenmill.runtime.service import Service

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of the route.

PROMPT = "The capital of France is"
OTHER = "One, two, three,"


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(model_folder())


def texts_of(completion):
    return [choice.text for choice in completion.choices]


def test_a_prompt_is_raw_and_gets_16_tokens(client, tokenizer):
    body = {"prompt": OTHER, "temperature": 0, "logprobs": 1}
    completion = Completion.model_validate(send(client, TEXT, body).json(), strict=True)
    assert completion.choices[0].text.startswith(" four")
    assert completion.usage.prompt_tokens == len(tokenizer.encode(OTHER))
    assert completion.usage.completion_tokens == 16


def test_lists_of_prompts_and_of_token_ids(client, tokenizer):
    fields = {"seed": 5, "max_tokens": 3, "n": 2}
    alone = [complete(client, prompt, **fields) for prompt in (PROMPT, OTHER)]
    ids = [tokenizer.encode(prompt) for prompt in (PROMPT, OTHER)]
    assert texts_of(complete(client, ids[0], **fields)) == texts_of(alone[0])
    for prompts in ([PROMPT, OTHER], ids):
        both = complete(client, prompts, **fields)
        assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
        assert texts_of(both) == texts_of(alone[0]) + texts_of(alone[1])
        assert both.usage.total_tokens == sum(each.usage.total_tokens for each in alone)


def test_a_stream_of_several_prompts_joins_to_the_whole(client):
    fields = {"seed": 5, "max_tokens": 5, "n": 2, "echo": True, "logprobs": 1, "stop": [" five"]}
    whole = complete(client, [PROMPT, OTHER], **fields)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(client, [PROMPT, OTHER], **fields, **options)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        for name, column in choice.logprobs:
            assert [each for part in parts for each in getattr(part.logprobs, name)] == column
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_prompt_is_scored_as_transformers_does(settings, tokenizer):
    ids = tokenizer.encode(PROMPT + " Paris")
    with (
        without_bf16(),
        closing(Service(model_folder(), settings)) as service,
        serving(service, settings) as (client, _),
    ):
        completion = complete(client, ids, max_tokens=0, echo=True, logprobs=2)
    (choice,) = completion.choices
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == PROMPT + " Paris"
    assert (choice.finish_reason, completion.usage.completion_tokens) == ("length", 0)
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None

    expected = oracle_logprobs(load_oracle(model_folder()), ids)[:-1]
    chosen = expected[range(len(expected)), ids[1:]]
    torch.testing.assert_close(torch.tensor(scores.token_logprobs[1:]), chosen, atol=0.02, rtol=0)
    best = [max(top, key=top.get) for top in scores.top_logprobs[1:]]
    assert best == [tokenizer.decode(i) for i in expected.argmax(-1)]


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_point_into_the_text(client, echo):
    body = {"choices": [" 🙂 then"]}
    (choice,) = complete(client, "é 🦜 and", echo=echo, logprobs=0, extra_body=body).choices
    assert choice.text == "é 🦜 and" * echo + " 🙂 then"
    offsets = dict(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert offsets[" then"] == choice.text.index(" then")
    assert offsets.get(" and", -1) == choice.text.find(" and")


def test_echo_needs_no_logprobs_and_no_second_token(client):
    assert texts_of(complete(client, PROMPT, echo=True, max_tokens=0)) == [PROMPT]
    scored = complete(client, "a", echo=True, max_tokens=0, logprobs=1)
    assert scored.choices[0].logprobs.token_logprobs == [None]


def test_tokenize_and_detokenize(client, tokenizer):
    text = "Grüße <|im_end|>" + " far past the limit" * 300
    reply = send(client, "/tokenize", {"model": "any", "prompt": text}).json()
    ids = tokenizer.encode(text)
    assert reply == {"count": len(ids), "max_model_len": 8192, "tokens": ids}
    assert send(client, "/detokenize", {"tokens": ids}).json() == {"prompt": text}

    reply = send(client, "/tokenize", {"messages": QUESTION, "return_token_strs": True}).json()
    rendered = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert (reply["tokens"], "".join(reply["token_strs"])) == (tokenizer.encode(rendered), rendered)
    assert reply["count"] == chat(client, max_tokens=1).usage.prompt_tokens


def test_a_request_runs_without_the_web_server(client, service):
    body = {"messages": QUESTION, "seed": 2, "max_tokens": 3}
    status, reply = asyncio.run(respond(service, CHAT, body | {"stream": True}))
    assert (status, reply["choices"]) == (200, send(client, CHAT, body).json()["choices"])
    bad = body | {"top_p": 2}
    assert asyncio.run(respond(service, CHAT, bad)) == (400, send(client, CHAT, bad).json())
    assert asyncio.run(respond(service, "/v1/moderations", body))[0] == 404
