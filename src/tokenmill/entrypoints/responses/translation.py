"""The body of a request for a response, as the body of a chat."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.entrypoints.openai.blocks import Chat, with_one_answer
from tokenmill.entrypoints.openai.errors import ApiError, bad_field
from tokenmill.entrypoints.openai.spellings import given_fields, refuse_others, set_once, take_flag
from tokenmill.entrypoints.responses.items import full_name, messages_of
from tokenmill.entrypoints.responses.store import History, Store, size_of
from tokenmill.inputs.hints import ignore_hint
from tokenmill.inputs.json_values import read_json
from tokenmill.inputs.tools import MAX_SCHEMA_CHARACTERS, require_no_stray_schema, with_parameters
from tokenmill.runtime.completions import Json

RESPONSES_PATH = "/v1/responses"

_ECHOED: Json = {
    **dict.fromkeys(("previous_response_id", "max_output_tokens", "max_tool_calls")),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key", "user")),
    "metadata": {},
    "reasoning": {"effort": None, "summary": None},
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "top_logprobs": 0,
    "truncation": "disabled",
}
"""The short fields that a response repeats as they came, with their defaults."""
_MAX_ECHOED_BYTES = 2**17
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_MAX_NAME = 128
_TRUNCATIONS = {"auto": "left", "disabled": "off"}
_LOGPROBS = "message.output_text.logprobs"
_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "max_completion_tokens": "max_output_tokens",
}


@dataclass(frozen=True, slots=True)
class ResponseRequest(Chat):
    echo: Json
    """The response's fields that repeat the request."""
    history: History
    """What a later request goes on from, which is all messages but the instructions."""
    echo_bytes: int
    namespaced: dict[object, Json]
    """The `namespace` and `name` of each function that has both, by its full name."""


def read_response_request(store: Store, body: object) -> ResponseRequest:
    """Raises `ApiError`."""
    fields = given_fields(body)
    refuse_others(fields, fields.keys() - {"messages"})
    if "prompt" in fields:
        raise bad_field("prompt", "Stored prompts are not served. Use instructions and input.")
    echo = {name: _echoed(name, fields.get(name, default)) for name, default in _ECHOED.items()}
    echo |= {"store": take_flag(fields, "store", default=True), "text": _read_text(fields)}
    fields.pop("metadata", None)

    if not isinstance(instructions := fields.pop("instructions", None), str | None):
        raise bad_field("instructions", "instructions should be a string.")
    system = [{"role": "system", "content": instructions}] if instructions else []
    earlier = _earlier(store, fields.pop("previous_response_id", ""))
    new, places = messages_of(_items(store, fields.pop("input", [])))
    history = earlier.followed_by(new)
    fields["messages"] = system + history.messages
    numbered = enumerate(places, len(system) + len(earlier.messages))
    names = _NAMES | {f"messages[{index}]": place for index, place in numbered}

    namespaced: dict[object, Json] = {}
    functions = dict(_functions(fields.pop("tools", []), namespaced))
    # The chat never sees those that `allowed_tools` leaves out, but the response repeats them.
    _require_json("tools", list(functions.values()))
    fields["tools"] = [{"type": "function", "function": each} for each in functions.values()]
    names |= {f"tools[{index}]": place for index, place in enumerate(functions)}
    match fields.get("tool_choice"):
        case {"type": "function", "name": name, "namespace": namespace}:
            fields["tool_choice"] = {"name": full_name(namespace, name)}
    unset = {"type": "function"} | dict.fromkeys(_FUNCTION_KEYS)
    echo |= {"instructions": instructions, "tools": [unset | each for each in functions.values()]}

    if (truncation := fields.pop("truncation", None)) is not None:
        if not isinstance(truncation, str) or truncation not in _TRUNCATIONS:
            raise bad_field("truncation", "truncation should be auto or disabled.")
        set_once(fields, "truncate", _TRUNCATIONS[truncation], "truncation")
    logprobs = _logprobs(fields)
    chat = with_one_answer(fields) | logprobs
    if (maximum := chat.pop("max_output_tokens", None)) is not None:
        set_once(chat, "max_completion_tokens", maximum, "max_output_tokens")
    return ResponseRequest(chat, names, echo, history, size_of(echo), namespaced)


