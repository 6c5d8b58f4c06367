"""Tokenmill as a Python library."""

import os
import sys
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import aclosing
from typing import Self, Unpack

from tokenmill.entrypoints.python.keywords import InputKeywords
from tokenmill.entrypoints.python.results import (
    Piece,
    Result,
    apieces_of,
    aresult_of,
    pieces_of,
    result_of,
)
from tokenmill.entrypoints.python.setting_keywords import SettingKeywords
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.hub.locate import find_model
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings
from tokenmill.runtime.window import concurrency_of, map_in_order

__all__ = ["LLM", "Result"]


class LLM:
    """A model in this process. Calls from any threads and tasks share one running batch.

    `model` is a Hugging Face id or a folder. It and the settings win over the `TOKENMILL_*`
    variables. Loading raises `SetupError`; a bad request raises `RequestError`.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **settings: Unpack[SettingKeywords]
    ) -> None:
        known = SettingKeywords.__annotations__
        if unknown := settings.keys() - known:
            raise SetupError(f"LLM has no setting {min(unknown)}. It has {', '.join(known)}.")
        chosen = read_settings(model=model and os.fspath(model), **settings)
        # The callers are this program's own, and would only have to retry.
        self._service = Service(find_model(chosen.model), chosen, max_queue=sys.maxsize)
        self._close = weakref.finalize(self, self._service.close)

    def generate(self, **inputs: Unpack[InputKeywords]) -> Result:
        """Waits for the whole answer."""
        prediction = Prediction(self._service)
        return result_of(prediction, prediction.validate(inputs))

    def stream(self, **inputs: Unpack[InputKeywords]) -> Generator[Piece, None, None]:
        """Gives the answer as it is written. Leaving the loop early cancels it."""
        prediction = Prediction(self._service)
        yield from pieces_of(prediction, prediction.validate(inputs))

    async def agenerate(self, **inputs: Unpack[InputKeywords]) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        prediction = Prediction(self._service)
        return await aresult_of(prediction, await prediction.avalidate(inputs))

    async def astream(self, **inputs: Unpack[InputKeywords]) -> AsyncGenerator[Piece, None]:
        """`stream` for asyncio."""
        prediction = Prediction(self._service)
        async with aclosing(apieces_of(prediction, await prediction.avalidate(inputs))) as pieces:
            async for piece in pieces:
                yield piece

    def batch(self, requests: Iterable[Mapping[str, object]]) -> list[Result]:
        """Results in the order of the requests. A bad request's has `error` set."""

        async def run(inputs: Mapping[str, object]) -> Result:
            prediction = Prediction(self._service)
            try:
                if not isinstance(inputs, Mapping):
                    raise RequestError(
                        Code.INVALID_ARGUMENT,
                        'A request should be a dict of inputs, such as {"prompt": "Hi"}.',
                    )
                return await aresult_of(prediction, await prediction.avalidate(inputs))
            except RequestError as error:
                return Result(metrics=prediction.metrics, error=error.with_traceback(None))

        return list(map_in_order(run, requests, concurrency_of(self._service)))

    def close(self) -> None:
        """Stops the engine. Requests that still run get E2000."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
