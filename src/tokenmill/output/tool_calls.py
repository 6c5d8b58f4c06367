"""Takes tool calls out of the text. A grammar has already held them to their format."""

import json
import sys
from dataclasses import dataclass
from typing import Any

from tokenmill.output.stops import StopScanner


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls read `opener {"name": "f", "<arguments_key>": {...}} separator {...} closer`."""

    opener: str
    closer: str
    separator: str | None
    """None where a turn holds one call at most."""
    arguments_key: str = "arguments"
    marker: str | None = None
    """The tag that `opener` begins with. With one, text may come before the calls."""

    @property
    def trigger(self) -> str:
        """The text from which on the output is calls."""
        return self.marker or self.opener + '{"name":'


class CallSplitter:
    def __init__(self, call_format: CallFormat) -> None:
        self._format = call_format
        self._scanner = StopScanner([call_format.trigger])
        self._is_answer = False
        self._call_pieces: list[str] = []

    def feed(self, piece: str) -> str:
        """Returns the part that is an answer in words."""
        if self._is_answer:
            return piece
        if self._scanner.has_stopped:
            self._call_pieces.append(piece)
            return ""
        text = self._scanner.feed(piece)
        if text and self._format.marker is None:
            # A call without a marker looks like any JSON, so it counts only at the very start.
            self._is_answer = True
            matched = self._format.trigger + self._scanner.rest if self._scanner.has_stopped else ""
            return text + matched + self._scanner.flush()
        return text

    def flush(self) -> str:
        return self._scanner.flush()

    def calls(self) -> list[dict[str, Any]]:
        """The calls that are whole. A limit may have cut the last one short."""
        if self._is_answer or not self._scanner.has_stopped:
            return []
        text = "".join([self._format.trigger, self._scanner.rest, *self._call_pieces])
        decoder = json.JSONDecoder(parse_float=_finite_float)
        calls = []
        position = len(self._format.opener)
        while text.startswith("{", position):
            try:
                call, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError:
                break
            calls.append({"name": call["name"], "arguments": call[self._format.arguments_key]})
            position = end + len(self._format.separator or "")
        return calls


def _finite_float(text: str) -> float:
    """1e999 is valid JSON, but the infinity that it parses to is not."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))
