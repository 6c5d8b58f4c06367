"""Takes tool calls out of the text as it comes. A grammar has already held them to their format."""

import json
import re
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tokenmill.errors import Code, RequestError
from tokenmill.output.call_format import (
    ID,
    ID_PATTERN,
    CallFormat,
    Notation,
    counts_anywhere,
)
from tokenmill.output.delta import ToolCallDelta
from tokenmill.output.reasoning import Kind, Segment
from tokenmill.output.stops import StopScanner

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]
"""Yields whenever it needs more text."""

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates that print a value without a filter have taught their models these."""
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_SCALAR = r"-?\d[\d.eE+-]*(?=[^\d.eE+-])|true|false|null|True|False|None"
_PYTHON_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_CDATA = re.compile(r"<!\[CDATA\[(.*?)(?:]]>)?", re.DOTALL)
"""A string's `maxLength` may cut off the section's end."""
_SHORT = 256
"""Characters. Unread text that is longer is tried again only when it has doubled."""
MAX_LEAD = 8
"""Characters of white space before a call that has no tag."""


@dataclass(frozen=True, slots=True)
class CallOptions:
    format: CallFormat
    triggers: tuple[str, ...]
    """Texts from which on the output is calls."""
    is_only_at_start: bool = False
    """Else a trigger that begins with a tag counts anywhere."""
    types: Mapping[str, Mapping[str | None, frozenset[str]]] = field(default_factory=dict)
    """For each tool that may be called, and where strings are bare, its arguments' JSON types.

    None stands for undeclared arguments. Where there are several types, the strings of an enum are
    among them, as JSON.
    """
    may_repeat: bool = True


class CallSplitter:
    def __init__(self, options: CallOptions) -> None:
        self.has_started = False
        self._options = options
        anywhere = [
            t for t in options.triggers if counts_anywhere(t) and not options.is_only_at_start
        ]
        self._scanner = StopScanner(anywhere)
        self._start: str | None = ""
        """The answer so far, while it could still be the start of a call."""
        self._thinking: list[str] | None = []
        """The thinking so far, or None once the answer has begun."""
        self.parser = CallParser(options)

    def think(self, piece: str) -> None:
        if self._thinking is not None:
            self._thinking.append(piece)

    def feed(self, piece: str) -> list[Segment]:
        """Returns what is no call."""
        if piece.strip():
            self._thinking = None
        if self.has_started:
            self.parser.feed(piece)
            return []
        if self._start is not None:
            piece, self._start = self._start + piece, None
            text, triggers = piece.lstrip(), self._options.triggers
            lead = piece[: len(piece) - len(text)]
            if len(lead) <= MAX_LEAD and text.startswith(triggers):
                self.has_started = True
                self.parser.feed(text)
                return [(Kind.MARKUP, lead)]
            if len(lead) <= MAX_LEAD and any(trigger.startswith(text) for trigger in triggers):
                self._start = piece
                return []
        text = self._scanner.feed(piece)
        if self._scanner.has_stopped:
            self.has_started = True
            self.parser.feed(self._scanner.stop + self._scanner.rest)
        return [(Kind.ANSWER, text)]

    def flush(self) -> str:
        """What was held back."""
        held, self._start = self._start or "", None if self._start is None else ""
        return held + self._scanner.flush()

    def pass_marker(self, ends_thinking: bool) -> None:
        """A call with no tag may follow the thinking, but not a header that announces words."""
        self._start = "" if ends_thinking else None

    def finish(self, has_ended: bool) -> list[dict[str, Any]]:
        """The calls that are whole. `has_ended` says that the model itself ended its turn.

        Calls in the thinking are drafts, unless they are the last thing that the model says.
        """
        if has_ended and self._thinking:
            self.parser = _last_calls("".join(self._thinking), self._options) or self.parser
        self.parser.read()
        return self.parser.calls


class CallParser:
    """Turns calls in any format into names and pieces of JSON."""

    def __init__(self, options: CallOptions) -> None:
        self.calls: list[dict[str, Any]] = []
        """The calls that are whole. A limit may cut the last one short."""
        self._format, self._types = options.format, options.types
        self._text, self._position = "", 0
        self._fed: list[str] = []
        self._num_fed = 0
        self._grown: dict[int, tuple[str | None, list[str]]] = {}
        self._pieces: list[str] = []
        self._reader = self._read_calls()

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    def feed(self, piece: str) -> None:
        self._fed.append(piece)
        self._num_fed += len(piece)
        if len(self._text) - self._position <= max(_SHORT, self._num_fed):
            self.read()

    def read(self) -> None:
        self._text, self._position = self.unread + "".join(self._fed), 0
        self._fed, self._num_fed = [], 0
        next(self._reader, None)

    def take_deltas(self) -> list[ToolCallDelta]:
        """A delta for each call that has grown since the last time."""
        grown, self._grown = self._grown, {}
        return [ToolCallDelta(i, name, "".join(pieces)) for i, (name, pieces) in grown.items()]

    def _emit(self, piece: str, name: str | None = None) -> None:
        if piece or name:
            self._pieces.append(piece)
            self._grown.setdefault(len(self.calls), (name, []))[1].append(piece)

    def _match(self, pattern: str) -> _Reading[re.Match[str]]:
        compiled = re.compile(pattern, re.DOTALL)
        while not (match := compiled.match(self._text, self._position)):
            yield
        self._position = match.end()
        return match

    def _read_calls(self) -> _Reading[None]:
        form = self._format
        before = _any_of(opener.lstrip() for opener in form.openers)
        # A name that nothing closes ends at the first character that no name has.
        infix = r"(?=[^\w.:-])" if form.infixes == ("",) else _any_of(form.infixes)
        while True:
            name = (yield from self._match(rf"{before}([\w.:-]+?){infix}"))[1]
            self._pieces = []
            self._emit("", name)
            yield from self._arguments(name, form.notation) if form.notation else self._value()
            self.calls.append({"name": name, "arguments": parse_arguments("".join(self._pieces))})
            before = _any_of(form.separators)

    def _arguments(self, name: str, notation: Notation) -> _Reading[None]:
        types = self._types.get(name, {})
        end = re.escape(self._format.after_value[1])
        key = re.escape(notation.key_open) + _key(notation)
        separator = comma = ""
        self._emit("{")
        while (match := (yield from self._match(f"(?={end})|{separator}{key}")))[1] is not None:
            self._emit(f"{comma}{_json(match[1])}: ")
            separator, comma = re.escape(notation.separator), ", "
            kinds = types.get(match[1], types.get(None, frozenset()))
            if notation.string_open != notation.value_open:
                kinds = frozenset(["string"] if match[2] == notation.string_open else [])
            if "string" in kinds and not notation.quote:
                yield from self._bare_value(notation, kinds)
            else:
                yield from self._value()
                yield from self._match(re.escape(notation.value_close))
        self._emit("}")

    def _bare_value(self, notation: Notation, types: Set[str]) -> _Reading[None]:
        closing = notation.value_close
        # A model may leave out the line break before the closing tag.
        closings = _any_of([closing, closing.lstrip()])
        end = f"{closings}(?={_any_of(self._format.after_value)})"
        ends = [
            c + after for c in (closing, closing.lstrip()) for after in self._format.after_value
        ]
        if types == {"string"} and not notation.has_cdata:
            yield from self._string(ends, end)
        else:
            pieces: list[str] = []
            yield from self._until(ends, end, pieces.append)
            text = "".join(pieces)
            section = _CDATA.fullmatch(text) if notation.has_cdata else None
            self._emit(_json(section[1]) if section else _typed(text, types))

    def _string(self, ends: list[str], end: str) -> _Reading[None]:
        self._emit('"')
        yield from self._until(ends, end, lambda piece: self._emit(_json(piece)[1:-1]))
        self._emit('"')

    def _until(self, ends: list[str], end: str, take: Callable[[str], None]) -> _Reading[None]:
        """Takes the text before any of `ends`, and skips as much of that as `end` matches."""
        pattern = re.compile(end)
        while not (found := pattern.search(self._text, self._position)):
            take(safe := StopScanner(ends).feed(self.unread))
            self._position += len(safe)
            yield
        take(self._text[self._position : found.start()])
        self._position = found.end()

    def _value(self) -> _Reading[None]:
        """A value that shows where it ends: JSON, or JSON with other quotes and bare keys."""
        notation = self._format.notation
        bare = notation if notation and notation.has_bare_keys else None
        quote = bare.quote if bare else '"'
        token = rf"{re.escape(quote)}|{_SCALAR}|[][{{}},: ']|\n *"
        brackets: list[str] = []
        while True:
            text = (yield from self._match(token))[0]
            if text == quote:
                yield from self._string([quote], re.escape(quote)) if bare else self._json_string()
            elif text == "'":
                yield from self._python_string()
            else:
                self._emit(_PYTHON_WORDS.get(text, text))
            if text in ("[", "{"):
                brackets.append(text)
            elif text in ("]", "}"):
                brackets.pop()
            if not brackets:
                return
            if bare and brackets[-1] == "{" and text in ("{", ","):
                key = (yield from self._match(rf"(?=\}})|{_key(bare)}"))[1]
                self._emit("" if key is None else f"{_json(key)}:")

    def _json_string(self) -> _Reading[None]:
        self._emit('"')
        while (text := (yield from self._match(r'"|(?:[^"\\]+|\\.)+'))[0]) != '"':
            self._emit(text)
        self._emit('"')

    def _python_string(self) -> _Reading[None]:
        """As in Python, a backslash that escapes nothing is text."""
        self._emit('"')
        while (match := (yield from self._match(r"'(?=[,)])|([^'\\]+|'(?=.))|\\(.)"))).lastindex:
            self._emit(_json(match[1] or _PYTHON_ESCAPES.get(match[2], match[0]))[1:-1])
        self._emit('"')


def _last_calls(thinking: str, options: CallOptions) -> CallParser | None:
    """A parser that has read the calls at the very end of `thinking`. No grammar has held them."""
    form = options.format
    opener, text = form.openers[0].partition(ID)[0], thinking.rstrip()
    if not counts_anywhere(opener) or (start := text.rfind(opener)) < 0:
        return None
    while options.may_repeat and text.endswith(form.separators, 0, start + len(opener)):
        if (earlier := text.rfind(opener, 0, start)) < 0:
            break
        start = earlier
    parser = CallParser(options)
    with suppress(ValueError, IndexError, RequestError):
        parser.feed(text[start:])
        names = {call["name"] for call in parser.calls}
        is_closed = re.fullmatch(_any_of(closer.rstrip() for closer in form.closers), parser.unread)
        is_one_turn = options.may_repeat or len(parser.calls) == 1
        if is_closed and is_one_turn and names and names <= options.types.keys():
            return parser
    return None


def _any_of(spellings: Iterable[str]) -> str:
    patterns = (ID_PATTERN.join(map(re.escape, text.split(ID))) for text in spellings)
    return f"(?:{'|'.join(patterns) or '(?!)'})"


def _key(notation: Notation) -> str:
    """A key and what follows it. Where that is one character, a key may hold it too."""
    opens = _any_of([notation.string_open, notation.value_open])
    python = "'" if notation.has_python_strings else ""
    value = rf"(?={re.escape(notation.quote)}|[\[{{{python}]|{_SCALAR})" if notation.quote else ""
    return f"(.*?)({opens}){value}"


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _typed(text: str, types: Set[str]) -> str:
    """The JSON for a bare value, which is a string unless it reads as another of its types."""
    spelled = _PYTHON_WORDS.get(text, text)
    try:
        value = json.loads(spelled, parse_constant=int)  # NaN is no JSON, and no int either.
    except (ValueError, RecursionError):
        return _json(text)
    kind = "null" if value is None else _JSON_TYPES.get(type(value))
    fits = kind in types or (kind == "integer" and "number" in types)
    is_string = not fits or text != text.strip() or json.dumps(text) in types
    return _json(text) if is_string else spelled


def parse_arguments(arguments: str) -> Any:
    try:
        return json.loads(arguments, parse_float=_finite_float, parse_int=_integer)
    except RecursionError:
        raise RequestError(
            Code.SCHEMA_VIOLATION,
            "The model's call is nested too deeply to be read. Give each parameter a type.",
        ) from None


def _finite_float(text: str) -> float:
    """1e999 is valid JSON, but the infinity that it parses to is not."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _integer(text: str) -> float:
    """Python refuses to read or print thousands of digits."""
    return int(text) if len(text) < sys.int_info.default_max_str_digits else _finite_float(text)
