"""The rules for one tool's arguments, in any order and in the model's own notation.

llguidance compiles whatever is written as JSON. Only the rest is spelled out here.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from tokenmill.grammar.branches import SchemaReader
from tokenmill.grammar.dialects import Schema, UnenforceableError
from tokenmill.grammar.lark import ANY_TEXT, Rules, either, literal
from tokenmill.output.call_format import CallFormat, Notation, first_mark

_MAX_TRACKED = 64
"""A rule's parameter has a bit for each key that has been written."""
_JSON_KEY = r'/"[^"\\\x00-\x1f]*"/'
_BARE_KEY = r'/[^"\\\x00-\x1f<>=:,(){}\[\]]+/'
_PYTHON_STRING = r"/(?s:([^'\\]|\\.|'+[^',)\\])*'*)/"
"""A string's text. Templates escape nothing, so a quote ends it only before `,` or `)`."""
_NO_ESCAPES = r"/[^\\]*/"
_BREAK = "( ?|\\n {0,64})"
_INDENTED = {"whitespace_flexible": True, "whitespace_pattern": "\\n {0,64}"}
_PYTHON_WORDS: dict[str, dict[bool | None, str]] = {
    "boolean": {True: "True", False: "False"},
    "null": {None: "None"},
}

_LEFT_OUT = {
    "array": ("allOf", "enum", "prefixItems"),
    "object": ("allOf", "enum", "patternProperties", "minProperties", "maxProperties"),
}
"""By type, the keywords that only llguidance's own JSON could enforce."""

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_DAY})"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class ArgumentRules:
    def __init__(self, rules: Rules, schema: Schema, form: CallFormat) -> None:
        if form.is_indented:
            schema = schema | {"x-guidance": schema["x-guidance"] | _INDENTED}
        self._rules, self._schema, self._format, self._notation = rules, schema, form, form.notation
        self._reader = SchemaReader(schema)
        self._nested: dict[str, str] = {}

    def build(self) -> str:
        try:
            return self._in_notation(self._notation) if self._notation else self._as_json()
        except (UnenforceableError, TypeError, AttributeError, ValueError) as error:
            if not self._notation:  # llguidance may do better, or else says what is wrong.
                return self._rules.json(self._schema)
            if isinstance(error, UnenforceableError):
                raise
            raise UnenforceableError("a keyword has a value of the wrong type") from None

    def types(self) -> dict[str | None, frozenset[str]]:
        """What the parser needs to tell a bare string from another value."""
        types: dict[str | None, frozenset[str]] = {}
        for branch in self._reader.branches(self._schema):
            for key, node in (_declared(branch) | {None: _undeclared(branch)}).items():
                options = self._reader.branches(node)
                kinds = {option["type"] for option in options}
                if len(kinds) > 1:
                    values = (value for option in options for value in option.get("enum", ()))
                    kinds |= {json.dumps(value) for value in values if isinstance(value, str)}
                types[key] = types.get(key, frozenset()) | kinds
        return types

    def _as_json(self) -> str:
        branch, *others = self._reader.branches(self._schema)
        is_plain = branch.keys().isdisjoint(_LEFT_OUT["object"])
        if others or not is_plain or not 1 < len(_declared(branch)) <= _MAX_TRACKED:
            return self._rules.json(self._schema)
        members = self._members(
            branch,
            lambda key: literal(json.dumps(key, ensure_ascii=False)),
            _JSON_KEY,
            lambda node: f"/: ?/ {self._json(node)}",
            f"/,{_BREAK}/" if self._format.is_indented else "/, ?/",
        )
        if self._format.is_indented:
            return self._rules.rule(rf"/\{{{_BREAK}/ {members} /{_BREAK}\}}/")
        return self._rules.rule(f'"{{" {members} "}}"')

    def _in_notation(self, notation: Notation) -> str:
        branches = self._reader.branches(self._schema)
        return _some([self._object(branch, notation) for branch in branches])

    def _object(self, branch: Schema, notation: Notation) -> str:
        self._leave_out(branch)
        # A separator alone could be more of a bare string, so it takes the key's opening with it.
        lead, key_open = (notation.key_open, "") if notation.separator else ("", notation.key_open)
        return self._members(
            branch,
            lambda key: literal(key_open + key),
            f"{literal(key_open)} {_BARE_KEY}",
            lambda node: self._value(node, notation),
            literal(notation.separator + lead),
            literal(lead),
        )

    def _members(
        self,
        branch: Schema,
        spell_key: Callable[[str], str],
        any_key: str,
        value: Callable[[Any], str],
        separator: str,
        lead: str = "",
    ) -> str:
        """Each declared key at most once, and every required one. `lead` is before the first."""
        rules, declared = self._rules, _declared(branch)
        required = set(branch.get("required", ()))
        possible = [key for key in declared if self._reader.branches(declared[key])]
        if not required <= set(possible):
            raise UnenforceableError("no value can satisfy a required key")
        if len(required) > _MAX_TRACKED:
            rules.unenforced.add("required")
        member, rest = rules.new_name(), rules.new_name()
        tracked, repeatable = [], []
        for bit, key in enumerate(sorted(possible, key=lambda key: key not in required)):
            pair = f"{spell_key(key)} {value(declared[key])}"
            if bit < _MAX_TRACKED:
                tracked.append(f"{pair} {rest}::set_bit({bit}) %if bit_clear({bit})")
            else:
                repeatable.append(f"{pair} {rest}::_")
        if self._reader.branches(free := _undeclared(branch)):
            others = f" & ~{either(map(spell_key, declared))}" if declared else ""
            repeatable.append(f"{rules.terminal(f'({any_key}){others}')} {value(free)} {rest}::_")
        if not tracked:
            pair = repeatable[0].removesuffix(f" {rest}::_") if repeatable else ""
            return pair and f"({lead} {rules.rule(pair)} ({separator} {rules.rule(pair)})*)?"
        is_whole = f" %if is_ones([0:{min(len(required), _MAX_TRACKED)}])" if required else ""
        has_more = "" if repeatable else f" %if not(is_ones([0:{len(tracked)}]))"
        rules.define(f"{member}::_", "\n | ".join(tracked + repeatable))
        rules.define(f"{rest}::_", f'""{is_whole}\n | {separator} {member}::_{has_more}')
        return rules.rule(f"{lead} {member}::0") + ("" if required else "?")

    def _value(self, node: Any, notation: Notation) -> str:
        """The rule for a value, with what stands before and after it."""
        opening, closing = literal(notation.value_open), literal(notation.value_close)
        if notation.has_bare_keys:
            return f"{opening} {self._quoted(node, notation)} {closing}"
        branches = self._reader.branches(node)
        strings = [] if notation.quote else [b for b in branches if b["type"] == "string"]
        ways = [f"{literal(notation.string_open)} {self._bare(b, notation)}" for b in strings]
        if notation.has_python_strings:
            quoted = (self._python_string(b) for b in branches if b["type"] == "string")
            ways += [f"{opening} {string}" for string in quoted]
        if others := [branch for branch in branches if branch not in strings]:
            kinds = sorted({branch["type"] for branch in others})
            written = self._json({"allOf": [node, {"type": kinds}]} if strings else node)
            ways.append(f"{opening} {either([written, *_python_words(others)])} {closing}")
        return self._rules.rule(_some(ways))

    def _quoted(self, node: Any, notation: Notation) -> str:
        """A value in a notation with its own quotes. It may hold itself."""
        if (key := json.dumps(node)) not in self._nested:
            name = self._nested[key] = self._rules.new_name()
            branches = self._reader.branches(node)
            ways = [self._quoted_branch(branch, notation) for branch in branches]
            self._rules.define(name, _some([*ways, *_python_words(branches)]))
        return self._nested[key]

    def _quoted_branch(self, branch: Schema, notation: Notation) -> str:
        if branch["type"] == "string":
            return f"{literal(notation.quote)} {self._string(branch, notation.quote)}"
        if branch["type"] == "object":
            return f'"{{" {self._object(branch, notation)} "}}"'
        self._leave_out(branch)
        if branch["type"] != "array":
            return self._json({key: item for key, item in branch.items() if key != "allOf"})
        items = True if "prefixItems" in branch else branch.get("items", True)
        least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
        if most == 0 or not self._reader.branches(items):
            return '"[" "]"'
        item = self._quoted(items, notation)
        counts = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f"({literal(notation.separator)} {item}){{{counts}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _bare(self, branch: Schema, notation: Notation) -> str:
        """A string with no quotes, and its closing tag, which it may also hold as text.

        After that tag, the string goes on unless the next key or the end of the call follows. But
        a model that then writes another tag most likely means a key that it may not use, and has
        to be steered. So another tag is allowed only in a string that is plainly markup.
        """
        rules, mark = self._rules, first_mark(notation.value_close)
        if self._limits(branch) or mark != notation.value_close:
            return (
                f"{self._string(branch, mark)} {literal(notation.value_close.removeprefix(mark))}"
            )
        tag = mark.lstrip()
        piece = f"({ANY_TEXT} {literal(tag)})"
        is_markup = f"({ANY_TEXT} {literal(tag.replace('/', '').removesuffix('>'))} {ANY_TEXT})"
        if mark != tag:
            is_markup = f"({is_markup} | ~({ANY_TEXT} {literal(mark)}))"
        follower = either(map(literal, self._format.after_value))
        text = rules.lazy(rf"({piece} & ~(/\s*</ {ANY_TEXT})) | /\s*/ {literal(tag)}")
        markup = rules.lazy(f"{piece} & ~({follower} {ANY_TEXT})")
        opens_markup = rules.lazy(f"{piece} & {is_markup}")
        return rules.rule(f"{rules.lazy(piece)} {text}* | {opens_markup} {markup}+")

    def _python_string(self, branch: Schema) -> str:
        limits = self._limits(branch)
        body = " & ".join([_PYTHON_STRING, *limits, *([_NO_ESCAPES] if limits else [])])
        return self._rules.terminal(f""""'" ({body}) "'" """)

    def _string(self, branch: Schema, end: str) -> str:
        """A string with no escapes, and the text that ends it."""
        through_end = f"{ANY_TEXT} {literal(end.lstrip())}"
        if not (limits := self._limits(branch)):
            return self._rules.lazy(through_end)
        body = " & ".join([*limits, f"~({through_end} {ANY_TEXT})"])
        return self._rules.terminal(f"({body}) {literal(end)}")

    def _limits(self, branch: Schema) -> list[str]:
        """The expressions that a string's text has to match."""
        self._leave_out(branch)
        limits = [either(map(literal, branch["enum"])) or '""'] if "enum" in branch else []
        if "minLength" in branch or "maxLength" in branch:
            most = int(branch["maxLength"]) if "maxLength" in branch else ""
            limits.append(f"/(?s:.{{{int(branch.get('minLength', 0))},{most}}})/")
        for keyword, regex_of in (("format", _FORMATS.get), ("pattern", _whole_match)):
            if keyword in branch and (regex := regex_of(branch[keyword])):
                limits.append(f"/{regex}/")
            elif keyword in branch:
                self._rules.unenforced.add(keyword)
        return limits

    def _json(self, node: Any) -> str:
        return self._rules.json(self._reader.standalone(node))

    def _leave_out(self, branch: Schema) -> None:
        self._rules.unenforced.update(branch.keys() & _LEFT_OUT.get(branch["type"], ("allOf",)))


