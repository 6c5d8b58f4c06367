"""One prediction, from its inputs to its metrics, whoever asked for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tokenmill.errors import RequestError, as_request_error, log_server_fault
from tokenmill.intake.text_files import with_text_files_read
from tokenmill.output.processor import OutputProcessor

if TYPE_CHECKING:
    from tokenmill.engine.generation import Generation
    from tokenmill.intake.intake import ValidatedRequest
    from tokenmill.runtime.service import Service


class Prediction:
    """Call `validate`, then iterate `stream`. Both block; `cancel` is safe on any thread.

    Both raise only `RequestError`, or `concurrent.futures.CancelledError` after a cancel.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = time.monotonic()
        self._generation: Generation | None = None
        self._is_cancelled = False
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
        if self._generation is not None:
            self._generation.cancel()

    def validate(self, inputs: Mapping[str, object]) -> ValidatedRequest:
        with self._coding_errors("reading the request"):
            validated = self._service.intake.validate(
                with_text_files_read(inputs), lambda: self._is_cancelled
            )
        self.metrics |= {
            "seed": validated.request.seed,
            "input_token_count": len(validated.request.token_ids),
            "output_token_count": 0,
            "cached_token_count": 0,
        }
        return validated

    def stream(
        self, validated: ValidatedRequest, pause: Callable[[], float] = lambda: 0.0
    ) -> Generator[str, None, None]:
        """Waits `pause()` seconds after each piece; tokens that come meanwhile join the next."""
        if validated.dry_run:
            self.metrics["finish_reason"] = "dry_run"
            return
        with self._coding_errors("generating"):
            self._raise_if_cancelled()
            generation = self._generation = self._service.engine.submit(validated.request)
            try:
                self._raise_if_cancelled()
                processor = OutputProcessor(validated.output, generation)
                try:
                    for piece in processor:
                        yield piece
                        if seconds := pause():
                            generation.wait_for_end(seconds)
                finally:
                    self._count_tokens(generation, processor)
                self._raise_if_cancelled()
            except BaseException:
                generation.cancel()
                raise
            self._report_result(validated, processor)

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _count_tokens(self, generation: Generation, processor: OutputProcessor) -> None:
        if generation.first_token_at is not None:
            self.metrics["time_to_first_token"] = generation.first_token_at - self._started
        seconds = time.monotonic() - self._started
        self.metrics |= {
            "output_token_count": processor.num_output_tokens,
            "cached_token_count": generation.num_cached_tokens,
            "tokens_per_second": processor.num_output_tokens / seconds,
        }

    def _report_result(self, validated: ValidatedRequest, processor: OutputProcessor) -> None:
        self.metrics["finish_reason"] = processor.finish_reason
        if processor.logprobs is not None:
            self.metrics["logprobs"] = processor.logprobs
        if validated.request.prompt_logprobs is not None:
            self.metrics["prompt_logprobs"] = processor.prompt_logprobs
        if processor.tool_calls:
            self.metrics["tool_calls"] = processor.tool_calls

    @contextmanager
    def _coding_errors(self, doing: str) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            raise
        except BaseException as error:
            # A panic in a Rust library is no Exception, and must get a code like one.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            coded = as_request_error(error, doing)
            if coded.code.is_server_fault:
                log_server_fault(coded, may_quote_caller=True)
            # A copy: the traceback leads back here, and that cycle would keep the inputs alive.
            self.error = RequestError(coded.code, coded.detail)
            del coded
            raise RequestError(self.error.code, self.error.detail) from None
