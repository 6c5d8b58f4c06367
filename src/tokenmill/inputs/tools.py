"""Tools, calls and choices of tool, in the spellings of the big APIs."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokenmill.inputs.fields import Strict
from tokenmill.inputs.json_values import read_json

MAX_TOOLS = 128
MAX_SCHEMA_CHARACTERS = 1_000_000

_NAME = re.compile(r"[\w.:-]{1,128}")
_PARAMETERS_ALIASES = (
    "input_schema",  # Anthropic
    "inputSchema",  # MCP, Bedrock
    "parametersJsonSchema",  # Gemini
    "parameters_json_schema",
    "arguments",  # TGI
)
_NOT_PARAMETERS = re.compile("output|response|return|result|cache_control|meta", re.IGNORECASE)
_GEMINI_LISTS = ("functionDeclarations", "function_declarations")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")
_GEMINI_COUNT = re.compile("(min|max)(Items|Length|Properties)")


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send null for whatever is unset."""
    return {key: value for key, value in fields.items() if value is not None}


def _require_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("should be 1 to 128 letters, digits, dots, colons, dashes or underscores")
    return name


class _Function(Strict):
    """Comes flat, as in the `tool_calls` metric, or inside OpenAI's `function` wrapper."""

    type: Literal["function"] = "function"
    name: Annotated[str, AfterValidator(_require_name)]

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        inner = value.get("function")
        fields = without_nulls(inner if isinstance(inner, dict) else {}) | without_nulls(value)
        if fields.get("type") in ("custom", "tool", "tool_use", "function_call"):
            del fields["type"]  # Anthropic's and the Responses API's words for a function.
        return fields


class Tool(_Function):
    parameters: dict[str, Any] | None = None
    definition: dict[str, Any]
    """In OpenAI's shape, with the keys in the caller's order, since templates print it whole."""

    @model_validator(mode="before")
    @classmethod
    def _keep_definition(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        wrapper = value
        if not isinstance(value.get("function"), dict):
            flat = {key: item for key, item in value.items() if key != "type"}
            wrapper = {"type": "function", "function": flat}
        function = with_parameters(wrapper["function"])
        if function.get("parameters") is None:
            require_no_stray_schema(function | wrapper | {"function": None})
            if value.get("type") == "custom":
                raise ValueError("is a custom tool with no input_schema, and only functions work")
        definition = wrapper | {"function": function}
        return value | {"parameters": function.get("parameters"), "definition": definition}


def with_parameters(function: dict[str, Any]) -> dict[str, Any]:
    given = (key for key in ("parameters", *_PARAMETERS_ALIASES) if function.get(key) is not None)
    if (name := next(given, None)) is None:
        return function
    schema = function[name]
    if isinstance(schema, dict) and schema.keys() == {"json"}:  # Bedrock
        schema = schema["json"]
    if isinstance(schema, dict) and schema.get("type") == "OBJECT":
        schema = _from_gemini(schema)
    others = {key: item for key, item in function.items() if key == name or key != "parameters"}
    return dict(("parameters", schema) if item[0] == name else item for item in others.items())


def _from_gemini(node: Any) -> Any:
    """Its types are in capitals, its SDK's keys in snake case, and its counts may be strings."""
    if isinstance(node, list):
        return [_from_gemini(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {}
    for given, value in without_nulls(node).items():
        key = re.sub("_([a-z])", lambda letter: letter[1].upper(), given)
        if key == "type" and value in _GEMINI_TYPES:
            value = value.lower()
        elif key == "properties" and isinstance(value, dict):
            value = {name: _from_gemini(child) for name, child in value.items()}
        elif key in ("items", "anyOf"):
            value = _from_gemini(value)
        elif _GEMINI_COUNT.fullmatch(key) and isinstance(value, str):
            with suppress(ValueError):
                value = int(value)
        if key != "propertyOrdering":
            schema[key] = value
    return schema


def require_no_stray_schema(fields: dict[str, Any]) -> None:
    """Skipped, it would leave a tool that takes no arguments."""
    for key, value in fields.items():
        if not isinstance(value, dict) or _NOT_PARAMETERS.search(key):
            continue
        children = [value, *(child for child in value.values() if isinstance(child, dict))]
        if any(not child.keys().isdisjoint(("type", "properties", "$ref")) for child in children):
            raise ValueError(f"has a schema under {key[:40]!a}, which should be parameters")


def read_tools(value: Any) -> Any:
    """Gemini and Bedrock put their functions one level down."""
    tools = read_json(value, MAX_SCHEMA_CHARACTERS)
    if not isinstance(tools, list):
        return tools
    flat: list[Any] = []
    for tool in tools:
        fields = tool if isinstance(tool, dict) else {}
        lists = [fields[key] for key in _GEMINI_LISTS if isinstance(fields.get(key), list)]
        flat += lists[0] if lists else [fields.get("toolSpec", tool)]
    return flat


class NamedChoice(_Function):
    pass


def _arguments(value: Any) -> Any:
    """Text that is no JSON object stays text: a limit may have cut the model short."""
    if not isinstance(value, str):
        if not isinstance(value or {}, dict):
            raise ValueError("should be an object, or JSON text")
        return read_json(value or {}, MAX_SCHEMA_CHARACTERS)
    read_json([value], MAX_SCHEMA_CHARACTERS)
    with suppress(ValueError):
        if isinstance(parsed := read_json(value.strip() or "{}"), dict):
            return parsed
    return value


class ToolCall(_Function):
    id: str | None = Field(None, max_length=256)
    arguments: Annotated[dict[str, Any] | str, BeforeValidator(_arguments)] = Field(
        default_factory=dict
    )

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, value: Any) -> Any:
        """Anthropic's and Gemini's names for the arguments."""
        if not isinstance(value, dict):
            return value
        given = (value[key] for key in ("input", "args", "parameters") if key in value)
        return {"arguments": next(given, None)} | value
