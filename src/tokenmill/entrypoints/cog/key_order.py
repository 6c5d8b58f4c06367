"""Cog sorts the keys of every object in a request, and the output follows a schema's order."""

from collections.abc import Mapping
from typing import Any

from tokenmill.inputs.json_values import MAX_DEPTH

_SCHEMA_INPUTS = ("json_schema", "response_format")


def with_schemas_in_order(inputs: Mapping[str, object]) -> Mapping[str, object]:
    """`required` is a list, so it still has the caller's order. JSON text has lost nothing."""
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
