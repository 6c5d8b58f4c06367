"""The items of a request's input, or of a response's output, as a chat's messages."""

from collections.abc import Iterable
from typing import Any

from tokenmill.entrypoints.openai.blocks import content_of, refuse_unread
from tokenmill.entrypoints.openai.errors import bad_field
from tokenmill.runtime.completions import Json


def messages_of(items: Iterable[object]) -> tuple[list[Json], list[str]]:
    """The messages, and the place in the body where each begins. Raises `ApiError`."""
    messages: list[Json] = []
    places: list[str] = []
    for index, item in enumerate(items):
        message = _message(item, place := f"input[{index}]")
        if messages and _is_same_turn(last := messages[-1], message):
            for key in ("thoughts", "content", "tool_calls"):
                last[key] += message[key]
        else:
            messages.append(message)
            places.append(place)
    for message in messages:
        message["content"] = content_of(message["content"])
        if thoughts := message.pop("thoughts", None):
            message["reasoning_content"] = "\n".join(thoughts)
    return messages, places


def full_name(namespace: object, name: object) -> object:
    """The name by which the model knows a function in a namespace."""
    return f"{namespace}.{name}" if isinstance(namespace, str) and isinstance(name, str) else name


def _message(item: Any, place: str) -> Json:
    match item:
        case {"type": "reasoning"}:
            refuse_unread(item, place, key := "content" if item.get("content") else "summary")
            thoughts = _parts(item.get(key) or [], at := f"{place}.{key}")
            if not all("text" in part for part in thoughts):
                raise bad_field(at, f"{at} should have only text.")
            return _assistant(thoughts=[part["text"] for part in thoughts])
        case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
            refuse_unread(item, place, "arguments")
            call = {"id": call_id, "name": full_name(item.get("namespace"), name)}
            return _assistant(tool_calls=[call | {"arguments": item.get("arguments")}])
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            refuse_unread(item, place, "output")
            parts = _parts(output, f"{place}.output")
            return {"role": "tool", "content": parts, "tool_call_id": call_id}
        case {"role": "assistant", "content": content}:
            refuse_unread(item, place, "content")
            return _assistant(content=_parts(content, f"{place}.content"))
        case {"role": "user" | "system" | "developer" as role, "content": content}:
            refuse_unread(item, place, "content")
            return {"role": role, "content": _parts(content, f"{place}.content")}
    raise bad_field(
        place,
        f"{place} lacks a field, or is of a type that cannot be read. Send a message with its role "
        "and content, reasoning, or a function_call or function_call_output with its call_id.",
    )


def _assistant(**fields: object) -> Json:
    return {"role": "assistant", "thoughts": [], "content": [], "tool_calls": []} | fields


def _is_same_turn(last: Json, message: Json) -> bool:
    """A chat has in one message the thinking, the words and the calls that are an item each."""
    are_both_words = last["content"] and message["content"] and not last.get("tool_calls")
    return last["role"] == message["role"] == "assistant" and not are_both_words


def _parts(content: object, place: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise bad_field(place, f"{place} should be a string or a list of parts.")
    return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, place: str) -> Json:
    match part:
        case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
            refuse_unread(part, place, "image_url")
            return {"type": "image_url", "image_url": url}
        case {"type": "input_image" | "input_file" | "input_audio"}:
            pass  # Any text beside it is not what it holds.
        case {"text": str(text)} | {"refusal": str(text)}:
            refuse_unread(part, place, "text" if part.get("text") == text else "refusal")
            return {"type": "text", "text": text}
    raise bad_field(
        place,
        f"{place} should have text, or be an input_image with an image_url. Files are not read.",
    )
