"""Tools, earlier calls and their results, as the model's template takes them or else in words."""

import hashlib
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any

from pydantic_core import from_json

from tokenmill.chat.template import JsonObject, to_json
from tokenmill.chat.tool_format import PLAIN_CALLS, ToolFormat, call_id, named_id
from tokenmill.chat.turns import Call, Turn
from tokenmill.output.call_format import ID, CallFormat

_AFTER_RESULTS = "If this is enough, answer in words."
"""A model that was trained on calls, but not on results, would otherwise call again."""
_STAND_IN = f"k{secrets.token_hex(12)}"
_PRINTED_STAND_IN = re.compile(rf'\{{\s*"{_STAND_IN}":\s*(\d+)\s*\}}')


def describe_tools(definitions: Sequence[JsonObject], form: CallFormat) -> str:
    example = Call("", "the function's name", {"parameter": "value"})
    return "\n".join(
        [
            "You can call these functions:",
            *(to_json(definition["function"]) for definition in definitions),
            "To call one, reply in this form:",
            _written([example], form),
            "If no function helps, answer in words.",
        ]
    )


@dataclass(frozen=True, slots=True)
class ToolTurns:
    form: ToolFormat
    has_tools: bool
    quote: Callable[[str], str]
    """Quotes the text that we add."""

    def for_template(self, turns: list[Turn]) -> list[Turn]:
        if not self.form.prints_calls:
            turns = self.calls_in_words(turns)
        elif not self.form.calls.separators:
            turns = _one_call_each(turns)
        return turns if self.form.prints_results else self.results_in_words(turns)

    def calls_in_words(self, turns: list[Turn]) -> list[Turn]:
        # Only a template can write its own notation.
        is_templates = self.form.calls.notation and self.form.prints_calls
        form = PLAIN_CALLS if is_templates else self.form.calls

        def in_words(turn: Turn) -> Turn:
            text = "\n".join(filter(None, [turn.text, self.quote(_written(turn.calls, form))]))
            return replace(turn, parts=[*_images([turn]), text], calls=[])

        return [in_words(turn) if turn.calls else turn for turn in turns]

    def stray_results_in_words(self, turns: list[Turn]) -> list[Turn]:
        """Puts in words only the results that do not follow a call."""
        return self.results_in_words(turns, only_stray=True)

    def results_in_words(self, turns: list[Turn], only_stray: bool = False) -> list[Turn]:
        rewritten: list[Turn] = []
        for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
            if not are_results or (only_stray and rewritten and rewritten[-1].calls):
                rewritten += run
                continue
            results, quote = list(run), self.quote
            lines = [
                quote("<tool_response>\n") + r.text + quote("\n</tool_response>") for r in results
            ]
            text = "\n".join([*lines, _AFTER_RESULTS] if self.has_tools else lines)
            rewritten.append(Turn("user", [*_images(results), text]))
        return rewritten


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """Llama 3's template refuses a second call in a turn, and gpt-oss's drops it."""
    split: list[Turn] = []
    waiting: list[Call] = []
    opening = Turn("assistant", [])

    def add(calls: list[Call]) -> None:
        """The first one gets the turn's words and thinking."""
        nonlocal opening
        for call in calls:
            waiting.remove(call)
            split.append(replace(opening, calls=[call]))
            opening = Turn("assistant", [])

    for turn in turns:
        if turn.role == "tool":
            add([*(call for call in waiting if call.id == turn.call_id), *waiting][:1])
        else:
            add(list(waiting))
        if len(turn.calls) > 1:
            opening, waiting = turn, list(turn.calls)
        else:
            split.append(turn)
    add(list(waiting))
    return split


def _images(turns: list[Turn]) -> list[str | None]:
    return [None for turn in turns for part in turn.parts if part is None]


def _written(calls: Sequence[Call], form: CallFormat) -> str:
    def arguments(given: dict[str, Any] | str) -> str:
        if isinstance(given, str):
            return given
        if not (notation := form.notation):
            return to_json(given)
        pairs = (key + notation.value_open + to_json(value) for key, value in given.items())
        return notation.separator.join(pairs)

    bodies = (call.name + form.infixes[0] + arguments(call.arguments) for call in calls)
    text = form.openers[0] + "".join(form.separators[:1]).join(bodies) + form.closers[0]
    return text.replace(ID, "0") if ID in "".join(form.spellings) else text


class CallFields:
    """A turn's calls and ids as a template reads them. One serves one rendering."""

    def __init__(self, form: ToolFormat) -> None:
        self._format = form
        self._texts: list[str] = []
        self._numbers = count()
        self._named_ids: dict[str, str] = {}

    def of(self, turn: Turn) -> JsonObject:
        calls = [
            {
                "id": self._new_id(call),
                "type": "function",
                "function": {"name": call.name, "arguments": self._arguments(call.arguments)},
            }
            for call in turn.calls
        ]
        return {"tool_call_id": turn.call_id and self._id(turn.call_id), "tool_calls": calls}

    def fill(self, rendered: str) -> str:
        """Puts back the arguments that are no JSON, as they were said."""
        if not self._texts:
            return rendered
        return _PRINTED_STAND_IN.sub(lambda match: self._texts[int(match[1])], rendered)

    def _new_id(self, call: Call) -> str:
        if self._format.needs_named_ids:
            self._named_ids[call.id] = named_id(call.name, next(self._numbers))
        return self._id(call.id)

    def _id(self, given: str) -> str:
        if given in self._named_ids:
            return self._named_ids[given]
        is_short = len(given) == len(call_id(0)) and given.isalnum()
        if is_short or not self._format.needs_short_ids:
            return given
        return hashlib.sha256(given.encode()).hexdigest()[: len(call_id(0))]

    def _arguments(self, arguments: dict[str, Any] | str) -> Any:
        if self._format.takes_arguments_as_text:
            return arguments if isinstance(arguments, str) else to_json(arguments)
        if not isinstance(arguments, str):
            return arguments
        if not self._format.calls.notation:
            self._texts.append(arguments)
            return {_STAND_IN: len(self._texts) - 1}
        return {"arguments": arguments}


def readable_part(arguments: str) -> dict[str, Any] | str:
    """What a model had said in its own notation, before the JSON made of it was cut short."""
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments, allow_partial="trailing-strings"), dict):
            return parsed
    return arguments
