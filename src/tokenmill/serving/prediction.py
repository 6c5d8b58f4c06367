"""One prediction, from its inputs to its metrics, whoever asked for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tokenmill.errors import RequestError, as_request_error, log_server_fault
from tokenmill.output.transcript import Transcript
from tokenmill.serving.text_files import with_text_files_read

if TYPE_CHECKING:
    from tokenmill.engine.generation import Generation
    from tokenmill.intake.intake import Order
    from tokenmill.serving.service import Service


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

    def validate(self, inputs: Mapping[str, object]) -> Order:
        with self._coding_errors("reading the request"):
            order = self._service.intake.validate(
                with_text_files_read(inputs), lambda: self._is_cancelled
            )
        self.metrics |= {
            "seed": order.request.seed,
            "input_token_count": len(order.request.token_ids),
            "output_token_count": 0,
            "cached_token_count": 0,
        }
        return order

    def stream(
        self, order: Order, pause: Callable[[], float] = lambda: 0.0
    ) -> Generator[str, None, None]:
        """Waits `pause()` seconds after each piece; tokens that come meanwhile join the next."""
        if order.dry_run:
            self.metrics["finish_reason"] = "dry_run"
            return
        with self._coding_errors("generating"):
            self._raise_if_cancelled()
            generation = self._generation = self._service.engine.submit(order.request)
            try:
                self._raise_if_cancelled()
                transcript = Transcript(order.output, generation)
                try:
                    for piece in transcript:
                        yield piece
                        if seconds := pause():
                            generation.wait_for_end(seconds)
                finally:
                    self._count_tokens(generation, transcript)
                self._raise_if_cancelled()
            except BaseException:
                generation.cancel()
                raise
            self._report_result(order, transcript)

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _count_tokens(self, generation: Generation, transcript: Transcript) -> None:
        if generation.first_token_at is not None:
            self.metrics["time_to_first_token"] = generation.first_token_at - self._started
        seconds = time.monotonic() - self._started
        self.metrics |= {
            "output_token_count": transcript.num_output_tokens,
            "cached_token_count": generation.num_cached_tokens,
            "tokens_per_second": transcript.num_output_tokens / seconds,
        }

    def _report_result(self, order: Order, transcript: Transcript) -> None:
        self.metrics["finish_reason"] = transcript.finish_reason
        if transcript.logprobs is not None:
            self.metrics["logprobs"] = transcript.logprobs
        if order.request.prompt_logprobs:
            self.metrics["prompt_logprobs"] = transcript.prompt_logprobs
        if transcript.tool_calls:
            self.metrics["tool_calls"] = transcript.tool_calls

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
