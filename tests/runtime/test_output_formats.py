"""`output_format`, `n`, and the inputs that OpenAI's callers know, on real weights."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.processing.harness import chat_ids, oracle_for
from tokenmill import RequestError

FRANCE = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 16}
STORY = {"prompt": "Tell me a story about a fox and a crow.", "temperature": 1.3, "max_tokens": 6}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}


def whole(llm, **inputs):
    return json.loads(llm.generate(**inputs, output_format="json").text)


def joined_by_openai(llm, **inputs):
    state = ChatCompletionStreamState()
    for line in llm.generate(**inputs, output_format="jsonl").text.splitlines():
        state.handle_chunk(ChatCompletionChunk.model_validate_json(line))
    return state.current_completion_snapshot


def test_json_is_one_chat_completion(llm):
    completion = ChatCompletion.model_validate(whole(llm, **FRANCE, logprobs=2, seed=3))
    [choice] = completion.choices
    assert choice.message.content == "The capital of France is Paris."
    assert (choice.finish_reason, completion.seed) == ("stop", 3)
    assert completion.usage.completion_tokens == 8
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
    first = choice.logprobs.content[0]
    assert (first.token, bytes(first.bytes), len(first.top_logprobs)) == ("The", b"The", 2)


def test_json_in_raw_mode_is_a_text_completion(llm):
    inputs = {"prompt": "1, 2, 3,", "prompt_template": "{prompt}", "temperature": 0}
    [choice] = Completion.model_validate(whole(llm, **inputs, max_tokens=3, logprobs=0)).choices
    assert (choice.text, choice.finish_reason) == (" 4,", "length")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" ", "4", ","], [0, 1, 2])


def test_a_tool_call_reaches_a_caller_who_gets_only_the_output(llm):
    inputs = FRANCE | {"tools": [{"name": "weather", "parameters": CITY}], "tool_choice": "weather"}
    inputs |= {"max_tokens": 64, "seed": 0}
    [choice] = ChatCompletion.model_validate(whole(llm, **inputs)).choices
    [call], [streamed] = choice.message.tool_calls, joined_by_openai(llm, **inputs).choices
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Paris"},
    )
    [same] = streamed.message.tool_calls
    assert (same.id, same.function.arguments) == (call.id, call.function.arguments)


def test_each_of_n_answers_is_what_its_seed_gives_alone(llm):
    alone = [llm.generate(**STORY, seed=5 + i, stop="e") for i in range(3)]
    completion = whole(llm, **STORY, seed=5, n=3, stop="e")
    texts = [result.text for result in alone]
    assert len(set(texts)) > 1
    assert [choice["message"]["content"] for choice in completion["choices"]] == texts
    streamed = joined_by_openai(llm, **STORY, seed=5, n=3, stop="e")
    assert [choice.message.content for choice in streamed.choices] == texts
    usage = completion["usage"]
    assert usage["completion_tokens"] == sum(r.metrics["output_token_count"] for r in alone)
    assert usage["prompt_tokens"] == alone[0].metrics["input_token_count"]


def test_a_dry_run_shows_the_prompt_which_gives_the_same_answer_as_ids(llm):
    metrics = llm.generate(**FRANCE, dry_run=True).metrics
    token_ids = chat_ids([{"role": "user", "content": FRANCE["prompt"]}])
    assert metrics["prompt_token_ids"] == token_ids
    assert metrics["rendered_prompt"] == oracle_for().decode(token_ids)
    assert whole(llm, **FRANCE, dry_run=True)["prompt_token_ids"] == token_ids
    result = llm.generate(prompt_token_ids=json.dumps(token_ids), temperature=0)
    assert result.text == "The capital of France is Paris."


def test_token_ids_past_the_limit_are_refused_or_lose_their_start(llm):
    token_ids = list(range(100, 700))
    with pytest.raises(RequestError, match=r"E1002 .*\(600\).*\(512\)"):
        llm.generate(prompt_token_ids=token_ids)
    result = llm.generate(prompt_token_ids=token_ids, truncate="left", dry_run=True)
    assert result.metrics["prompt_token_ids"] == token_ids[-512:]


def test_no_tokens_at_all_scores_the_prompt(llm):
    scored = llm.generate(**FRANCE | {"max_tokens": 0}, prompt_logprobs=True)
    answered = llm.generate(**FRANCE, prompt_logprobs=True)
    assert (scored.text, scored.finish_reason) == ("", "length")
    assert scored.metrics["prompt_logprobs"] == answered.metrics["prompt_logprobs"]


def test_logit_bias_bans_and_forces(llm):
    [paris], [rome] = oracle_for().encode(" Paris"), oracle_for().encode(" Rome")
    assert " Paris" not in llm.generate(**FRANCE, logit_bias={str(paris): -100}).text
    for bias in ({rome: 100}, f'{{"{rome}": 100}}'):
        assert llm.generate(**FRANCE | {"max_tokens": 2}, logit_bias=bias).text == " Rome Rome"


def test_openais_names(llm):
    assert llm.generate(**FRANCE, stop="of,is").text == "The capital of France is Paris."
    assert llm.generate(**FRANCE, stop=["of,is", " is"]).text == "The capital of France"
    assert llm.generate(prompt="Hi", max_completion_tokens=2).metrics["output_token_count"] == 2
    asked = {
        "type": "json_schema",
        "json_schema": {"name": "city", "schema": CITY | {"additionalProperties": False}},
    }
    assert json.loads(llm.generate(**FRANCE, response_format=asked).text) == {"city": "Paris"}
    assert llm.generate(**FRANCE, response_format={"type": "text"}).text.endswith("Paris.")