def _echoed(name: str, value: object) -> object:
    """Nothing else checks some of these, and each is held until the response ends."""
    if size_of(value) > _MAX_ECHOED_BYTES:
        raise bad_field(name, f"{name} takes more than {_MAX_ECHOED_BYTES // 1024} KiB. Cut it.")
    _require_json(name, [value])
    return _ECHOED[name] | value if name == "reasoning" and isinstance(value, dict) else value


def _require_json(name: str, values: list[object]) -> None:
    try:
        read_json(values, MAX_SCHEMA_CHARACTERS)
    except ValueError as error:
        raise bad_field(name, f"{name} {error}.") from None


def _earlier(store: Store, response_id: object) -> History:
    if response_id == "":
        return History()
    if isinstance(response_id, str) and (earlier := store.history(response_id)):
        return earlier
    message = (
        "previous_response_id names no response that this server still holds for this key. "
        "Send the whole conversation as input."
    )
    raise ApiError(400, message, "previous_response_id", "previous_response_not_found")


def _items(store: Store, given: object) -> Iterator[object]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise bad_field("input", "input should be a string or a list of items.")
    seen = set()  # A short body could otherwise stand for any amount of text.
    for index, item in enumerate(given):
        match item:
            case {"id": str(item_id)} if item.get("type") == "item_reference" or len(item) == 1:
                if item_id in seen or not (stored := store.get(item_id)):
                    raise bad_field(
                        f"input[{index}]",
                        f"input[{index}] names an item twice, or one that this server no longer "
                        "holds for this key. Send the item itself, as clients do with store false.",
                    )
                seen.add(item_id)
                yield stored
            case _:
                yield item


def _functions(tools: object, namespaced: dict[object, Json]) -> Iterator[tuple[str, Json]]:
    """Each function with its place in the body. Fills `namespaced`."""
    if not isinstance(tools, list):
        raise bad_field("tools", "tools should be a list.")
    for index, tool in enumerate(tools):
        place = f"tools[{index}]"
        match tool:
            case {"type": "namespace", "name": str(space), "tools": list(members)} if (
                len(space) < _MAX_NAME
            ):
                for number, member in enumerate(members):
                    function = _function(member, at := f"{place}.tools[{number}]")
                    name = full_name(space, function["name"])
                    namespaced[name] = {"namespace": space, "name": function["name"]}
                    yield at, function | {"name": name}
            case {"type": "web_search"} if len(tools) > 1:
                # Coding agents offer it unasked. Offered alone, it is what the caller came for.
                ignore_hint("the tool web_search")
            case _:
                yield place, _function(tool, place)


def _function(tool: object, place: str) -> Json:
    match tool:
        case {"type": "function", "name": str()}:
            function = with_parameters(given_fields(tool))
            try:
                if "parameters" not in function:
                    require_no_stray_schema(function)
            except ValueError as error:
                raise bad_field(place, f"{place} {error}.") from None
            return {key: v for key, v in function.items() if key in _FUNCTION_KEYS}
    raise bad_field(
        place,
        f"{place} should be a function with a name. Built-in and custom tools are not served.",
    )


def _read_text(fields: Json) -> Json:
    """Gives what the response repeats of it."""
    if not isinstance(text := fields.pop("text", {}), dict):
        raise bad_field("text", "text should be an object.")
    options = given_fields(text)
    match form := options.pop("format", {"type": "text"}):
        case {"type": "json_schema", **schema}:
            wrapped = {"type": "json_schema", "json_schema": schema}
            set_once(fields, "response_format", wrapped, "text.format")
        case _ if form != {"type": "text"}:
            set_once(fields, "response_format", form, "text.format")
    fields |= {key if key == "verbosity" else f"text.{key}": v for key, v in options.items()}
    return {"format": form}


def _logprobs(fields: Json) -> Json:
    """Nothing else that `include` can name exists here."""
    if not isinstance(include := fields.pop("include", []), list):
        raise bad_field("include", "include should be a list.")
    num_top = fields.pop("top_logprobs", 0)
    return {"logprobs": True, "top_logprobs": num_top} if num_top or _LOGPROBS in include else {}
