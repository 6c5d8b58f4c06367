"""Parses long JSON text in short steps. A parser in C or Rust holds the GIL from start to end."""

import json
import re
from json import JSONDecodeError, scanner
from typing import Any

LONG_TEXT = 2 << 20
"""Characters. Up to here the faster parsers take about 10 ms."""

# A part of a string that ends in no escape, nor between the halves of a surrogate pair.
_STEP = re.compile(r'(?:[^"\\]{1,256}+|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\.){0,2048}+')


def parse_in_steps(text: str) -> Any:
    """As `json.loads`."""
    decoder: Any = json.JSONDecoder()
    decoder.parse_string = _parse_string
    decoder.scan_once = scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def _parse_string(text: str, start: int, _is_strict: bool) -> tuple[str, int]:
    pieces = []
    while not text.startswith('"', start):
        step = _STEP.match(text, start)
        if not (step and step[0]):
            raise JSONDecodeError("Unterminated string", text, start)
        try:
            pieces.append(json.loads(f'"{step[0]}"'))
        except JSONDecodeError as error:
            raise JSONDecodeError(error.msg, text, start + error.pos - 1) from None
        start = step.end()
    return "".join(pieces), start + 1
