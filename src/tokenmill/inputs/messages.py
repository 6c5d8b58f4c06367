"""OpenAI-style chat messages, as callers send them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, field_validator, model_validator

from tokenmill.inputs.fields import Strict
from tokenmill.inputs.tools import MAX_TOOLS, ToolCall, without_nulls

MAX_PARTS = 1024

_PART_TYPE_ALIASES = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_KEY_ALIASES = {
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "tool_name": "name",
}
UNREAD_CONTENT = (
    *("attachments", "audio", "audios", "documents", "file", "files", "image", "image_url"),
    *("parts", "text", "tool_responses", "video", "videos"),
)
"""Keys under which other APIs put what the model is to see."""


@dataclass(frozen=True, slots=True)
class Part:
    """Light, because the garbage collector pauses every stream while it walks a request's parts."""

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: str = ""

    @property
    def is_image(self) -> bool:
        return self.type == "image_url"


class _GivenPart(Strict):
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
        fields = without_nulls(value)
        kind = fields.get("type", "image_url" if "image_url" in fields else "text")
        if kind == "refusal":
            return {"type": "text", "text": fields.get("refusal")}
        if fields.get("text") and fields.get("image_url"):
            raise ValueError("has both text and image_url, which need a part each")
        return fields | {"type": _PART_TYPE_ALIASES.get(str(kind), kind)}

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if self.type not in self.model_fields_set:
            raise ValueError(f"has no {self.type}")
        return self


def _read_part(value: Any) -> Part:
    given = _GivenPart.model_validate(value)
    return Part(given.type, given.text, given.image_url)


class Message(Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: list[Annotated[Part, PlainValidator(_read_part)]] = Field(
        default_factory=list, max_length=MAX_PARTS, fail_fast=True
    )
    has_parts: bool = False
    """Whether the content came as a list, which some templates print differently."""
    reasoning_content: str = ""
    name: str | None = Field(None, max_length=256)
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = Field(None, max_length=256)

    @model_validator(mode="before")
    @classmethod
    def _content_as_parts(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields = without_nulls(value)
        for key in UNREAD_CONTENT:
            if fields.get(key) and fields[key] != fields.get("content"):
                raise ValueError(f"has {key}, which is not read: text and images go in content")
        for alias, key in _KEY_ALIASES.items():
            if isinstance(fields.get(alias), str) and not fields.get(key):
                fields[key] = fields[alias]
        if "function_call" in fields and not fields.get("tool_calls"):
            fields["tool_calls"] = [fields["function_call"]]
        fields["has_parts"] = isinstance(fields.get("content"), list)
        parts = _parts_of(fields)
        if thoughts := [part for part in parts[: MAX_PARTS + 1] if _is_thinking(part)]:
            parts = [part for part in parts if not _is_thinking(part)]
            fields["reasoning_content"] = "\n".join(map(_thought_in, thoughts))
        return fields | {"content": parts}

    @field_validator("role", mode="before")
    @classmethod
    def _other_names(cls, role: Any) -> Any:
        return _ROLE_ALIASES.get(role, role) if isinstance(role, str) else role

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


_NO_TEXT = Part("text")


def text_part(text: str) -> Part:
    return Part("text", text) if text else _NO_TEXT


def image_part(url: str) -> Part:
    return Part("image_url", image_url=url)


def text_message(role: Literal["system", "user", "assistant", "tool"], text: str) -> Message:
    return Message.model_construct(role=role, content=[text_part(text)])


def _parts_of(fields: dict[str, Any]) -> list[Any]:
    content, images = fields.get("content"), fields.get("images", [])
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise ValueError("should have a list of strings as its images")
    if content is None and not images and fields.get("role") in ("system", "developer", "user"):
        raise ValueError("has no content")
    if not isinstance(content, str | list | None):
        raise ValueError("should have a string or a list of parts as its content")
    said = [content] if isinstance(content, str) else content or []
    refusal = [fields["refusal"]] if fields.get("refusal") else []
    return [*({"image_url": _as_url(image)} for image in images), *said, *refusal]


def _as_url(image: str) -> str:
    """Ollama's `images` are bare base64, which has no colon."""
    return image if ":" in image[:100] else f"data:;base64,{image}"


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _thought_in(part: dict[str, Any]) -> str:
    """Anthropic's is a string, and Mistral's a list of text parts."""
    thought = part.get("thinking")
    pieces = thought if isinstance(thought, list) else [thought]
    texts = [piece.get("text") if isinstance(piece, dict) else piece for piece in pieces]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("has a thinking part with no text")
    return "".join(map(str, texts))
