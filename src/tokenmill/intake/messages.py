"""OpenAI-style chat messages and tools, as callers send them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from tokenmill.intake.fields import Strict
from tokenmill.intake.json_values import read_json

MAX_PARTS = 1024
MAX_TOOLS = 128
MAX_SCHEMA_CHARACTERS = 1_000_000

_PARAMETERS_ALIASES = ("input_schema", "arguments")
"""Anthropic's and TGI's names. Skipped, they would leave a tool that takes no arguments."""
_PART_TYPE_ALIASES = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
_NAME = re.compile(r"[\w.:-]{1,128}")


def _require_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("should be 1 to 128 letters, digits, dots, colons, dashes or underscores")
    return name


Name = Annotated[str, AfterValidator(_require_name)]


class _Function(Strict):
    """Comes flat, as in the `tool_calls` metric, or inside OpenAI's `function` wrapper."""

    type: Literal["function"] = "function"
    name: Name

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        inner = value.get("function")
        return _without_nulls(inner if isinstance(inner, dict) else {}) | _without_nulls(value)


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
        function = wrapper["function"]
        if "parameters" not in function:
            function = {
                "parameters" if key in _PARAMETERS_ALIASES else key: item
                for key, item in function.items()
            }
        definition = wrapper | {"function": function}
        return value | {"parameters": function.get("parameters"), "definition": definition}


class NamedChoice(_Function):
    pass


class ToolCall(_Function):
    id: str | None = Field(None, max_length=256)
    arguments: Annotated[
        dict[str, Any], BeforeValidator(lambda value: read_json(value or {}, MAX_SCHEMA_CHARACTERS))
    ] = Field(default_factory=dict)


class Part(Strict):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: Annotated[
        str, BeforeValidator(lambda value: value.get("url") if isinstance(value, dict) else value)
    ] = ""

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, value: Any) -> Any:
        """vLLM also takes a bare string, a part with no type, and the Responses API's types."""
        if isinstance(value, str):
            return {"type": "text", "text": value}
        if not isinstance(value, dict):
            return value
        fields = _without_nulls(value)
        kind = fields.get("type", "image_url" if "image_url" in fields else "text")
        return fields | {"type": _PART_TYPE_ALIASES.get(str(kind), kind)}

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if self.type not in self.model_fields_set:
            raise ValueError(f"has no {self.type}")
        return self

    @property
    def is_image(self) -> bool:
        return self.type == "image_url"


class Message(Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: list[Part] = Field(default_factory=list, max_length=MAX_PARTS, fail_fast=True)
    has_parts: bool = False
    """Whether the content came as a list, which some templates print differently."""
    name: str | None = Field(None, max_length=256)
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = Field(None, max_length=256)

    @model_validator(mode="before")
    @classmethod
    def _content_as_parts(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields = _without_nulls(value)
        content = fields.get("content")
        fields["has_parts"] = isinstance(content, list)
        if isinstance(content, str):
            fields["content"] = [{"type": "text", "text": content}]
        elif content is None and not fields.get("tool_calls"):
            raise ValueError("has no content")
        elif content is not None and not isinstance(content, list):
            raise ValueError("should have a string or a list of parts as its content")
        return fields

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, role: Any) -> Any:
        return "system" if role == "developer" else role

    @model_validator(mode="after")
    def _only_assistants_call(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("has tool_calls, which only an assistant's message may have")
        return self

    @property
    def texts(self) -> list[str]:
        return [part.text for part in self.content if not part.is_image]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    @property
    def image_urls(self) -> list[str]:
        return [part.image_url for part in self.content if part.is_image]

    def with_content(self, content: list[Part]) -> Self:
        return self.model_copy(update={"content": content})


def text_part(text: str) -> Part:
    return Part.model_construct(type="text", text=text)


def image_part(url: str) -> Part:
    return Part.model_construct(type="image_url", image_url=url)


def text_message(role: Literal["system", "user", "assistant", "tool"], text: str) -> Message:
    return Message.model_construct(role=role, content=[text_part(text)])


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send null for whatever is unset."""
    return {key: value for key, value in fields.items() if value is not None}
