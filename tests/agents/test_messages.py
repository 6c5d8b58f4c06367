import anthropic
import pytest
from pydantic import BaseModel

from tests.agents.asking import LEAST, MESSAGES, TOOL, message, streamed_message
from tests.openai.calls import QUESTION, WEATHER, chat, send
from tests.support.scripts import CALLS, CITIES, THOUGHT

BOTH_WAYS = pytest.mark.parametrize("ask", [message, streamed_message])
LONG = [{"role": "user", "content": "word " * 3000}]


def say(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


@BOTH_WAYS
def test_thinking_is_a_signed_block_before_the_answer(claude, script, ask):
    script(THOUGHT)
    answer = ask(claude, thinking={"type": "enabled", "budget_tokens": 1024})
    thought, words = answer.content
    assert (thought.thinking, words.text) == ("Let me see.", "It is Paris.")
    assert thought.signature and answer.stop_reason == "end_turn"


@BOTH_WAYS
def test_a_tool_loop_has_the_chat_s_prompts(client, claude, script, prompts, ask):
    script(CALLS)
    first = ask(claude, tools=[TOOL | {"cache_control": {"type": "ephemeral"}}])
    calls = first.content[1:]
    assert ([call.input for call in calls], first.stop_reason) == (CITIES, "tool_use")
    script("It rains.")
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
    turns = [*QUESTION, say("assistant", *first.content), say("user", text("Well?"), *results)]
    last = ask(claude, turns, tools=[TOOL])
    asked = [{"id": call.id, "name": call.name, "arguments": call.input} for call in calls]
    turns = [*QUESTION, {"role": "assistant", "reasoning_content": "Both.", "tool_calls": asked}]
    turns += [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
    usage = chat(client, [*turns, {"role": "user", "content": "Well?"}], tools=[WEATHER]).usage
    assert prompts[1] == prompts[2] and prompts[1].startswith(prompts[0])
    assert last.usage.cache_read_input_tokens > 64
    assert last.usage.cache_read_input_tokens + last.usage.input_tokens == usage.prompt_tokens


def test_the_package_s_tool_runner_goes_on_without_a_thread(claude, script):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        script("It rains.")
        return "Rain"

    script(CALLS)
    ask = {"model": "any", "max_tokens": 99, "messages": QUESTION, "tools": [weather]}
    assert claude.beta.messages.tool_runner(**ask).until_done().content[0].text == "It rains."


@BOTH_WAYS
def test_each_end_has_its_reason(claude, script, ask):
    script("One, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve.")
    stopped = ask(claude, stop_sequences=["four", ", th"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", th")
    assert stopped.content[0].text == "One, two"
    assert ask(claude, stop_sequences=["One"]).content[0].text == ""
    assert ask(claude, max_tokens=2).stop_reason == "max_tokens"
    full = ask(claude, [{"role": "user", "content": "word " * 2000}])
    assert full.stop_reason == "model_context_window_exceeded"
    script(CALLS)
    cut = ask(claude, tools=[TOOL], max_tokens=32)
    assert (cut.stop_reason, cut.content[1].input) == ("max_tokens", {})


def test_the_cache_holds_an_agent_s_conversation(claude, script, prompts):
    script("Yes.")
    turns = []
    for turn in range(2):
        system = [text(f"x-anthropic-billing-header: cch={turn};"), text("Be brief. " * 40)]
        mark = {"cache_control": {"type": "ephemeral"}}
        reminder = {"role": "system", "content": f"{turn} tokens are used."}
        answer = message(claude, [*turns, say("user", text("Hi", **mark)), reminder], system=system)
        turns += [{"role": "user", "content": "Hi"}, reminder, say("assistant", *answer.content)]
    assert prompts[1].startswith(prompts[0]) and "billing" not in prompts[0]
    assert answer.usage.cache_read_input_tokens > 3 * answer.usage.input_tokens


def test_what_other_blocks_show_the_model(claude, prompts):
    call = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": "No disk"}
    source = {"type": "text", "media_type": "text/plain", "data": "Bees hum."}
    turns = [say("user", {"type": "document", "title": "Notes", "source": source})]
    turns += [say("assistant", call), say("user", failed), say("assistant", text("I would say"))]
    message(claude, turns, max_tokens=1)
    assert "Notes\nBees hum." in prompts[0] and "Error:\nNo disk" in prompts[0]
    assert prompts[0].endswith("I would say")


def test_a_deferred_tool_is_shown_once_it_is_found(claude, prompts):
    tools = [{"name": "find", "input_schema": {"type": "object"}}, TOOL | {"defer_loading": True}]
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    turns = [say("assistant", {"type": "tool_use", "id": "a", "name": "find", "input": {}})]
    turns.append(say("user", {"type": "tool_result", "tool_use_id": "a", "content": found}))
    for messages in (QUESTION, QUESTION + turns):
        message(claude, messages, tools=tools, max_tokens=1)
    assert ["Zürich" in prompt for prompt in prompts] == [False, True]


def test_a_format_and_a_forced_call(claude):
    class Answer(BaseModel):
        is_sure: bool

    ask = {"model": "any", "messages": QUESTION, "max_tokens": 99}
    assert isinstance(claude.messages.parse(**ask, output_format=Answer).parsed_output, Answer)
    [call] = message(claude, tools=[TOOL], tool_choice={"type": "tool", "name": "weather"}).content
    assert call.input in CITIES


def test_tokens_are_counted_as_they_are_served_and_past_the_limit(claude):
    fields = {"system": "Be brief.", "tools": [TOOL]}
    usage = message(claude, max_tokens=1, **fields).usage
    counted = claude.messages.count_tokens(model="any", messages=QUESTION, **fields)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    length = claude.messages.count_tokens(model="any", messages=LONG).input_tokens
    assert 3000 < length < 3050
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {length} tokens > 2040 max"):
        message(claude, LONG, stream=True)


def test_an_estimate_is_never_given_as_a_count(claude):
    def count(words):
        return claude.messages.count_tokens(model="any", messages=[say("user", text(words))])

    uneven = "word " * 10_000 + "1 " * 80_000
    assert count(uneven).input_tokens == count("word 1 ").input_tokens + 9_999 + 2 * 79_999
    estimated = r"too long: \d+ tokens > 2040 maximum. The length is estimated"
    with pytest.raises(anthropic.BadRequestError, match=estimated):
        count(uneven * 5)
    with pytest.raises(anthropic.BadRequestError, match=estimated):
        message(claude, [say("user", text(uneven))])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": [*QUESTION, {"role": "tool", "content": "a"}]}, "messages[1]"),
        ({"messages": [say("user", text("a"), {"type": "document"})]}, "messages[0].content[1]"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"logprobs": True}, "logprobs"),
    ],
)
def test_a_bad_field_is_named_in_anthropic_s_body(client, fields, param):
    response = send(client, MESSAGES, LEAST[MESSAGES] | {"stream": True} | fields)
    body = anthropic.types.ErrorResponse.model_validate(response.json(), strict=True)
    assert (response.status_code, body.error.type) == (400, "invalid_request_error")
    assert body.error.param == param and body.request_id == response.headers["request-id"]


def test_the_guard_speaks_anthropic_s_words_too(claude):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        message(claude.with_options(api_key="wrong"))
    assert (refusal.value.body["type"], refusal.value.type) == ("error", "authentication_error")
