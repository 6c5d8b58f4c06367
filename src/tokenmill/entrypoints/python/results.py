"""A prediction as Python values: a stream of pieces, or one result."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, cast

from tokenmill.errors import RequestError
from tokenmill.output.delta import Delta
from tokenmill.runtime.output_formats import OutputWriter
from tokenmill.runtime.prediction import Pause, Prediction, no_pause, pause_when_unwatched

if TYPE_CHECKING:
    from tokenmill.processing.processor import ValidatedRequest


@dataclass(frozen=True, slots=True)
class Result:
    text: str = ""
    """The answer without its thinking, or the JSON that `output_format` asks for."""
    reasoning: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    error: RequestError | None = None
    """Set only in a batch, where one request's fault does not stop the others."""

    @property
    def finish_reason(self) -> str | None:
        return self.metrics.get("finish_reason")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each has a `name` and its `arguments`."""
        return list(self.metrics.get("tool_calls", []))


class Piece(str):
    """New text of a stream. It is empty where it brings only thinking, or the result."""

    reasoning: str
    result: Result | None
    """Set on the last piece."""

    def __new__(cls, text: str = "", reasoning: str = "", result: Result | None = None) -> Self:
        piece = super().__new__(cls, text)
        piece.reasoning, piece.result = reasoning, result
        return piece


def pieces_of(
    prediction: Prediction, validated: ValidatedRequest, pause: Pause = no_pause
) -> Generator[Piece, None, None]:
    writer = _PieceWriter(validated, prediction.model_name)
    with closing(prediction.deltas(validated, pause)) as deltas:
        for index, delta in deltas:
            yield from writer.add(index, delta)
    yield writer.end(prediction.metrics)


async def apieces_of(
    prediction: Prediction, validated: ValidatedRequest, pause: Pause = no_pause
) -> AsyncGenerator[Piece, None]:
    writer = _PieceWriter(validated, prediction.model_name)
    async with aclosing(prediction.adeltas(validated, pause)) as deltas:
        async for index, delta in deltas:
            for piece in writer.add(index, delta):
                yield piece
    yield writer.end(prediction.metrics)


def result_of(prediction: Prediction, validated: ValidatedRequest) -> Result:
    *_, last = pieces_of(prediction, validated, pause_when_unwatched(validated))
    return cast(Result, last.result)


async def aresult_of(prediction: Prediction, validated: ValidatedRequest) -> Result:
    pieces = apieces_of(prediction, validated, pause_when_unwatched(validated))
    *_, last = [piece async for piece in pieces]
    return cast(Result, last.result)


class _PieceWriter:
    """Turns one prediction's deltas into pieces, and keeps them for its result."""

    def __init__(self, validated: ValidatedRequest, model: str) -> None:
        is_text = validated.output_format == "text"
        self._writer = None if is_text else OutputWriter(validated, model)
        self._text: list[str] = []
        self._reasoning: list[str] = []

    def add(self, index: int, delta: Delta) -> Iterator[Piece]:
        text = "".join(self._writer.add(index, delta)) if self._writer else delta.content
        reasoning = delta.reasoning if index == 0 else ""
        if text or reasoning:
            self._text.append(text)
            self._reasoning.append(reasoning)
            yield Piece(text, reasoning)

    def end(self, metrics: dict[str, Any]) -> Piece:
        text = "".join(self._writer.end(metrics)) if self._writer else ""
        return Piece(
            text, result=Result("".join([*self._text, text]), "".join(self._reasoning), metrics)
        )
