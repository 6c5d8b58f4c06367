"""A conversation's turns, between the caller's messages and what a template reads."""

from dataclasses import dataclass, field
from typing import Any

from tokenmill.chat.template import ChatTemplate, JsonObject


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any] | str
    """Text only where it is no JSON object."""


@dataclass(slots=True)
class Turn:
    """The caller's text in it is quoted, so control tokens that we add are real."""

    role: str
    parts: list[str | None]
    """None stands for an image."""
    has_parts: bool = False
    reasoning: str = ""
    name: str | None = None
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    source: str = "messages"
    """The input that it came in, for errors."""

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if part is not None)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def content_of(template: ChatTemplate, turn: Turn, image_spelling: str) -> str | list[JsonObject]:
    thinks_in_parts = turn.reasoning and template.takes_thinking_parts
    wants_parts = turn.has_parts or None in turn.parts or not template.takes_strings
    if not thinks_in_parts and not (wants_parts and template.takes_parts):
        return "\n".join(image_spelling if part is None else part for part in turn.parts)
    thinking = [{"type": "thinking", "thinking": turn.reasoning}] if thinks_in_parts else []
    return thinking + [
        {"type": "image"} if part is None else {"type": "text", "text": part}
        for part in turn.parts or [""]
    ]
