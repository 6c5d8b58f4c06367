"""Tokenmill as a Python library."""

import os
import sys
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from typing import Self, Unpack

from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.hub.locate import find_model
from tokenmill.runtime.keywords import InputKeywords, SettingKeywords
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.results import Piece, Result, apieces_of, aresult_of, pieces_of, result_of
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings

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
        running: set[Prediction] = set()
        is_over = False

        def run(inputs: Mapping[str, object]) -> Result:
            with closing(Prediction(self._service)) as prediction:
                running.add(prediction)
                try:
                    if is_over:
                        prediction.cancel()
                    if not isinstance(inputs, Mapping):
                        raise RequestError(
                            Code.INVALID_ARGUMENT,
                            'A request should be a dict of inputs, such as {"prompt": "Hi"}.',
                        )
                    return result_of(prediction, prediction.validate(inputs))
                except RequestError as error:
                    return Result(metrics=prediction.metrics, error=error.with_traceback(None))
                finally:
                    running.discard(prediction)

        # Twice what a step holds, so that a validated request always waits for the next place.
        with ThreadPoolExecutor(2 * self._service.model_info.limits.max_sequences) as pool:
            try:
                return list(pool.map(run, requests))
            finally:
                is_over = True
                for prediction in list(running):
                    prediction.cancel()

    def close(self) -> None:
        """Stops the engine. Requests that still run get E2000."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
