"""A prediction as Python values: a stream of pieces, or one result."""

from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, cast

from tokenmill.errors import RequestError
from tokenmill.processing.processor import ValidatedRequest
from tokenmill.runtime.lanes import on_a_thread
from tokenmill.runtime.output_formats import OutputWriter
from tokenmill.runtime.prediction import Pause, Prediction, no_pause, pause_when_unwatched
from tokenmill.runtime.reading import blocking, finish
from tokenmill.runtime.text_prediction import TextPrediction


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


async def apieces_of(
    prediction: Prediction,
    validated: ValidatedRequest,
    pause: Pause = no_pause,
    blocks: bool = False,
) -> AsyncGenerator[Piece, None]:
    is_text = validated.output_format == "text"
    writer = None if is_text else OutputWriter(validated, prediction.model_name)
    texts, thoughts = [], []
    async with aclosing(prediction.adeltas(validated, pause, blocks)) as deltas:
        async for index, delta in deltas:
            text = "".join(writer.add(index, delta)) if writer else delta.content
            reasoning = delta.reasoning if index == 0 else ""
            if text or reasoning:
                texts.append(text)
                thoughts.append(reasoning)
                yield Piece(text, reasoning)
    text = ""
    if writer:
        end = partial(writer.end, prediction.metrics)
        text = "".join(await on_a_thread(None if blocks else "reply", end))
    yield Piece(text, result=Result("".join([*texts, text]), "".join(thoughts), prediction.metrics))


async def aresult_of(
    prediction: Prediction, validated: ValidatedRequest, blocks: bool = False
) -> Result:
    pieces = apieces_of(prediction, validated, pause_when_unwatched(validated), blocks)
    *_, last = [piece async for piece in pieces]
    return cast(Result, last.result)


async def answer(
    prediction: Prediction, inputs: Mapping[str, object], blocks: bool = False
) -> Result:
    """For a prediction of `prediction_class(inputs)`. The text of a pooling is its JSON."""
    if not isinstance(prediction, TextPrediction):
        validated = await prediction.avalidate(inputs, blocks=blocks)
        return await aresult_of(prediction, validated, blocks)
    await prediction.start(inputs, blocks=blocks)
    write = partial("".join, (await prediction.result(blocks)).pieces())
    return Result(await on_a_thread(None if blocks else "reply", write), metrics=prediction.metrics)


def pieces_of(prediction: Prediction, validated: ValidatedRequest) -> Generator[Piece, None, None]:
    return blocking(apieces_of(prediction, validated, blocks=True))


def result_of(prediction: Prediction, validated: ValidatedRequest) -> Result:
    return finish(aresult_of(prediction, validated, blocks=True))
