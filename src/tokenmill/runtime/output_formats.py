"""A prediction's output as text, as one JSON object, or as JSON lines."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.output.delta import Delta
from tokenmill.runtime.completions import CompletionWriter

if TYPE_CHECKING:
    from tokenmill.processing.processor import ValidatedRequest

_PIECE_CHARACTERS = 2**20
"""Cog drops a message over 8 MiB."""


class OutputWriter:
    """Both methods give the non-empty pieces that are ready."""

    def __init__(self, validated: ValidatedRequest, model: str) -> None:
        self._format = validated.output_format
        self._completion = CompletionWriter(validated, model)
        self._held: list[tuple[int, Delta]] = []

    def add(self, index: int, delta: Delta) -> list[str]:
        if self._format == "text":
            return _pieces(delta.text)
        if self._format == "jsonl":
            chunks = self._completion.chunks(index, delta)
            return [piece for chunk in chunks for piece in _pieces(_json(chunk) + "\n")]
        self._held.append((index, delta))
        return []

    def end(self, metrics: Mapping[str, Any]) -> list[str]:
        if self._format == "text":
            return []
        if self._format == "jsonl":
            return _pieces(_json(self._completion.last_chunk(metrics)) + "\n")
        return _pieces(_json(self._completion.whole(self._held, metrics)))


def _json(value: object) -> str:
    # In ASCII, so that no reader takes U+2028 in an answer for the end of a line.
    return json.dumps(value, separators=(",", ":"))


def _pieces(text: str) -> list[str]:
    return [text[i : i + _PIECE_CHARACTERS] for i in range(0, len(text), _PIECE_CHARACTERS)]
