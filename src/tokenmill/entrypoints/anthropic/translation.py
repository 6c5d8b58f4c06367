"""The body of a request for a message, as the body of a chat."""

import re
from typing import Any

from tokenmill.entrypoints.openai.blocks import Chat, content_of, refuse_unread, with_one_answer
from tokenmill.entrypoints.openai.errors import bad_field
from tokenmill.entrypoints.openai.spellings import given_fields, set_once
from tokenmill.runtime.completions import Json

MESSAGES_PATH = "/v1/messages"

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code begins its system prompt with this, and each change would miss the prefix cache."""
_TOOL_KEYS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "input_examples": "input_examples",
    "strict": "strict",
}
"""Others, such as `cache_control`, move from turn to turn, and templates print them."""
_CONTENT_KEYS = {
    "text": "text",
    "image": "source",
    "document": "source",
    "thinking": "thinking",
    "tool_use": "input",
    "tool_result": "content",
}
"""Where each type of block has what the model is to see."""


def read_message_request(body: object) -> Chat:
    """Raises `ApiError`."""
    fields, history = given_fields(body), _History()
    if "thread" in fields:
        raise bad_field("thread", "thread is not served. Send the whole conversation instead.")
    if system := history.system(fields.pop("system", [])):
        history.add("system", "system", system)
    if not isinstance(messages := fields.get("messages"), list):
        raise bad_field("messages", "messages should be a list. Add one.")
    for index, message in enumerate(messages):
        history.read(message, f"messages[{index}]")
    fields["messages"], names = history.messages, history.places
    match history.messages:
        case [*_, {"role": "assistant", "tool_calls": []}]:
            fields.setdefault("continue_final_message", True)
    if isinstance(tools := fields.get("tools"), list):
        shown = [i for i, tool in enumerate(tools) if not _is_deferred(tool, history.loaded_tools)]
        fields["tools"] = [_function(tools[i], f"tools[{i}]") for i in shown]
        names |= {f"tools[{new}]": f"tools[{old}]" for new, old in enumerate(shown)}
    if isinstance(fields.get("output_format"), dict):  # The name that the beta had.
        set_once(fields, "response_format", fields.pop("output_format"), "output_format")
        names["response_format"] = "output_format"
    return Chat(with_one_answer(fields), names)


class _History:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.places: dict[str, str] = {}
        self.loaded_tools: set[str] = set()

    def add(self, place: str, role: str, parts: list[Json], **others: object) -> None:
        self.places[f"messages[{len(self.messages)}]"] = place
        self.messages.append({"role": role, "content": content_of(parts), **others})

    def system(self, given: object) -> list[Json]:
        parts = self._parts(given, "system")
        match parts:
            case [{"type": "text", "text": text}, *rest]:
                text = _BILLING_LINE.sub("", text)
                return [_text(text), *rest] if text else rest
        return parts

    def read(self, message: object, place: str) -> None:
        match message:
            case {"role": "user", "content": content}:
                self._user(content, place)
            case {"role": "assistant", "content": content}:
                self._assistant(content, place)
            case {"role": "system", "content": content}:
                self.add(place, "system", self._parts(content, f"{place}.content"))
            case _:
                raise bad_field(
                    place, f"{place} should have content, and the role user, assistant or system."
                )
        refuse_unread(message, place, "content")

    def _user(self, content: object, place: str) -> None:
        """Results come first, since templates want them right after their calls."""
        parts, num_before = [], len(self.messages)
        for at, block in _blocks(content, f"{place}.content"):
            match block:
                case {"type": "tool_result", "tool_use_id": str(call_id)}:
                    result = self._parts(block.get("content") or "", f"{at}.content")
                    label = [_text("Error:")] if block.get("is_error") else []
                    self.add(at, "tool", label + result, tool_call_id=call_id)
                case _:
                    parts.append(self._part(block, at))
        if parts or len(self.messages) == num_before:
            self.add(place, "user", parts)

    def _assistant(self, content: object, place: str) -> None:
        parts, thoughts, calls = [], [], []
        for at, block in _blocks(content, f"{place}.content"):
            match block:
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case {"type": "redacted_thinking"}:
                    pass
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict()}:
                    calls.append({"id": call_id, "name": name, "arguments": block["input"]})
                case _:
                    parts.append(self._part(block, at))
        self.add(place, "assistant", parts, reasoning_content="".join(thoughts), tool_calls=calls)

    def _parts(self, content: object, place: str) -> list[Json]:
        return [self._part(block, at) for at, block in _blocks(content, place)]

    def _part(self, block: Any, place: str) -> Json:
        match block:
            case {"type": "text", "text": str(text)}:
                return _text(text)
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return {"type": "image_url", "image_url": url}
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                return {"type": "image_url", "image_url": f"data:;base64,{data}"}
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                heads = (block.get("title"), block.get("context"))
                return _text("\n".join([*(h for h in heads if isinstance(h, str)), text]))
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                self.loaded_tools.add(name)
                return _text(f"You can now call the tool {name}.")
        raise bad_field(
            place,
            f"{place} lacks a field, or is of a type that cannot be read there. Send text, an "
            "image by base64 or URL, a document as plain text, thinking, tool_use or tool_result.",
        )


def _blocks(content: object, place: str) -> list[tuple[str, Any]]:
    """Each block with its place in the body."""
    if isinstance(content, str):
        return [(place, _text(content))]
    if not isinstance(content, list):
        raise bad_field(place, f"{place} should be a string or a list of blocks.")
    blocks = [(f"{place}[{index}]", block) for index, block in enumerate(content)]
    for at, block in blocks:
        match block:
            case {"type": str(kind)} if kind in _CONTENT_KEYS:
                refuse_unread(block, at, _CONTENT_KEYS[kind])
    return blocks


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _is_deferred(tool: object, loaded: set[str]) -> bool:
    """Such a tool is hidden until the result of a search names it."""
    match tool:
        case {"defer_loading": True, "name": str(name)}:
            return name not in loaded
    return False


def _function(tool: object, place: str) -> Json:
    if not isinstance(tool, dict) or not isinstance(tool.get("input_schema"), dict):
        raise bad_field(
            place, f"{place} has no input_schema. Anthropic's built-in tools are not served."
        )
    given = given_fields(tool).items()
    return {"type": "function", "function": {_TOOL_KEYS[k]: v for k, v in given if k in _TOOL_KEYS}}
