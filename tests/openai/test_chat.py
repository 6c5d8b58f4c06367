import json
from contextlib import closing
from typing import Literal

import openai
import pytest
import transformers
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.media.pictures import data_url, noise
from tests.media.tiny_vision import SMOL_VLM, save_tiny_vision
from tests.openai.calls import CHAT, QUESTION, TEXT, WEATHER, chat, events_of, send, serving
from tests.support.hub import model_folder
from tokenmill.runtime.service import Service

SHORT = {"seed": 1, "max_completion_tokens": 6}
CALLING = {
    "tools": [WEATHER],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "seed": 1,
}


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


def text_of(completion):
    return completion.choices[0].message.content


def streamed(client, **fields):
    """What the client's helper puts together, and the kinds of its events."""
    with client.chat.completions.stream(model="any", messages=QUESTION, **fields) as stream:
        kinds = [event.type for event in stream]
        return stream.current_completion_snapshot, kinds


def test_an_answer_ends_by_itself(client, service):
    completion = chat(client, temperature=0)
    assert "Paris" in text_of(completion)
    assert (completion.model, completion.choices[0].finish_reason) == (service.model_name, "stop")


def test_the_model_is_listed(client, service):
    (model,) = client.models.list()
    assert Model.model_validate(model.to_dict()).id == service.model_name
    assert client.models.retrieve(model.id) == model


@pytest.mark.parametrize("fields", [SHORT | {"n": 2, "logprobs": True, "top_logprobs": 2}, CALLING])
def test_objects_have_the_clients_types(client, fields):
    body = {"messages": QUESTION} | fields
    ChatCompletion.model_validate(send(client, CHAT, body).json(), strict=True)
    response = send(client, CHAT, body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    chunks = [ChatCompletionChunk.model_validate(each, strict=True) for each in events_of(response)]
    assert len({chunk.id for chunk in chunks}) == 1
    assert all(len(chunk.choices) == 1 and chunk.usage is None for chunk in chunks)


def test_the_stream_helper_puts_the_whole_answers_together(client):
    fields = SHORT | {"n": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **fields)
    joined, _ = streamed(client, **fields, stream_options={"include_usage": True})
    for ours, theirs in zip(whole.choices, joined.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert (theirs.logprobs, theirs.finish_reason) == (ours.logprobs, ours.finish_reason)
    assert joined.usage.total_tokens == whole.usage.total_tokens


def test_each_of_n_answers_is_that_of_its_seed_and_usage_sums_them(client):
    both = chat(client, **SHORT, n=2, temperature=2)
    alone = [chat(client, **SHORT | {"seed": seed}, temperature=2) for seed in (1, 2)]
    assert [choice.message.content for choice in both.choices] == [*map(text_of, alone)]
    assert both.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)
    assert both.usage.prompt_tokens == alone[0].usage.prompt_tokens


def test_usage_counts_cached_tokens(client):
    messages = [{"role": "system", "content": "Count the cached tokens. " * 8}, *QUESTION]
    first, second = (chat(client, messages, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // 16 * 16


def test_defaults_are_openais_and_null_is_unset(client):
    fields = {"seed": 3, "max_tokens": 4, "n": 8}
    unset = chat(client, **fields, temperature=None, top_p=None, stop=None, tools=None, user="me")
    assert unset.choices == chat(client, **fields, temperature=1, top_p=1).choices
    assert unset.choices != chat(client, **fields, temperature=0.7, top_p=0.95).choices


def test_a_stop_string_is_taken_whole(client):
    body = {"extra_body": {"choices": ['a, b ["c"] d']}}
    assert text_of(chat(client, stop=", b", **body)) == "a"
    assert text_of(chat(client, stop='["c"]', **body)) == "a, b "


def test_logprobs_spell_the_answer(client):
    completion = chat(client, logprobs=True, top_logprobs=3, extra_body={"choices": ["é🙂"]})
    entries = completion.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode().startswith("é🙂")
    assert all(len(entry.top_logprobs) <= 3 for entry in entries)
    assert chat(client, **SHORT, logprobs=False).choices[0].logprobs is None


def test_parse_gives_the_model(client):
    fields = {"response_format": Capital, "temperature": 0}
    parsed = client.chat.completions.parse(model="any", messages=QUESTION, **fields)
    assert parsed.choices[0].message.parsed.city == "Paris"
    joined, kinds = streamed(client, **fields)
    assert joined.choices[0].message.parsed == parsed.choices[0].message.parsed
    assert kinds.count("content.done") == 1
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model="any", messages=QUESTION, **fields, max_tokens=2)


def test_a_tool_loop(client):
    (choice,) = chat(client, **CALLING).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments)["city"] in ("Zürich", "Oslo")

    joined, kinds = streamed(client, **CALLING)
    (same,) = joined.choices[0].message.tool_calls
    assert (same.id, same.function.name) == (call.id, "weather")
    assert same.function.parsed_arguments == json.loads(call.function.arguments)
    assert kinds.count("tool_calls.function.arguments.done") == 1
    assert joined.choices[0].message.content is None

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sleet, 2 degrees"}
    history = [*QUESTION, choice.message.model_dump(), result]
    shown = chat(client, history, tools=[WEATHER], extra_body={"dry_run": True}).rendered_prompt
    assert "Sleet, 2 degrees" in shown
    assert json.loads(call.function.arguments)["city"] in shown


def test_ignore_eos_fills_the_length(client):
    completion = chat(client, temperature=0, max_tokens=20, extra_body={"ignore_eos": True})
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (
        20,
        "length",
    )


def test_half_of_a_surrogate_pair_is_the_replacement_character(client):
    body = {"messages": [{"role": "user", "content": "Hi \ud83d, 🙂 \\ud83d \ude42"}]}
    shown = send(client, CHAT, body | {"dry_run": True}).json()["rendered_prompt"]
    assert "Hi \ufffd, 🙂 \\ud83d \ufffd" in shown
    assert send(client, CHAT, body | {"max_tokens": 1}).json()["usage"]["completion_tokens"] == 1


def test_a_picture_is_seen_and_a_chat_gets_as_many_tokens_as_fit(settings, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(SMOL_VLM))
    save_tiny_vision(tmp_path, "llava", tokenizer)

    def about(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 600
    (tmp_path / "config.json").write_text(json.dumps(config))
    with closing(Service(tmp_path, settings)) as service, serving(service, settings) as (client, _):
        one, other = (chat(client, about(data_url(noise(n, 20))), seed=1) for n in (20, 40))
        assert text_of(one) != text_of(other)
        assert (one.usage.total_tokens, one.choices[0].finish_reason) == (600, "length")
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(client, about("data:image/png;base64,AAAA"))
        assert (refusal.value.code, refusal.value.param) == ("E1302", "messages")
        body = {"prompt": "<image>a", "image": data_url(noise(20, 20)), "echo": True}
        assert send(client, TEXT, body).json()["error"]["param"] == "echo"
