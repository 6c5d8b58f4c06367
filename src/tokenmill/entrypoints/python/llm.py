"""Tokenmill as a Python library."""

import os
import sys
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import aclosing, closing
from typing import Literal, Self, Unpack, cast

from tokenmill.entrypoints.python.keywords import InputKeywords, SettingKeywords
from tokenmill.entrypoints.python.results import (
    Piece,
    Result,
    answer,
    apieces_of,
    pieces_of,
)
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.hub.locate import find_model
from tokenmill.inputs.fields import invalid
from tokenmill.models.protocol import Floats
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.reading import finish
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings
from tokenmill.runtime.text_prediction import TextPrediction, prediction_class
from tokenmill.runtime.window import concurrency_of, map_in_order

__all__ = ["LLM", "Result"]

Truncation = bool | Literal["off", "left", "right"]
"""True is right, which drops a text's end."""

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
        return finish(answer(self._prediction(prediction_class(inputs)), inputs, blocks=True))

    def stream(self, **inputs: Unpack[InputKeywords]) -> Generator[Piece, None, None]:
        """Gives the answer as it is written. Leaving the loop early cancels it."""
        prediction = self._prediction()
        with closing(pieces_of(prediction, prediction.validate(inputs))) as pieces:
            for piece in pieces:
                yield piece
                _refuse_a_fork()

    async def agenerate(self, **inputs: Unpack[InputKeywords]) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        return await answer(self._prediction(prediction_class(inputs)), inputs)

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
                prediction = self._prediction(prediction_class(inputs))
                return await answer(prediction, inputs)
            except RequestError as error:
                return Result(metrics=prediction.metrics, error=error.with_traceback(None))

        return list(map_in_order(run, requests, concurrency_of(self._service)))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: Truncation = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        model: str = "",
    ) -> Floats:
        """A row for each text, or one vector for a string. `model` is one of `extra_models`."""
        inputs = {"dimensions": dimensions, "prompt_name": prompt_name}
        vectors = self._pool("embed", model, texts, truncate, inputs)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, texts: Iterable[str], *, truncate: Truncation = False, model: str = ""
    ) -> Floats:
        """A score for each text, in their order. A higher one is a better answer to the query."""
        return self._pool("rerank", model, texts, truncate, {"query": query})

    def _pool(
        self,
        task: Literal["embed", "rerank"],
        model: str,
        texts: object,
        truncate: Truncation,
        others: Mapping[str, object],
    ) -> Floats:
        _refuse_a_fork()
        if model and not self._service.pooler_named(model):
            raise invalid(
                f"model should name an embedder or a reranker of this LLM, not {model!a}."
            )
        is_many = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping)
        listed = list(cast(Iterable[object], texts)) if is_many else [texts]
        inputs = {"texts": listed, "truncate": truncate or "off", **others}
        with closing(TextPrediction(self._service)) as prediction:
            finish(prediction.start(inputs, task, model, is_limited=False, blocks=True))
            return finish(prediction.result(blocks=True)).values

    def close(self) -> None:
        """Stops the engine. Requests that still run get E2000."""
        self._close()

    def _prediction(self, kind: type[Prediction] = Prediction) -> Prediction:
        _refuse_a_fork()
        return kind(self._service)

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
