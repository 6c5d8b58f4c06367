"""Tokenmill as a Python library."""

import os
import sys
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import aclosing, closing
from typing import Self, Unpack

from tokenmill.entrypoints.python.keywords import InputKeywords, SettingKeywords
from tokenmill.entrypoints.python.results import (
    Piece,
    Result,
    apieces_of,
    aresult_of,
    pieces_of,
    result_of,
)
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.hub.locate import find_model
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings
from tokenmill.runtime.window import concurrency_of, map_in_order

__all__ = ["LLM", "Result"]

_loaded_in: int | None = None
"""The process that has loaded a model."""


class LLM:
    """A model in this process. Calls from any threads and tasks share one running batch.

    `model` is a Hugging Face id or a folder. It and the settings win over the `TOKENMILL_*`
    variables. Loading raises `SetupError`; a bad request raises `RequestError`.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **settings: Unpack[SettingKeywords]
    ) -> None:
        global _loaded_in
        _refuse_a_fork()
        known = SettingKeywords.__annotations__
        if unknown := settings.keys() - known:
            raise SetupError(f"LLM has no setting {min(unknown)}. It has {', '.join(known)}.")
        chosen = read_settings(model=model and os.fspath(model), **settings)
        _loaded_in = os.getpid()
        # The callers are this program's own, and would only have to retry.
        self._service = Service(find_model(chosen.model), chosen, max_queue=sys.maxsize)
        self._close = weakref.finalize(self, _close_unless_forked, self._service)

    def generate(self, **inputs: Unpack[InputKeywords]) -> Result:
        """Waits for the whole answer."""
        prediction = self._prediction()
        return result_of(prediction, prediction.validate(inputs))

    def stream(self, **inputs: Unpack[InputKeywords]) -> Generator[Piece, None, None]:
        """Gives the answer as it is written. Leaving the loop early cancels it."""
        prediction = self._prediction()
        with closing(pieces_of(prediction, prediction.validate(inputs))) as pieces:
            for piece in pieces:
                yield piece
                _refuse_a_fork()

    async def agenerate(self, **inputs: Unpack[InputKeywords]) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        prediction = self._prediction()
        return await aresult_of(prediction, await prediction.avalidate(inputs))

    async def astream(self, **inputs: Unpack[InputKeywords]) -> AsyncGenerator[Piece, None]:
        """`stream` for asyncio."""
        prediction = self._prediction()
        async with aclosing(apieces_of(prediction, await prediction.avalidate(inputs))) as pieces:
            async for piece in pieces:
                yield piece

    def batch(self, requests: Iterable[Mapping[str, object]]) -> list[Result]:
        """Results in the order of the requests. A bad request's has `error` set."""
        _refuse_a_fork()

        async def run(inputs: Mapping[str, object]) -> Result:
            prediction = self._prediction()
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

    def _prediction(self) -> Prediction:
        _refuse_a_fork()
        return Prediction(self._service)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _refuse_a_fork() -> None:
    if _loaded_in not in (None, os.getpid()):
        raise SetupError(
            "This process was forked from one that had loaded an LLM, whose threads do not survive "
            'a fork. Use multiprocessing.get_context("spawn"), and make an LLM in each process.'
        )


def _close_unless_forked(service: Service) -> None:
    """A forked child would wait for threads that it lacks, and end its parent's processes."""
    if _loaded_in == os.getpid():
        service.close()
