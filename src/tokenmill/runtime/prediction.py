"""One prediction, from its inputs to its metrics, whichever entrypoint it came through."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from threading import Semaphore
from typing import Any

from tokenmill.engine.generation import Generation
from tokenmill.errors import Code, RequestError, as_request_error, log_server_fault
from tokenmill.inputs.text_files import with_text_files_read
from tokenmill.output.delta import Delta
from tokenmill.output.logprobs import json_safe, logprobs_entry
from tokenmill.output.processor import OutputProcessor
from tokenmill.processing.caller import ONLY_CALLER, Caller
from tokenmill.processing.processor import ValidatedRequest
from tokenmill.runtime.lanes import in_turn, lane_and_turns, on_a_thread
from tokenmill.runtime.output_formats import OutputWriter
from tokenmill.runtime.reading import Reader, blocking, finish
from tokenmill.runtime.service import Service

Pause = Callable[[], float]
"""Seconds to wait after a delta, unless the answer ends. New tokens join the next one."""

_PIECES_PER_SECOND = 250
"""The rate that all of an entrypoint's streams share."""
_LONGEST_PAUSE_SECONDS = 0.1
_STOP_CHECK_SECONDS = 0.005
_UNWATCHED_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_CUTS = {
    "length": ("max_tokens", "Raise it"),
    "context": ("the end of the context", "Shorten the prompt"),
    "time_limit": ("time_limit", "Raise it"),
    "stop": ("a stop", "Leave it out"),
}


def no_pause() -> float:
    return 0.0


def pause_among(num_streams: int) -> float:
    """Under load, a stream sends fewer, larger pieces, since each takes the GIL from the engine."""
    return min((num_streams - 1) / _PIECES_PER_SECOND, _LONGEST_PAUSE_SECONDS)


def pause_when_unwatched(validated: ValidatedRequest) -> Pause:
    """For a caller who wants only the whole answer. Only a stop string needs prompt reading."""
    return lambda: _STOP_CHECK_SECONDS if validated.output.stops else _UNWATCHED_SECONDS


