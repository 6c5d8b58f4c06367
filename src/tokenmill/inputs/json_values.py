"""JSON that a caller sends, as text or already parsed, held to limits before anything reads it."""

import math
from typing import Any

from pydantic_core import from_json

from tokenmill.inputs.json_steps import LONG_TEXT, count_in_steps, parse_in_steps

MAX_DEPTH = 64
MAX_VALUES = 200_000
_MAX_MARKS = {",": 1_000_000, "[": MAX_VALUES, "{": MAX_VALUES}
_CHUNK = 1 << 20
"""Long text is scanned in chunks, so that the engine's thread can have the GIL in between."""


def require_unicode(text: str) -> str:
    """Python strings can hold half of a surrogate pair, which no tokenizer takes."""
    if not text.isascii():
        try:
            for start in range(0, len(text), _CHUNK):
                text[start : start + _CHUNK].encode()
        except UnicodeEncodeError:
            raise ValueError("holds half of a surrogate pair, which is not Unicode text") from None
    return text


def read_json(value: Any, max_characters: int | None = None) -> Any:
    """Parses `value` if it is text. Raises `ValueError` with words that follow the input's name."""
    if isinstance(value, str):
        value = _parse(value, max_characters)
    _check(value, max_characters)
    return value


def _parse(text: str, max_characters: int | None) -> Any:
    if max_characters and len(text) > max_characters:
        raise _too_long(max_characters)
    # Each value takes far more memory parsed than written, so they are counted first.
    for mark, limit in _MAX_MARKS.items():
        if count_in_steps(text, mark) > limit:
            raise ValueError(f"has more than {limit} of the character {mark!r}")
    require_unicode(text)
    try:
        text = text.removeprefix("\ufeff")
        return (
            parse_in_steps(text) if len(text) > LONG_TEXT else from_json(text, allow_inf_nan=False)
        )
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None


def _check(root: Any, max_characters: int | None) -> None:
    num_values = num_characters = 0
    pending = [(root, 0)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, str):
            num_characters += len(value)
            if max_characters and num_characters > max_characters:
                raise _too_long(max_characters)
            require_unicode(value)
        elif isinstance(value, dict | list):
            num_values += len(value)
            if num_values > MAX_VALUES:
                raise ValueError(f"has more than {MAX_VALUES} values")
            if depth == MAX_DEPTH:
                raise _too_deep()
            if isinstance(value, dict):
                if not all(isinstance(key, str) for key in value):
                    raise ValueError("has a key that is not a string")
                value = [*value, *value.values()]
            pending += [(child, depth + 1) for child in value]
        elif isinstance(value, int):
            if value.bit_length() > 128:
                raise ValueError("holds an integer of more than 128 bits")
        elif isinstance(value, float):
            if not math.isfinite(value):
                raise ValueError("holds a number that is not finite")
        elif value is not None:
            raise ValueError(f"holds a {type(value).__name__}, which is not JSON")


def _too_deep() -> ValueError:
    return ValueError(f"is nested more than {MAX_DEPTH} levels deep")


def _too_long(max_characters: int) -> ValueError:
    return ValueError(f"has more than {max_characters} characters")
