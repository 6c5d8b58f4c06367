"""How a model is told of tools, and how it writes a call.

A template that knows tools shows its own format when it prints an earlier call. Every other
model is told the plain format below, in words.
"""

import json
import re
from collections.abc import Collection, Sequence
from itertools import groupby

from tokenmill.intake.chat_template import PROBE, ChatTemplate, JsonObject
from tokenmill.intake.messages import Message, Tool, text_message, text_part
from tokenmill.output.tool_calls import CallFormat

PLAIN_FORMAT = CallFormat(
    "<tool_call>\n", "\n</tool_call>", "\n</tool_call>\n<tool_call>\n", marker="<tool_call>"
)

_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_CALL_START = re.compile(r'\{\s*"name":\s*"' + PROBE)
_ARGUMENTS = {"a": 1}


def learn_call_format(template: ChatTemplate, end_spellings: Collection[str]) -> CallFormat | None:
    """None unless the template prints tools, results, and calls as JSON objects."""
    description, result = f"{PROBE}described", f"{PROBE}returned"
    parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}}
    function = {"name": "f", "description": description, "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    question = template.say("user", "a")

    def calling(count: int) -> JsonObject:
        call = {"name": PROBE, "arguments": _ARGUMENTS}
        calls = [{"id": call_id(n), "type": "function", "function": call} for n in range(count)]
        return template.say("assistant", "") | {"tool_calls": calls}

    answer = template.say("tool", result) | {"tool_call_id": call_id(0), "name": PROBE}
    round_trip = template.probe([question, calling(1), answer], tools)
    if description not in round_trip or result not in round_trip:
        return None
    in_words = template.probe([question, template.say("assistant", PROBE)], tools)
    one, two = (template.probe([question, calling(count)], tools) for count in (1, 2))
    if not (calls := _find_calls(one)):
        return None
    start, end, arguments_key = calls[0]
    turn_start = next((i for i in range(start) if one[i] != in_words[i : i + 1]), start)
    if half_a_tag := re.search(r"<[^<>\s]*\Z", one[:turn_start]):
        turn_start = half_a_tag.start()
    opener = one[turn_start:start].lstrip()
    closer = one[end:].removesuffix(in_words.partition(PROBE)[2])
    for spelling in end_spellings:
        closer = closer.partition(spelling)[0]
    pair = _find_calls(two)
    separator = two[pair[0][1] : pair[1][0]] if len(pair) == 2 else None
    if any(text in opener + (separator or "") for text in (PROBE, *end_spellings)):
        return None
    marker = _MARKER.match(opener)
    return CallFormat(opener, closer.rstrip(), separator, arguments_key, marker and marker[0])


def _find_calls(text: str) -> list[tuple[int, int, str]]:
    """(start, end, the key of the arguments) for each probe call."""
    found = []
    for match in _CALL_START.finditer(text):
        try:
            call, end = json.JSONDecoder().raw_decode(text, match.start())
        except ValueError:
            return []
        found += [(match.start(), end, key) for key, value in call.items() if value == _ARGUMENTS]
    return found


def call_id(number: int) -> str:
    """Nine letters and digits, as Mistral's template demands."""
    return f"call{number:05d}"


def describe_tools(tools: Sequence[Tool]) -> str:
    lines = (json.dumps(tool.definition["function"], ensure_ascii=False) for tool in tools)
    example = '{"name": "the function\'s name", "arguments": {"parameter": "value"}}'
    return "\n".join(
        [
            "You can call these functions:",
            *lines,
            "To call one, reply in this form:",
            PLAIN_FORMAT.opener + example + PLAIN_FORMAT.closer,
            "If no function helps, answer in words.",
        ]
    )


def calls_and_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """For a template that knows no tools. Results in a row become one turn of the user's."""
    rewritten: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            rewritten += map(_calls_as_text, run)
            continue
        results = list(run)
        text = "\n".join(f"<tool_response>\n{result.text}\n</tool_response>" for result in results)
        images = [part for result in results for part in result.content if part.is_image]
        rewritten.append(text_message("user", "").with_content([*images, text_part(text)]))
    return rewritten


def _calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = (
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        for call in message.tool_calls
    )
    text = PLAIN_FORMAT.opener + (PLAIN_FORMAT.separator or "").join(calls) + PLAIN_FORMAT.closer
    parts = [*message.content, text_part(text)] if message.text else [text_part(text)]
    return message.model_copy(update={"content": parts, "tool_calls": []})