def _declared(branch: Schema) -> dict[str, Any]:
    properties: dict[str, Any] = branch.get("properties", {})
    missing = (key for key in branch.get("required", ()) if key not in properties)
    return properties | dict.fromkeys(missing, _undeclared(branch))


def _undeclared(branch: Schema) -> Any:
    return "patternProperties" in branch or branch.get("additionalProperties", True)


def _some(ways: list[str]) -> str:
    if not ways:
        raise UnenforceableError("no text can satisfy it")
    return either(ways)


def _python_words(branches: list[Schema]) -> list[str]:
    return [
        literal(word)
        for branch in branches
        for value, word in _PYTHON_WORDS.get(branch["type"], {}).items()
        if value in branch.get("enum", [value])
    ]


def _whole_match(pattern: str) -> str | None:
    """A schema's pattern may match anywhere. None where an anchor is not at an end of the whole."""
    outline = re.sub(r"\\.|\[(\\.|[^]\\])*\]", "x", pattern)
    starts, ends = outline.startswith("^"), outline.endswith("$")
    if {"^", "$"} & set(outline[starts : len(outline) - ends]):
        return None
    depth = 0
    for character in outline:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "|" and not depth and (starts or ends):
            return None
    from llguidance import regex_to_lark  # Set-up does not wait for it.

    body = regex_to_lark(pattern[starts : len(pattern) - ends], "dw")
    return f"{'' if starts else '(?s:.*)'}({body}){'' if ends else '(?s:.*)'}"
