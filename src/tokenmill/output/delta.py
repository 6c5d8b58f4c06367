"""What some new tokens add to an answer."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    index: int
    """Which of the answer's calls this is a part of."""
    name: str | None
    """The name comes whole, and in a call's first delta alone."""
    arguments: str
    """A whole call's pieces join to a JSON object."""


@dataclass(slots=True)
class Delta:
    """Every string is made of whole characters."""

    text: str = ""
    """The plain output, in which a model's thinking stays unless a constraint holds."""
    content: str = ""
    """The answer alone."""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    """An entry for every new token."""
    content_logprobs: list[tuple[dict[str, Any], bytes]] = field(default_factory=list)
    """The entries of the content's tokens, each with its bytes there. They may follow the text."""
    finish_reason: str | None = None
    """Set in an answer's last delta."""
    stop: str | None = None
    """The stop sequence, or the stop token's spelling, that ended the answer."""
    is_cut: bool = False
    """Whether a limit or a stop ended the answer before its constraint or a call was complete."""