class Prediction:
    """Validate, then read `stream` or `deltas` once. The `a` forms are for asyncio.

    They raise only `RequestError`, or `concurrent.futures.CancelledError` after a cancel. A caller
    that may leave before the end calls `close`. That and `cancel` are safe on any thread.
    """

    def __init__(
        self,
        service: Service,
        reads_text_files: bool = False,
        caller: str | None = ONLY_CALLER,
        group: bytes | None = None,
    ) -> None:
        """With `reads_text_files`, an input that is a `data:` URL stands for that file's text.

        `caller` and `group` are as in `Caller`.
        """
        self._caller = Caller(caller, group, service.prefix_cache == "shared")
        self._service = service
        self._reads_text_files = reads_text_files
        self.model_name = service.model_name
        self._started = time.monotonic()
        self._generations: list[Generation] = []
        self._processors: list[OutputProcessor] = []
        self._contents: dict[int, list[str]] = {}
        self._is_cancelled = False
        self._has_only_text = False
        """Then only an error can say that an answer is not whole: Replicate drops the metrics."""
        self._last_seen: int | None = None
        self._uncounted = [service.telemetry] if service.telemetry else []
        self.error: RequestError | None = None
        self.metrics: dict[str, Any] = {
            "max_input_tokens": service.limits.max_input_tokens,
            "context_length": service.limits.context_length,
        }

    @property
    def outcome(self) -> str:
        """The finish reason, `failed` or `canceled`."""
        return "failed" if self.error else str(self.metrics.get("finish_reason", "canceled"))

    def cancel(self) -> None:
        self._is_cancelled = True
        for generation in self._generations:
            generation.cancel()

    def close(self) -> None:
        """Cancels what still runs, and counts the prediction once."""
        if "finish_reason" not in self.metrics:
            self.cancel()
        uncounted, self._uncounted = self._uncounted, []
        for telemetry in uncounted:
            code = self.error.code if self.error else None
            telemetry.count(self.outcome, code, self.metrics.get("time_to_first_token"))

    def validate(
        self, inputs: Mapping[str, object], defaults: Mapping[str, object] | None = None
    ) -> ValidatedRequest:
        """Blocks. `defaults` are an entrypoint's own, and give way to the model's."""
        return finish(self.avalidate(inputs, defaults, blocks=True))

    async def avalidate(
        self,
        inputs: Mapping[str, object],
        defaults: Mapping[str, object] | None = None,
        blocks: bool = False,
    ) -> ValidatedRequest:
        kind, turns = lane_and_turns(inputs)
        attempt = partial(self._try_to_validate, inputs, defaults, turns)
        try:
            # It waits here, since the requests that will make room need those threads too.
            while not (
                validated := await in_turn(None if blocks else kind, attempt, self._caller.name)
            ):
                if blocks:
                    time.sleep(_RETRY_SECONDS)
                else:
                    await asyncio.sleep(_RETRY_SECONDS)
        except asyncio.CancelledError:
            self.close()
            raise
        return validated

    def _try_to_validate(
        self, inputs: Mapping[str, object], defaults: Mapping[str, object] | None, turns: Semaphore
    ) -> ValidatedRequest | None:
        """None while it waits for room, such as for its adapter."""
        with self._coding_errors("reading the request"):
            processor = self._service.generator_for().processor
            given = {k: v for k, v in inputs.items() if v is not None and v != ""}
            try:
                validated = processor.validate(
                    with_text_files_read(given) if self._reads_text_files else given,
                    lambda: self._is_cancelled,
                    self._caller,
                    defaults,
                    turns,
                )
            except RequestError as error:
                if error.code is Code.OVERLOADED and self._may_wait():
                    return None
                raise
        if isinstance(lora := given.get("lora"), str) and "://" not in lora:  # URLs may be signed.
            self.model_name = lora
        self.metrics |= {
            "seed": validated.request.seed,
            "input_token_count": len(validated.request.token_ids),
            "output_token_count": 0,
            "reasoning_token_count": 0,
            "cached_token_count": 0,
        }
        if validated.schemas and (paths := validated.schemas.unenforced):
            self.metrics["unenforced_keywords"] = paths
        return validated

    def _may_wait(self) -> bool:
        """Not if the engine has been idle since the last try: nothing is going to make room."""
        stats = self._service.generator_for().engine.stats()
        is_running = stats.num_running + stats.num_waiting > 0
        # What ran at the last try may have left its room to a request that is not submitted yet.
        before, self._last_seen = self._last_seen, None if is_running else stats.prompt_tokens
        is_busy = is_running or stats.prompt_tokens != before
        return self._service.waits_for_room and is_busy and not self._is_cancelled

    def submit(self, validated: ValidatedRequest) -> None:
        """Reading does this by itself. Call it first to learn of a full queue before then."""
        if validated.dry_run or self._generations:
            return
        with self._coding_errors("generating"):
            self._raise_if_cancelled()
            self._generations = self._service.generator_for().engine.submit_all(validated.requests)
            self._processors = [OutputProcessor(validated.output, g) for g in self._generations]
            self._raise_if_cancelled()
            if self._service.telemetry:
                self._service.telemetry.note_work()

    async def adeltas(
        self, validated: ValidatedRequest, pause: Pause = no_pause, blocks: bool = False
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Gives each delta with the index of its answer. The answers take turns.

        With `blocks` it waits on the caller's thread and needs no event loop: see `blocking`.
        """
        with self._generating(validated):
            readers = {
                index: Reader(generation, blocks)
                for index, generation in enumerate(self._generations)
            }
            while readers:
                for index in _turns(readers):
                    delta = self._processors[index].process(await readers[index].read())
                    try:
                        await self._verify(validated, index, delta, blocks)
                    except RequestError:
                        yield index, replace(delta, finish_reason=None)
                        raise
                    if self._is_news(delta):
                        yield index, delta
                    if delta.finish_reason:
                        del readers[index]
                if any(reader.backlog for reader in readers.values()):
                    self._raise_if_cancelled()
                elif readers and (seconds := pause()):
                    await readers[min(readers)].wait_for_end(seconds)

    def deltas(
        self, validated: ValidatedRequest, pause: Pause = no_pause
    ) -> Generator[tuple[int, Delta], None, None]:
        return blocking(self.adeltas(validated, pause, blocks=True))

    def stream(
        self, validated: ValidatedRequest, pause: Pause = no_pause
    ) -> Generator[str, None, None]:
        """The output in its `output_format`, as non-empty strings."""
        self._has_only_text = validated.output_format == "text"
        writer = OutputWriter(validated, self.model_name)
        with closing(self.deltas(validated, pause)) as deltas:
            for index, delta in deltas:
                yield from writer.add(index, delta)
        yield from writer.end(self.metrics)

    def prompt_logprobs(self) -> list[dict[str, Any]]:
        """Entries as in the `logprobs` metric, from the second token on. Ready with a delta."""
        token_bytes = self._service.tokenizer.token_bytes
        return [logprobs_entry(t, token_bytes) for t in self._generations[0].prompt_logprobs]

    async def _verify(
        self, validated: ValidatedRequest, index: int, delta: Delta, blocks: bool
    ) -> None:
        """Give it every delta. The last is checked before its finish reason is sent."""
        if validated.schemas:
            self._contents.setdefault(index, []).append(delta.content)
        if delta.finish_reason in (None, "cancelled"):
            return
        if delta.is_cut and self._has_only_text:
            raise _incomplete(delta)
        is_unanswered = validated.must_answer and self._processors[index].has_ended_in_thinking
        if is_unanswered and delta.finish_reason == "length":
            # Only where nothing in its files says that it thinks, so that it got no room for that.
            raise RequestError(
                Code.INCOMPLETE_ANSWER,
                "The model was still thinking at the default max_tokens, and gave no answer. "
                "Set max_tokens higher.",
            )
        if validated.schemas:
            answer = "".join(self._contents[index]) if delta.finish_reason == "eos" else None
            calls = self._processors[index].tool_calls
            verify = partial(validated.schemas.verify, answer, calls, lambda: self._is_cancelled)
            await on_a_thread(None if blocks else "constraint", verify)

    def _is_news(self, delta: Delta) -> bool:
        if delta.finish_reason == "cancelled":
            raise CancelledError
        has_words = delta.text or delta.content or delta.reasoning
        return bool(has_words or delta.tool_calls or delta.logprobs or delta.finish_reason)

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    @contextmanager
    def _generating(self, validated: ValidatedRequest) -> Iterator[None]:
        self.submit(validated)
        with self._coding_errors("generating"):
            try:
                yield
            finally:
                self._count_tokens()
            self._raise_if_cancelled()
            self.metrics |= (
                self._dry_run(validated) if validated.dry_run else self._result(validated)
            )
        self.close()

    def _count_tokens(self) -> None:
        if not self._generations:
            return
        if first_tokens := [g.first_token_at for g in self._generations if g.first_token_at]:
            self.metrics["time_to_first_token"] = min(first_tokens) - self._started
        num_tokens = sum(each.num_output_tokens for each in self._processors)
        self.metrics |= {
            "output_token_count": num_tokens,
            "reasoning_token_count": sum(each.num_reasoning_tokens for each in self._processors),
            # The later answers also count the pages that the first has computed.
            "cached_token_count": min(each.num_cached_tokens for each in self._generations),
            "tokens_per_second": num_tokens / (time.monotonic() - self._started),
        }

    def _dry_run(self, validated: ValidatedRequest) -> dict[str, Any]:
        token_ids = [each for each in validated.request.token_ids if each >= 0]
        return {
            "finish_reason": "dry_run",
            "rendered_prompt": self._service.tokenizer.decode(token_ids),
            "prompt_token_ids": token_ids,
        }

    def _result(self, validated: ValidatedRequest) -> dict[str, Any]:
        """The metrics that describe the first answer alone."""
        processor = self._processors[0]
        metrics: dict[str, Any] = {"finish_reason": processor.finish_reason}
        if processor.logprobs is not None:
            metrics["logprobs"] = processor.logprobs
        if validated.request.prompt_logprobs is not None:
            scored = self._generations[0].prompt_logprobs
            metrics["prompt_logprobs"] = [json_safe(token.logprob) for token in scored]
        if processor.tool_calls:
            metrics["tool_calls"] = processor.tool_calls
        return metrics

    @contextmanager
    def _coding_errors(self, doing: str) -> Iterator[None]:
        """Whatever is raised ends the prediction."""
        try:
            yield
        except BaseException as error:
            # A panic in a Rust library is no Exception, and must get a code like one.
            is_fault = isinstance(error, Exception) or type(error).__name__ == "PanicException"
            if not is_fault or isinstance(error, CancelledError):
                self.close()
                raise
            coded = as_request_error(error, doing)
            log_server_fault(coded, may_quote_caller=True)
            # A copy: the traceback leads back here, and that cycle would keep the inputs alive.
            self.error = RequestError(coded.code, coded.detail)
            del coded
            self.close()
            raise RequestError(self.error.code, self.error.detail) from None


def _turns(readers: dict[int, Reader]) -> Iterator[int]:
    """Only the first is waited for: the engine starts it first, and preempts it last."""
    first, *others = readers
    yield first
    yield from (index for index in others if readers[index].is_ready)


def _incomplete(last: Delta) -> RequestError:
    cause, cure = _CUTS[str(last.finish_reason)]
    return RequestError(
        Code.INCOMPLETE_ANSWER,
        f"The constrained answer or tool call was cut short by {cause}. {cure}, or set "
        "output_format to json to get the part with its finish_reason.",
    )
