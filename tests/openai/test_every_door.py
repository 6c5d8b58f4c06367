"""Thinking, and calls that the model chose, from a model that is made to write a given text."""

import asyncio
import json
from functools import partial

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.openai.calls import KEY, QUESTION, TEXT, WEATHER, chat, complete, send, serving
from tests.support.scripts import CALLS, CITIES, THOUGHT, follow_script
from tokenmill import LLM
from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.entrypoints.batch.input_file import Line
from tokenmill.entrypoints.batch.runner import answer_lines
from tokenmill.entrypoints.cli.chat import Conversation
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.settings import Settings


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, kv_cache_tokens=4096) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm._service, Settings(openai_host="127.0.0.1", api_key=KEY)) as (client, _):
        yield client


@pytest.fixture
def script(llm, monkeypatch):
    return partial(follow_script, llm._service, monkeypatch)


def as_cog_gives_it(llm, **inputs):
    """Cog's worker passes these pieces on as they are."""
    prediction = Prediction(llm._service, reads_text_files=True)
    return "".join(prediction.stream(prediction.validate({"messages": QUESTION, **inputs})))


def messages_of(client, llm, **fields):
    """One answer as the OpenAI API gives it, streamed and not, and as `output_format` does."""
    with client.chat.completions.stream(model="any", messages=QUESTION, **fields) as stream:
        streamed = stream.get_final_completion()
    formatted = llm.generate(messages=QUESTION, **fields, output_format="json").text
    lines = ChatCompletionStreamState()
    for line in as_cog_gives_it(llm, **fields, output_format="jsonl").splitlines():
        lines.handle_chunk(ChatCompletionChunk.model_validate_json(line))
    for whole in (
        chat(client, **fields).to_dict(),
        streamed.to_dict(),
        json.loads(formatted),
        json.loads(as_cog_gives_it(llm, **fields, output_format="json")),
        lines.get_final_completion().to_dict(),
    ):
        [choice] = whole["choices"]
        yield choice["message"], choice["finish_reason"]


def test_thinking_is_kept_apart_from_the_answer(client, llm, script, capsys):
    script(THOUGHT)
    expected = ("Let me see.", "It is Paris.")
    for message, reason in messages_of(client, llm):
        assert (message["reasoning_content"], message["content"], reason) == (*expected, "stop")
    details = chat(client).usage.completion_tokens_details
    result, pieces = llm.generate(prompt="Hi"), list(llm.stream(prompt="Hi"))
    assert details.reasoning_tokens == result.metrics["reasoning_token_count"] >= 4
    assert (result.reasoning, result.text) == expected
    assert ("".join(piece.reasoning for piece in pieces), "".join(pieces)) == expected

    [answer] = answer_lines(llm._service, [Line(1, '{"prompt": "Hi"}')])
    line = json.loads(answer.text)
    assert (line["reasoning_content"], line["text"]) == expected

    capsys.readouterr()
    Conversation(llm._service, {}).take("Hi")
    shown = capsys.readouterr()
    assert (shown.err.strip(), shown.out.strip()) == expected


def test_an_answer_that_is_cut_off_while_thinking_has_no_content(client, script):
    script(THOUGHT)
    [choice] = chat(client, max_tokens=6).choices
    assert (choice.message.content, choice.finish_reason) == (None, "length")
    assert choice.message.reasoning_content == "Let me"


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_completion_has_all_that_the_model_wrote_in_its_text(client, script, opening):
    text = THOUGHT.removeprefix(opening)
    script(text)
    [choice] = complete(client, f"Why?{opening}", max_tokens=50, logprobs=0).choices
    assert choice.text == "".join(choice.logprobs.tokens) == text
    assert choice.reasoning_content == "Let me see."
    chunks = complete(client, f"Why?{opening}", max_tokens=50, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_calls_that_the_model_chose(client, llm, script, capsys):
    script(CALLS)
    for message, reason in messages_of(client, llm, tools=[WEATHER]):
        assert (message["reasoning_content"], reason) == ("Both.", "tool_calls")
        assert message.get("content") is None
        calls = message["tool_calls"]
        assert [json.loads(call["function"]["arguments"]) for call in calls] == CITIES
        assert len({call["id"] for call in calls}) == 2
    result = llm.generate(prompt="Hi", tools=[WEATHER])
    assert result.tool_calls == [{"name": "weather", "arguments": city} for city in CITIES]
    assert (result.text, result.reasoning) == ("", "Both.")
    Conversation(llm._service, {"tools": [WEATHER]}).take("Hi")
    assert "Oslo" in capsys.readouterr().err

    asked = chat(client, tools=[WEATHER]).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Rain"} for c in asked.tool_calls]
    script("It rains.")
    [choice] = chat(client, [*QUESTION, asked, *results], tools=[WEATHER]).choices
    assert (choice.message.content, choice.message.tool_calls) == ("It rains.", None)


def test_only_cogs_doors_read_a_data_url_as_a_file(client, llm):
    url = "data:text/plain;base64,SGk="
    echoed = send(client, TEXT, {"prompt": url, "dry_run": True}).json()
    assert echoed["rendered_prompt"] == url
    assert url in llm.generate(prompt=url, dry_run=True).metrics["rendered_prompt"]


def test_an_answer_that_waits_in_the_queue_holds_up_no_other(llm, monkeypatch):
    cancelled = []
    running, queued = (Generation(cancelled.append) for _ in range(2))
    monkeypatch.setattr(llm._service.generator.engine, "submit_all", lambda _: [running, queued])

    async def read():
        pieces = llm.astream(prompt="Hi", n=2, stop="c", output_format="jsonl")
        for letter in "abc":
            running.deliver(Update([Token(i) for i in llm._service.tokenizer.encode(letter)]))
            [choice] = json.loads((await anext(pieces)).splitlines()[-1])["choices"]
        assert (choice["finish_reason"], cancelled) == ("stop", [running])
        await pieces.aclose()

    asyncio.run(asyncio.wait_for(read(), 30))
