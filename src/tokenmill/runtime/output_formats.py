"""A prediction's output as text, as one JSON object, or as JSON lines."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.output.delta import Delta
from tokenmill.processing.processor import ValidatedRequest
from tokenmill.runtime.completions import CompletionWriter

_PIECE_CHARACTERS = 2**20
"""Cog drops a message over 8 MiB."""
_ITEMS_AT_ONCE = 256

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
"""In ASCII, so that no reader takes U+2028 in an answer for the end of a line."""


class OutputWriter:
    """Both methods give the non-empty pieces that are ready."""

    def __init__(self, validated: ValidatedRequest, model: str) -> None:
        self._format = validated.output_format
        self._completion = CompletionWriter(validated, model)
        self._held: list[tuple[int, Delta]] = []
        self._is_at_line_start = True

    def add(self, index: int, delta: Delta) -> list[str]:
        if self._format == "text":
            if delta.text:
                self._is_at_line_start = delta.text.endswith("\n")
            return _pieces(delta.text)
        if self._format == "jsonl":
            chunks = self._completion.chunks(index, delta)
            return [piece for chunk in chunks for piece in _pieces(to_json(chunk) + "\n")]
        self._held.append((index, delta))
        return []

    def end(self, metrics: Mapping[str, Any]) -> list[str]:
        if self._format == "jsonl":
            return _pieces("".join(to_json_in_steps(self._completion.last_chunk(metrics))) + "\n")
        if self._format == "json":
            return _pieces("".join(to_json_in_steps(self._completion.whole(self._held, metrics))))
        if "tool_calls" not in metrics:
            return []
        # Replicate drops the metrics, and would lose the calls with them.
        lead = "" if self._is_at_line_start else "\n"
        return _pieces(lead + to_json({"tool_calls": metrics["tool_calls"]}))


def to_json_in_steps(value: object, key: str = "") -> Iterator[str]:
    """`to_json` of a reply in short steps, since the encoder holds the GIL until it is done."""
    if isinstance(value, dict) and value:
        for index, (name, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(name)}:"
            yield from to_json_in_steps(item, name)
        yield "}"
    elif isinstance(value, list) and value and (key in ("choices", "output") or len(value) == 1):
        for index, choice in enumerate(value):
            yield "," if index else "["
            yield from to_json_in_steps(choice)
        yield "]"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + to_json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield to_json(value)


def _pieces(text: str) -> list[str]:
    return [text[i : i + _PIECE_CHARACTERS] for i in range(0, len(text), _PIECE_CHARACTERS)]
