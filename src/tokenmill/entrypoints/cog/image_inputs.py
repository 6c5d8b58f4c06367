"""Mends what Cog does to inputs in an image, where no front can keep them from it."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from tokenmill.inputs.json_steps import LONG_TEXT, count_in_steps, parse_in_steps
from tokenmill.inputs.json_values import MAX_DEPTH

_SCHEMA_INPUTS = ("json_schema", "response_format")
_MAX_COMMAS = 1_000_000
"""More values than any input may have would take too long to parse in steps."""

_loads = json.loads


def parse_long_ones_in_steps() -> None:
    """coglet's call of `json.loads` holds the GIL until it is done. Others' pass untouched."""

    def loads(s: Any, **options: Any) -> Any:
        is_long = isinstance(s, str) and len(s) > LONG_TEXT
        if is_long and sys._getframe().f_back is None and count_in_steps(s, ",") <= _MAX_COMMAS:
            return parse_in_steps(s)
        return _loads(s, **options)

    json.loads = loads


def with_schemas_in_order(inputs: Mapping[str, object]) -> Mapping[str, object]:
    """Cog sorts every object's keys, but `required` is a list and keeps the caller's order."""
    return {**inputs, **{name: _in_order(inputs.get(name), 0) for name in _SCHEMA_INPUTS}}


def _in_order(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_in_order(item, depth + 1) for item in value]
    node = {key: _in_order(item, depth + 1) for key, item in value.items()}
    properties, required = node.get("properties"), node.get("required")
    if isinstance(properties, dict) and isinstance(required, list):
        first = [key for key in required if isinstance(key, str) and key in properties]
        # If these are sorted, the caller's whole order may well have been.
        if first != sorted(first):
            node["properties"] = dict.fromkeys(first) | properties
    return node
