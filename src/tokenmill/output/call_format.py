"""How a model writes tool calls, as data. The grammar and the parser are both made from it."""

import re
from dataclasses import dataclass

ID = "\0"
"""Stands in a spelling where the model writes a call's id or number."""
ID_PATTERN = "[A-Za-z0-9]{1,10}"
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True, slots=True)
class Notation:
    """Arguments that are no JSON object: `key_open KEY value_open VALUE value_close` for each."""

    key_open: str
    value_open: str
    value_close: str
    separator: str
    string_open: str
    """Takes the place of `value_open` before a string. Most notations make no difference."""
    quote: str = ""
    """Without one, a string is bare, and only the schema tells "7" from 7. With `"`, values are
    JSON. With any other, strings have no escapes, and the keys of objects no quotes."""
    has_python_strings: bool = False
    """Whether an argument may also be a string in single quotes."""
    has_cdata: bool = False
    """Whether a bare string may also stand in XML's CDATA section."""

    @property
    def has_bare_keys(self) -> bool:
        return self.quote not in ("", '"')


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls read `opener NAME infix ARGUMENTS separator NAME infix ARGUMENTS ... closer`.

    Each part has one spelling or more. The first is the one to write.
    """

    openers: tuple[str, ...]
    infixes: tuple[str, ...]
    separators: tuple[str, ...]
    """There are none where a turn holds one call at most."""
    closers: tuple[str, ...]
    notation: Notation | None = None
    """Unset where the arguments are a JSON object."""
    lead: str = ""
    """White space that the template puts before the opener."""
    is_indented: bool = False
    """Whether the arguments' JSON has line breaks."""

    @property
    def after_value(self) -> tuple[str, str]:
        """How the next key begins, and how the arguments end. Only these can follow a value."""
        assert self.notation
        return self.notation.separator + self.notation.key_open, first_mark(self.closers[0])

    @property
    def spellings(self) -> tuple[str, ...]:
        parts = (*self.openers, *self.infixes, *self.separators, *self.closers)
        if not (n := self.notation):
            return parts
        return (*parts, n.key_open, n.value_open, n.value_close, n.separator, n.quote)


def trigger_of(opener: str) -> str:
    """The start of an opener, from which on the output is calls."""
    opener = opener.lstrip()
    if not (tag := TAG.match(opener)):
        return opener.partition(ID)[0].removesuffix(' "')
    # gpt-oss's tags also begin its other messages. A call is known by its recipient.
    before, recipient, _ = opener.partition(" to=")
    return before + recipient if recipient else tag[0]


def counts_anywhere(trigger: str) -> bool:
    """A trigger that begins with a tag does. Any other counts only at the start of an answer."""
    return trigger.startswith("<") or bool(TAG.match(trigger))


def first_mark(text: str) -> str:
    """Up to the end of the first tag, or else of the first character that is no white space."""
    mark = re.match(rf"\s*({TAG.pattern}|\S)", text)
    return mark[0] if mark else ""


def common_start(one: str, other: str) -> tuple[str, str]:
    """What both begin with, as the part up to any tag in which they differ, and the rest."""
    pairs = enumerate(zip(one, other, strict=False))
    common = one[: next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))]
    whole = re.sub(r"(<[^<>]{0,40}|\[[A-Z_]*)\Z", "", common)
    return whole, common[len(whole) :]
