"""A grammar under construction, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tokenmill.grammar.dialects import Schema, UnenforceableError, caller_s_path, standard_schema
from tokenmill.grammar.schema import Omit, Prepared
from tokenmill.output.call_format import ID, ID_PATTERN

ANY_TEXT = "/(?s:.*)/"

_MAX_CHARACTERS = 16_000_000
"""Each argument's schema gets a copy of the definitions that it refers to."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def spelled(spellings: Iterable[str]) -> str:
    """Any one of a call format's spellings."""
    return either(f" /{ID_PATTERN}/ ".join(map(literal, text.split(ID))) for text in spellings)


def either(alternatives: Iterable[str]) -> str:
    """An empty alternative makes the whole optional."""
    distinct = dict.fromkeys(alternative.strip() for alternative in alternatives)
    body = " | ".join(filter(None, distinct))
    return body and f"({body}){'?' if '' in distinct else ''}"


@dataclass(frozen=True, slots=True)
class Subject:
    """A schema that the answer, or one tool's arguments, have to fit.

    It is kept as JSON text. The collector stops every thread while it walks what requests hold.
    """

    place: str
    """The schema's name in errors."""
    given: str
    standard: bytes
    prepared: str
    paths: dict[str, tuple[str, ...]]
    omitted: tuple[str, ...]
    impossible: tuple[str, ...]
    """These three are `Prepared`'s `paths`, `unenforced` and `impossible`."""
    left_out: set[str] = field(default_factory=set)
    """Keywords of the prepared schema that the rules cannot always follow."""

    @property
    def unenforced(self) -> list[str]:
        paths = (self.paths.get(keyword, ["#"]) for keyword in sorted(self.left_out))
        return list(dict.fromkeys(chain(self.omitted, *paths)))

    def path_to(self, steps: list[str | int]) -> str:
        """Where the caller wrote what `steps` lead to in the standard schema."""
        return caller_s_path(standard_schema(json.loads(self.given)), steps)


class Rules:
    """llguidance's lexer is greedy and never goes back. So where one way on begins with the text
    of another and more, each must be a single terminal up to the place where they differ."""

    def __init__(self, omit: Omit) -> None:
        self.subjects: dict[str, Subject] = {}
        """The schemas so far: by the tool's name, and under "" the answer's."""
        self.unenforced: set[str] = set()
        """The keywords of the latest subject that the rules leave out."""
        self._omit = omit
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._schemas: list[dict[str, Any]] = []
        self._num_names = self._num_characters = 0

    def begin_subject(self, name: str, place: str, schema: Schema) -> Schema:
        """Gives as much of a caller's schema as llguidance can enforce."""
        standard = standard_schema(schema)
        prepared = Prepared(standard, self._omit)
        subject = Subject(
            place,
            json.dumps(schema),
            json.dumps(standard).encode(),
            json.dumps(prepared.schema),
            {keyword: tuple(paths) for keyword, paths in prepared.paths.items()},
            tuple(prepared.unenforced),
            tuple(prepared.impossible),
        )
        self.subjects[name], self.unenforced = subject, subject.left_out
        return prepared.schema

    def new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def force_no_tokens(self) -> None:
        """Where the grammar leaves one text, the model still picks the tokens that spell it."""
        self._lines.append('%llguidance {"no_forcing": true}')

    def define(self, head: str, body: str) -> None:
        self._count(body)
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def lazy(self, body: str) -> str:
        """Ends as soon as it matches, and then rules out every other way on."""
        return self._named("lazy", body)

    def terminal(self, body: str) -> str:
        return self._named("terminal", body) if body.strip() else ""

    def json(self, schema: dict[str, Any]) -> str:
        """A grammar of its own, so that its `$ref`s keep their root."""
        key = ("json", json.dumps(schema))
        if key not in self._names:
            self._count(key[1])
            self._names[key] = self.new_name()
            self._schemas.append({"name": self._names[key], "json_schema": schema})
        return f"@{self._names[key]}"

    def grammars(self, start: str) -> list[dict[str, Any]]:
        if start == "(@r1)":
            return self._schemas
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._schemas]

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self.new_name().upper() if kind == "terminal" else self.new_name()
            self._names[kind, body] = name
            self.define(f"{name}[lazy]" if kind == "lazy" else name, body)
        return self._names[kind, body]

    def _count(self, text: str) -> None:
        self._num_characters += len(text)
        if self._num_characters > _MAX_CHARACTERS:
            raise UnenforceableError(f"its grammar has more than {_MAX_CHARACTERS} characters")
