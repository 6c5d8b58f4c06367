"""Parses long JSON text in short steps. A parser in C or Rust holds the GIL from start to end."""

import json
import re
from json import JSONDecodeError, scanner
from typing import Any

LONG_TEXT = 2 << 20
"""Up to this many characters, the faster parsers take about 10 ms."""

_CHUNK = 1 << 20
# A part of a string that ends in no escape, nor between the halves of a surrogate pair.
_STEP = re.compile(r'(?:[^"\\]{1,256}+|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\.){0,2048}+')


def parse_in_steps(text: str) -> Any:
    """As `json.loads`."""
    decoder: Any = json.JSONDecoder()
    decoder.parse_string = _parse_string
    decoder.scan_once = scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def count_in_steps(text: str, mark: str) -> int:
    return sum(text.count(mark, start, start + _CHUNK) for start in range(0, len(text), _CHUNK))


def _end_of_step(text: str, start: int) -> int:
    quote = text.find('"', start, start + _CHUNK)
    end = quote if quote >= 0 else min(start + _CHUNK, len(text))
    if text.find("\\", start, end) < 0:  # As in a photo. This is far faster than the pattern.
        return end
    step = _STEP.match(text, start)
    return step.end() if step else start


def _parse_string(text: str, start: int, _is_strict: bool) -> tuple[str, int]:
    pieces = []
    while not text.startswith('"', start):
        end = _end_of_step(text, start)
        if end == start:
            raise JSONDecodeError("Unterminated string", text, start)
        try:
            pieces.append(json.loads(f'"{text[start:end]}"'))
        except JSONDecodeError as error:
            raise JSONDecodeError(error.msg, text, start + error.pos - 1) from None
        start = end
    return "".join(pieces), start + 1
