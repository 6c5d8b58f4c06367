"""A schema's regular expressions, written for JavaScript or Python, in Rust's syntax.

Whatever Rust reads already keeps its meaning.
"""

import re

_ESCAPE = (
    r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[pPux]\{[^{}]{1,60}\}|u\w{4}|x\w\w"
    r"|k<\w{1,60}>|c[A-Za-z]|0[0-7]{0,2}|.)"
)
# Rust nests classes, and takes a `]` at the start of one as a member.
_NESTED_CLASS = r"\[\^?+\]?+(?:\\.|[^][\\]|\[(?:\\.|[^][\\])++\])*+\]"
_PIECE = re.compile(
    rf"(?P<escape>{_ESCAPE})|(?P<empty>\[\^?\](?![^][]*+\]))"
    rf"|(?P<set>{_NESTED_CLASS}|\[(?:\\.|[^]\\])*+(?:\]|\\?\Z))"
    r"|(?P<count>\{ *(?:\d+ *(?:, *\d* *)?|,\d+)\}|[*+?])"
    r"|(?P<look>\(\?<?[=!])|\(\?P=\w+\)|\(\?>|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>|\(\?P=\w+\)")
_SURROGATE = re.compile(r"\\u([dD][89a-fA-F][0-9a-fA-F]{2})")
_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
_KNOWN_LETTERS = "aftnrvsSpPU"


def exact_pattern(pattern: str) -> str:
    """The pattern with its whole meaning, for an engine that backtracks."""
    return "".join(text for _, text in _pieces(pattern))


def regular_pattern(pattern: str) -> str:
    """The pattern without look-around, word boundaries and back-references. It may match more."""
    kept, depth, was_dropped = [], 0, False
    for kind, text in _pieces(pattern):
        if depth or kind == "look":
            depth += (kind == "look" or text in ("(", "(?>")) - (text == ")")
            was_dropped = True
        elif text in (r"\b", r"\B"):
            was_dropped = True
        elif not (was_dropped and kind == "count"):
            is_reference = _BACK_REFERENCE.fullmatch(text)
            kept.append("(?s:.*)" if is_reference else "(?:" if text == "(?>" else text)
            was_dropped = False
    return "".join(kept)


def _pieces(pattern: str) -> list[tuple[str | None, str]]:
    pieces = []
    for match in _PIECE.finditer(pattern):
        kind, text = match.lastgroup, match[0]
        if kind == "empty":
            text = r"[\s\S]" if "^" in text else r"[^\s\S]"
        elif kind == "set":
            text = _class(text)
        elif kind == "count":
            text = text.replace("{,", "{0,").replace(" ", "")
        elif text in ("{", "}", "]"):
            text = "\\" + text
        elif kind == "escape" and text not in (r"\b", r"\B") and not _BACK_REFERENCE.match(text):
            text = _ANCHORS.get(text) or _escape(text)
        pieces.append((kind, text))
    return pieces


def _class(text: str) -> str:
    is_nested = re.fullmatch(_NESTED_CLASS, text, re.DOTALL)
    members = _IN_CLASS.findall(text[1:])
    spelled = ["["]
    for member, after in zip(members, [*members[1:], ""], strict=False):
        if member == "[" and not is_nested:
            member = r"\["
        elif member == r"\b":
            member = r"\x08"
        elif member == "-" and {spelled[-1], after} & {r"\s", r"\S", *_CLASSES}:
            member = r"\-"
        elif member.startswith("\\"):
            member = _escape(member)
        spelled.append(member)
    return "".join(spelled)


def _escape(text: str) -> str:
    letter = text[1:2]
    if halves := [int(half, 16) for half in _SURROGATE.findall(text)]:
        if len(halves) == 1:  # No text holds one, but it may be the end of a range.
            return r"\uD7FF" if halves[0] < 0xDC00 else r"\uE000"
        return chr(0x10000 + (halves[0] - 0xD800 << 10) + halves[1] - 0xDC00)
    if letter == "0":
        return f"\\x{int(text[1:], 8):02x}"
    if letter == "c" and len(text) == 3:
        return f"\\x{ord(text[2]) % 32:02x}"
    if len(text) != 2 or text in _CLASSES:
        return _CLASSES.get(text, text)
    is_idle = letter in "<>" or letter.isalnum() or not letter.isascii()
    return letter if is_idle and letter not in _KNOWN_LETTERS else text
