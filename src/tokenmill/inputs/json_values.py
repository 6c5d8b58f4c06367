"""JSON that a caller sends, as text or already parsed, held to limits before anything reads it."""

import json
import math
import re
from functools import partial
from typing import Any

from tokenmill.errors import Code, RequestError
from tokenmill.inputs.json_steps import LONG_TEXT, count_in_steps, parse_in_steps

MAX_DEPTH = 64
MAX_VALUES = 200_000
MAX_MARKS = {",": 1_000_000, ":": MAX_VALUES, "[": MAX_VALUES, "{": MAX_VALUES}
"""They bound the number of values, each of which takes far more memory parsed than written."""
_HALF_OF_A_PAIR = re.compile("[\ud800-\udfff]")
_CHUNK = 1 << 18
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
        if max_characters and len(value) > max_characters:
            raise _too_long(max_characters)
        value = _parse(value.removeprefix("\ufeff"))
    _check(value, max_characters)
    return value


def parse_document(content: bytes | bytearray, name: str = "The body") -> Any:
    """A whole request, whose inputs are checked later. Raises `RequestError`.

    Half of a surrogate pair, as JavaScript leaves where it cuts a string, becomes U+FFFD.
    """
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")
        return _with_whole_characters(_parse(text), MAX_DEPTH * 2)
    except ValueError as error:
        words = f"is not valid JSON: {error}" if isinstance(error, UnicodeError) else error
        raise RequestError(Code.INVALID_ARGUMENT, f"{name} {words}.") from None


def _parse(text: str) -> Any:
    for mark, limit in MAX_MARKS.items():
        if count_in_steps(text, mark) > limit:
            raise ValueError(f"has more than {limit} of the character {mark!r}")
    try:
        if len(text) > LONG_TEXT:
            return parse_in_steps(text)
        # The parser holds the GIL from start to end, except while it calls Python code.
        return json.loads(text, parse_int=lambda s: int(s), parse_float=lambda s: float(s))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        reason = str(error).replace(": line 1 column", ": column")
        raise ValueError(f"is not valid JSON: {reason}") from None


def _with_whole_characters(value: Any, depth_left: int) -> Any:
    if isinstance(value, str) and not value.isascii():
        chunks = (value[i : i + _CHUNK] for i in range(0, len(value), _CHUNK))
        return "".join(_HALF_OF_A_PAIR.sub("\ufffd", chunk) for chunk in chunks)
    if not isinstance(value, dict | list):
        return value
    if not depth_left:
        raise _too_deep()
    mend = partial(_with_whole_characters, depth_left=depth_left - 1)
    if isinstance(value, list):
        return [mend(item) for item in value]
    return {mend(key): mend(item) for key, item in value.items()}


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
