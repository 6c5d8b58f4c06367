"""One request in the words of each API."""

import json

from tests.openai.calls import CHAT, QUESTION, WEATHER

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
LEAST = {
    CHAT: {"messages": QUESTION, "max_tokens": 2},
    RESPONSES: {"input": QUESTION, "max_output_tokens": 2},
    MESSAGES: {"messages": QUESTION, "max_tokens": 2},
}
FUNCTION = {"type": "function", **WEATHER["function"]}
TOOL = {"name": "weather", "strict": True, "input_schema": FUNCTION["parameters"]}


def respond(client, given=QUESTION, **fields):
    return client.responses.create(model="any", input=given, **{"max_output_tokens": 99} | fields)


def message(claude, messages=QUESTION, **fields):
    return claude.messages.create(model="any", messages=messages, **{"max_tokens": 99} | fields)


def streamed_response(client, given=QUESTION, **fields):
    """The events, and the response of the last one."""
    events = list(respond(client, given, stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events, events[-1].response


def streamed_message(claude, messages=QUESTION, **fields):
    """As the package puts it together from the events."""
    fields = {"max_tokens": 99} | fields
    with claude.messages.stream(model="any", messages=messages, **fields) as stream:
        return stream.get_final_message()


def named_events(response):
    """Without keep-alives and `[DONE]`."""
    events = []
    for lines in map(str.splitlines, response.text.split("\n\n")):
        if len(lines) == 2 and lines[0] != "event: ping":
            events.append(json.loads(lines[1].removeprefix("data: ")))
            assert lines[0] == f"event: {events[-1]['type']}"
    return events
