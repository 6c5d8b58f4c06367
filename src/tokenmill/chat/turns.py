"""Messages in a shape that the model's template prints whole, or at least does not refuse."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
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

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if part is not None)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def folded(template: ChatTemplate, turns: list[Turn]) -> list[Turn]:
    """What the template would skip or refuse joins a turn that it prints."""
    systems = [index for index, turn in enumerate(turns) if turn.role == "system"]
    if systems and not template.takes_system(is_before_user=turns[-1].role == "user"):
        turns = _systems_as_user_text(turns)
    elif systems not in ([], [0]) and not template.takes_later_system:
        num_first = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
        turns = _joined(turns[:num_first], ("system",)) + _systems_as_user_text(turns[num_first:])
    if template.demands_alternation:
        turns = _alternating(turns)
    for turn in turns:
        if turn.role == "assistant" and turn.parts in ([], [""]) and not turn.calls:
            turn.parts = [template.empty_answer]
    return turns


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Calls and results do not count as the assistant's answer."""
    result: list[Turn] = []
    for turn in _joined(turns, ("user", "assistant")):
        previous = result[-1].role if result else "system"
        if (previous, turn.role) == ("system", "assistant"):
            result.append(Turn("user", [""]))
        elif (previous, turn.role) == ("tool", "user"):
            result.append(Turn("assistant", []))
        result.append(turn)
    return result


def _systems_as_user_text(turns: Iterable[Turn]) -> list[Turn]:
    """Each joins the user's turn beside it, or else becomes one."""
    result: list[Turn] = []
    was_system = False
    for turn in turns:
        is_system = turn.role == "system"
        turn = replace(turn, role="user") if is_system else turn
        if (is_system or was_system) and result and result[-1].role == turn.role == "user":
            result[-1] = _join(result[-1], turn)
        else:
            result.append(turn)
        was_system = is_system
    return result


def _joined(turns: Iterable[Turn], roles: tuple[str, ...]) -> list[Turn]:
    result: list[Turn] = []
    for turn in turns:
        if result and result[-1].role == turn.role and turn.role in roles:
            result[-1] = _join(result[-1], turn)
        else:
            result.append(turn)
    return result


def _join(first: Turn, second: Turn) -> Turn:
    """A lone text becomes the first paragraph of the next turn's, after that turn's images."""
    before, after = first.parts, list(second.parts)
    at = next((index for index, part in enumerate(after) if part is not None), None)
    if before and before[-1] is not None and at is not None:
        after[at] = paragraphs(before[-1], after[at] or "")
        before = before[:-1]
    return replace(
        second,
        parts=before + after,
        reasoning=paragraphs(first.reasoning, second.reasoning),
        calls=first.calls + second.calls,
    )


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
