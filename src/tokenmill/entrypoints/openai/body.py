"""A request's bytes as JSON, in steps short enough to leave the engine its turns at the GIL."""

import json
import re
from typing import Any

from tokenmill.entrypoints.openai.errors import bad_field
from tokenmill.inputs.json_steps import LONG_TEXT, parse_in_steps

MAX_BODY_BYTES = 64 * 2**20
MAX_MARKS = {",": 1_000_000, ":": 200_000, "[": 200_000, "{": 200_000}
"""They bound the number of values, each of which takes far more memory parsed than written."""

_CHUNK = 2**18
_HALF_OF_A_PAIR = re.compile("[\ud800-\udfff]")


def parse_body(content: bytes | bytearray) -> Any:
    """Half of a surrogate pair, as JavaScript leaves where it cuts a string, becomes U+FFFD."""
    starts = range(0, len(content), _CHUNK)
    for mark, limit in MAX_MARKS.items():
        if sum(content.count(mark.encode(), i, i + _CHUNK) for i in starts) > limit:
            raise bad_field(
                None, f"The body has more than {limit} of the character {mark!r}. Split it."
            )
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")
        if len(text) > LONG_TEXT:
            return _with_whole_characters(parse_in_steps(text))
        # The parser holds the GIL from start to end, except while it calls Python code.
        parsed = json.loads(
            text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits)
        )
        return _with_whole_characters(parsed)
    except RecursionError:
        raise bad_field(None, "The body is nested too deeply.") from None
    except ValueError as error:
        raise bad_field(None, f"The body is not valid JSON: {error}.") from None


def _with_whole_characters(value: Any) -> Any:
    if isinstance(value, str) and not value.isascii():
        chunks = (value[i : i + _CHUNK] for i in range(0, len(value), _CHUNK))
        return "".join(_HALF_OF_A_PAIR.sub("\ufffd", chunk) for chunk in chunks)
    if isinstance(value, list):
        return [_with_whole_characters(item) for item in value]
    if isinstance(value, dict):
        return {_with_whole_characters(k): _with_whole_characters(v) for k, v in value.items()}
    return value
