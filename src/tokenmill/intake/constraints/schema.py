"""Prepares a JSON schema for llguidance, closing the gaps through which invalid output could pass.

llguidance refuses most keywords that it cannot enforce. Here are the ones that it takes and then
gets wrong: it holds numbers as float64, lets an object repeat a key, and knows no calendar.
"""

import math
import re
from typing import Any

Schema = dict[str, Any]

# One optional space after each comma and colon, and no other: given the chance, a model that
# favours white space writes nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# With \u escapes, a key could be spelled so that it evades the schema for that key.
_OPTIONS = _SPACING | {"json_allowed_escapes": 'nrbtf\\"'}

_LARGEST_EXACT = 2**53 - 1
_EXCLUSIVE_MARGIN = 1e-12
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
"""The direction in which each bound tightens."""
_NAMED_SCHEMAS = frozenset(("properties", "patternProperties", "$defs", "definitions"))
_VALUES = frozenset(("const", "enum"))
_ANNOTATIONS = frozenset(("default", "examples", "title", "description"))
_OWN_FORMATS = ("password", "path", "binary", "uuid4")
"""Pydantic's, which llguidance does not know. Any string fits the first three."""
_IDLE = (("uniqueItems", False), *(("format", name) for name in _OWN_FORMATS))
_KEYWORD = re.compile(
    r"type|enum|const|\$\w*[rR]ef|(any|all|one)Of|not|if|required|format|pattern|multipleOf|contains"
    r"|(min|max|exclusiveM|dependen)\w+|\w*([pP]roperties|[iI]tems)|propertyNames"
)

_LEAP_YEAR = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = f"^([1-9][0-9]{{3}}-(0[13-9]|1[0-2]|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_STRICTER_FORMATS = {
    "date": _DATE,
    "time": f"^{_TIME}",
    "date-time": f"{_DATE}.*[Tt]{_TIME}",
    "uuid4": "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$",
}
"""Rules out year 0, a 29 February in other years, and the leap seconds that parsers refuse."""


class UnenforceableError(Exception):
    pass


def prepare_schema(schema: Schema) -> Schema:
    """Whatever obeys the result obeys `schema`."""
    # A caller's own `x-guidance` could make llguidance skip keywords that it cannot enforce.
    return dict(_tightened(schema)) | {"x-guidance": _OPTIONS}


def require_keyword(schema: Schema) -> None:
    """An example such as `{"name": "string"}` is a valid schema, and allows any JSON at all."""
    keys = [key for key in schema if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
    if keys and not any(map(_KEYWORD.fullmatch, schema)):
        raise UnenforceableError(
            'it has no JSON Schema keyword, such as "type", and would allow anything'
        )


def _tightened(node: Any) -> Any:
    if isinstance(node, list):
        return [_tightened(item) for item in node]
    if not isinstance(node, dict):
        return node
    result: Schema = {}
    for keyword, value in node.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            result[keyword] = {name: _tightened(child) for name, child in value.items()}
        elif keyword in _VALUES:
            _require_exact(keyword, value)
            result[keyword] = value
        elif keyword in _BOUNDS and _is_number(value):
            result[keyword] = _safe_bound(keyword, value)
        elif keyword not in _ANNOTATIONS and (keyword, value) not in _IDLE:
            result[keyword] = _tightened(value)
    pattern, others = _STRICTER_FORMATS.get(str(node.get("format"))), result.get("allOf", [])
    if pattern and isinstance(others, list):
        result["allOf"] = [*others, {"pattern": pattern}]
    _require_few_free_keys(node)
    return result


def _require_few_free_keys(node: Schema) -> None:
    least, required = node.get("minProperties"), node.get("required")
    num_required = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > max(1, num_required):
        raise UnenforceableError("minProperties may be at most 1, or the number of required keys")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _require_exact(keyword: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _require_exact(keyword, item)
    elif _is_number(value) and abs(value) > _LARGEST_EXACT:
        raise UnenforceableError(f"{keyword} holds a number beyond {_LARGEST_EXACT}")


def _safe_bound(keyword: str, bound: float) -> float:
    inwards = _BOUNDS[keyword]
    if bound * inwards < -_LARGEST_EXACT:
        return -inwards * _LARGEST_EXACT
    _require_exact(keyword, bound)
    if keyword.startswith("exclusive") and bound * inwards >= 0:
        # Between 0 (exclusive) and 0.5, llguidance lets "0" through.
        return bound + inwards * max(_EXCLUSIVE_MARGIN, 2 * math.ulp(bound))
    return bound
