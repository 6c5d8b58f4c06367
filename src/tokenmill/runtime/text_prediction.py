"""One embedding or reranking, from its inputs to its output, for any entrypoint."""

import asyncio
import base64
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.inputs.text_files import with_text_files_read
from tokenmill.models.protocol import Floats, Text
from tokenmill.runtime.lanes import lane_and_turns, on_a_thread
from tokenmill.runtime.output_formats import to_json
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.reading import finish

if TYPE_CHECKING:
    from tokenmill.models.pooling.recipe import Task
    from tokenmill.processing.texts import TextRequest
    from tokenmill.runtime.pooling import ServedPooler

_CHARACTERS_AT_ONCE = 2**16


def prediction_class(inputs: Mapping[str, object]) -> type[Prediction]:
    """For an entrypoint that takes every kind of inputs in one call. They are still unchecked."""
    has_texts = any(inputs.get(name) not in (None, "", []) for name in ("texts", "query"))
    return TextPrediction if has_texts else Prediction


@dataclass(frozen=True, slots=True)
class Pooled:
    values: Floats
    """A vector for each text, or a score."""
    model_name: str
    num_tokens: int

    def pieces(self, in_base64: bool = False) -> Generator[str, None, None]:
        """The JSON of OpenAI's embeddings object, or of the rerank object, in non-empty parts."""
        if self.values.ndim == 1:
            yield to_json(self.ranking())
            return
        piece = to_json({"object": "list", **self._about})[:-1] + ',"data":['
        # Nine digits name any float32, in half of the text and time that a float64's take.
        numbers = ",".join(["%.9g"] * self.values.shape[1])
        for index, row in enumerate(self.values):
            if in_base64:
                vector = f'"{base64.b64encode(row.astype("<f4").tobytes()).decode()}"'
            else:
                vector = f"[{numbers % tuple(row.tolist())}]"
            piece += "," * (index > 0)
            piece += f'{{"object":"embedding","index":{index},"embedding":{vector}}}'
            if len(piece) > _CHARACTERS_AT_ONCE:
                yield piece
                piece = ""
        yield piece + "]}"

    def ranking(self, top_n: int | None = None) -> dict[str, Any]:
        """The best first, and among equals the earliest."""
        order, scores = np.argsort(-self.values, kind="stable")[:top_n], self.values.tolist()
        results = [{"index": index, "relevance_score": scores[index]} for index in order.tolist()]
        return {**self._about, "results": results}

    @property
    def _about(self) -> dict[str, Any]:
        usage = {"prompt_tokens": self.num_tokens, "total_tokens": self.num_tokens}
        return {"model": self.model_name, "usage": usage}


class TextPrediction(Prediction):
    """`start` it, then wait for its `result`. It ends, fails and is counted as any prediction."""

    _future: Future[Floats] | None = None

    async def start(
        self,
        inputs: Mapping[str, object],
        task: "Task | None" = None,
        model: str = "",
        *,
        is_limited: bool = True,
        tokens_per_text: int | None = None,
        blocks: bool = False,
    ) -> None:
        """Validates, tokenizes and queues. Without a `task`, a query makes it a reranking.

        A program's own call need not be limited, in the number and the total size of its texts.
        """
        given = {name: value for name, value in inputs.items() if value is not None}
        lane = "plain" if lane_and_turns(given)[0] == "plain" else "texts"
        with self._coding_errors("reading the request"):
            task = task or ("rerank" if given.get("query") else "embed")
            self._pooler = pooler = self._service.pooler_for(task, model)
            self.model_name, limit = pooler.name, pooler.processor.max_tokens
            self.metrics |= {"max_input_tokens": limit, "context_length": limit}
            steps = self._prepare(pooler, given, is_limited, tokens_per_text)
            while not await on_a_thread(None if blocks else lane, steps.__next__):
                self._raise_if_cancelled()

    async def result(self, blocks: bool = False) -> Pooled:
        assert self._future
        with self._coding_errors("encoding the texts"):
            if not blocks:
                await _ended(self._future)
            values = self._pooler.processor.finish(self._request, self._future.result())
            self.metrics["finish_reason"] = "pooled"
        self.close()
        return Pooled(values, self.model_name, self.metrics["input_token_count"])

    def output(self) -> Generator[str, None, None]:
        """Blocks until all is ready, and gives it as `stream` gives text."""
        yield from finish(self.result(blocks=True)).pieces()

    def cancel(self) -> None:
        super().cancel()
        if self._future:
            self._future.cancel()

    def _prepare(
        self,
        pooler: "ServedPooler",
        given: Mapping[str, object],
        is_limited: bool,
        tokens_per_text: int | None,
    ) -> Iterator[bool]:
        """Each step is short. Only the last gives True."""
        given = with_text_files_read(given) if self._reads_text_files else given
        self._request: TextRequest = pooler.processor.validate(given, is_limited)
        texts: list[Text] = []
        for part in pooler.processor.tokenize(self._request, tokens_per_text):
            texts += part
            if len(texts) < len(self._request.texts):
                yield False
        self.metrics["input_token_count"] = sum(len(text.token_ids) for text in texts)
        self._request.texts.clear()
        self._future = pooler.engine.submit(texts, self._caller.name)
        if self._is_cancelled:
            self._future.cancel()
        if self._service.telemetry:
            self._service.telemetry.note_work()
        yield True


async def _ended(future: Future[Floats]) -> None:
    """Unlike `wrap_future`, it does not take the future's cancel for that of this task."""
    loop, has_ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(has_ended.set)

    future.add_done_callback(wake)
    await has_ended.wait()
