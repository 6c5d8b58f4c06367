"""One request for completions, run as a prediction for each of its prompts."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from tokenmill.engine.request import Request
from tokenmill.entrypoints.openai.embeddings import TEXT_PATHS, TextCall
from tokenmill.entrypoints.openai.errors import ApiError, as_api_error, bad_field
from tokenmill.entrypoints.openai.models import lora_input, require_generation
from tokenmill.entrypoints.openai.translation import CHAT_PATH, TEXT_PATH, translate
from tokenmill.errors import RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.output.delta import Delta
from tokenmill.processing.answer_length import check_reported
from tokenmill.processing.caller import ONLY_CALLER, new_group
from tokenmill.processing.processor import ValidatedRequest
from tokenmill.runtime.completions import CompletionWriter, Json
from tokenmill.runtime.lanes import on_a_thread
from tokenmill.runtime.prediction import Pause, Prediction, pause_when_unwatched
from tokenmill.runtime.service import Service

MAX_PROMPT_TOKENS = 2_000_000
"""The most in a list of prompts, since each sequence holds its own tokens while it waits."""
_SHORT_REPLY_TOKENS = 10_000
_COUNTS = ("input_token_count", "output_token_count", "cached_token_count", "reasoning_token_count")


async def respond(service: Service, path: str, body: object) -> tuple[int, Json]:
    """The status and the body of the whole response, whatever `stream` says."""
    try:
        if path not in (known := (CHAT_PATH, TEXT_PATH, *TEXT_PATHS)):
            raise ApiError(404, f"The URL should be one of {', '.join(known)}.", "url")
        if path in TEXT_PATHS:
            call = TextCall.read(path, body)
            return 200, json.loads("".join(call.reply(await call.run(service))))
        with closing(Completion(service, path, body)) as completion:
            await completion.start()
            return 200, await completion.whole()
    except Exception as error:
        refusal = as_api_error(error)
        return refusal.status, refusal.body


class Completion:
    """`start` it, read `whole` or `chunks` once, and `close` it. Raises `ApiError`."""

    def __init__(
        self,
        service: Service,
        path: str,
        body: object,
        caller: str | None = ONLY_CALLER,
        group: bytes | None = None,
        field_names: dict[str, str] | None = None,
    ) -> None:
        require_generation(service, body)
        self.request = translate(path, body, service.limits.context_length, field_names)
        if chosen := lora_input(service, body):
            self.request.field_names["lora"] = "model"
            for inputs in self.request.prompts:
                inputs |= chosen
        self._service, self._caller, self._group = service, caller, group or new_group()
        self._predictions: list[tuple[Prediction, ValidatedRequest]] = []
        self._num_prompt_tokens = self._num_reported = 0
        self._texts = [inputs.get("prompt") for inputs in self.request.prompts]

    async def start(self) -> None:
        """Validates every prompt before it queues any."""
        prompts = self.request.prompts
        for number, inputs in enumerate(prompts):
            await self._validate(inputs, f"prompt[{number}]" if len(prompts) > 1 else None)
        prompts.clear()  # Their images need not stay in memory while the answers are written.
        try:
            for prediction, validated in self._predictions:
                prediction.submit(validated)
                if len(self._predictions) > 1:
                    await asyncio.sleep(0)  # Others' streams go on while a long list is queued.
        except RequestError as error:
            raise as_api_error(error) from None

    @property
    def first_prediction(self) -> Prediction:
        return self._predictions[0][0]

    @property
    def first_request(self) -> Request:
        return self._predictions[0][1].request

    def close(self) -> None:
        for prediction, _ in self._predictions:
            prediction.close()

    async def whole(self) -> Json:
        prediction, first = self._predictions[0]
        writer = CompletionWriter(first, prediction.model_name)
        deltas = [each async for each in self._deltas(writer, pause_when_unwatched(first))]
        build = partial(writer.whole, deltas, self._metrics())
        return await on_a_thread("reply" if self._is_long else None, build)

    async def chunks(self, pause: Pause) -> AsyncGenerator[Json, None]:
        prediction, first = self._predictions[0]
        writer = CompletionWriter(first, prediction.model_name)
        async with aclosing(self._deltas(writer, pause)) as deltas:
            async for index, delta in deltas:
                build = partial(writer.chunks, index, delta)
                is_long = self.request.echo and self._is_long
                for chunk in await on_a_thread("reply" if is_long else None, build):
                    yield chunk
        if self.request.wants_last_chunk:
            yield writer.last_chunk(self._metrics())

    async def _validate(self, inputs: Json, place: str | None) -> None:
        prediction = Prediction(self._service, caller=self._caller, group=self._group)
        try:
            validated = await prediction.avalidate(inputs, self.request.defaults)
            if self._predictions:
                validated = validated.sharing(self._predictions[0][1])
            self._predictions.append((prediction, validated))
            self._count(validated)
        except RequestError as error:
            in_list = {"prompt": place, "prompt_token_ids": place} if place else {}
            raise as_api_error(error, self.request.field_names | in_list) from None
        if self.request.echo and validated.request.spans:
            raise bad_field("echo", "echo cannot repeat an image or prompt_embeds. Leave it out.")

    def _count(self, validated: ValidatedRequest) -> None:
        """Holds the prompts together to the limits, as soon as each is known."""
        request, n = validated.request, len(validated.requests)
        length = len(request.token_ids)
        self._num_prompt_tokens += n * length
        if len(self._predictions) > 1 and self._num_prompt_tokens > MAX_PROMPT_TOKENS:
            raise invalid(
                f"The prompts have more than {MAX_PROMPT_TOKENS} tokens, counting each n times. "
                "Split the request."
            )
        self._num_reported += validated.num_reported
        if self.request.echo:
            # The scores of the prompt have been counted once, and each answer repeats them.
            scores = request.prompt_logprobs
            self._num_reported += length * (n if scores is None else (n - 1) * (1 + scores))
        check_reported(self._num_reported)

    @property
    def _is_long(self) -> bool:
        """A short reply is built at once, and so never waits behind a long one."""
        return self._num_reported > _SHORT_REPLY_TOKENS

    async def _deltas(
        self, writer: CompletionWriter, pause: Pause
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Gives each delta with the index of its choice."""
        readers = [self._read(number, writer, pause) for number in range(len(self._predictions))]
        try:
            async with aclosing(readers[0] if len(readers) == 1 else _merged(readers)) as deltas:
                async for each in deltas:
                    yield each
        except RequestError as error:
            raise as_api_error(error, self.request.field_names) from None

    async def _read(
        self, number: int, writer: CompletionWriter, pause: Pause
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        prediction, validated = self._predictions[number]
        choices = range(number * len(validated.requests), (number + 1) * len(validated.requests))
        is_first = True
        async with aclosing(prediction.adeltas(validated, pause)) as deltas:
            async for index, delta in deltas:
                if is_first and self.request.echo:
                    echo = partial(self._echo, number, choices, writer)
                    await on_a_thread("reply" if self._is_long else None, echo)
                is_first = False
                yield choices[index], delta

    def _echo(self, number: int, choices: range, writer: CompletionWriter) -> None:
        prediction, validated = self._predictions[number]
        token_ids = list(validated.request.token_ids)
        text = self._texts[number] or self._service.tokenizer.decode(token_ids)
        writer.echo(choices, text, token_ids[0], prediction.prompt_logprobs())

    def _metrics(self) -> dict[str, Any]:
        every = [prediction.metrics for prediction, _ in self._predictions]
        if len(every) > 1:
            shared = {name: every[0][name] for name in every[0].keys() & {"unenforced_keywords"}}
            return shared | {name: sum(metrics[name] for metrics in every) for name in _COUNTS}
        hidden = None if self.request.wants_prompt_logprobs else "prompt_logprobs"
        return {name: value for name, value in every[0].items() if name != hidden}


async def _merged(
    readers: list[AsyncGenerator[tuple[int, Delta], None]],
) -> AsyncGenerator[tuple[int, Delta], None]:
    """All are read at once, since only its reader can end an answer at a stop string."""
    ready: asyncio.Queue[tuple[int, Delta] | asyncio.Task[None]] = asyncio.Queue()

    async def forward(reader: AsyncGenerator[tuple[int, Delta], None]) -> None:
        async for each in reader:
            ready.put_nowait(each)

    tasks = [asyncio.create_task(forward(reader)) for reader in readers]
    for task in tasks:
        task.add_done_callback(ready.put_nowait)
    try:
        for _ in tasks:
            while not isinstance(each := await ready.get(), asyncio.Task):
                yield each
            each.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
