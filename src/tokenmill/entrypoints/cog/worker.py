"""Tokenmill inside Cog's worker process. docs/cog.md says why it has this shape."""

import atexit
import contextvars
import gc
import json
import logging
import os
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cog  # type: ignore[import-untyped]
import coglet

from tokenmill.entrypoints.cog import cancellation
from tokenmill.entrypoints.cog.image_inputs import parse_long_ones_in_steps, with_schemas_in_order
from tokenmill.entrypoints.cog.lifeline import PREDICTIONS_FOLDER, Lifeline
from tokenmill.entrypoints.cog.tickets import CONTEXT_KEY, Ticket, Tickets
from tokenmill.entrypoints.http.sockets import listen, require_key_beyond_loopback
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.hub.locate import find_model
from tokenmill.runtime.logs import configure_logging
from tokenmill.runtime.prediction import Prediction, pause_among
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings, read_settings
from tokenmill.runtime.startup import import_torch
from tokenmill.runtime.telemetry import Telemetry
from tokenmill.runtime.text_prediction import TextPrediction, prediction_class

if TYPE_CHECKING:
    from tokenmill.entrypoints.cog.front import Front
    from tokenmill.entrypoints.http.server import HttpServer

# Cog drops a message over 8 MiB, and with it every later one of that prediction.
_METRIC_BYTES = 7 * 2**20
_LAST_REPORT_SECONDS = 2.0

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, cog_weights: object = None) -> None:
        configure_logging(logging.INFO)
        lifeline = Lifeline.find()
        started = time.monotonic()
        self._streams: set[Prediction] = set()
        self._tickets = Tickets() if lifeline else None
        self._openai: HttpServer | None = None
        self._hears_cancels = True
        self._is_shutting_down = False
        if not lifeline:
            # This is image.py's limit for Cog's server. hf_xet would download on one thread.
            os.environ.pop("TOKIO_WORKER_THREADS", None)
            parse_long_ones_in_steps()
        try:
            settings = read_settings()
            _check_temporary_folder()
            if settings.openai_port:
                require_key_beyond_loopback(settings.openai_host, settings)
            front = self._open_front(settings, lifeline) if lifeline else None
            folder = find_model(settings.model, str(cog_weights) if cog_weights else None)
            log.info("Loading %s", folder)
            import_torch()
            self._service = Service(folder, settings)
            atexit.register(self._service.close)
            log.info("\n".join(self._service.describe()))
            self._warm_up()
            self._service.telemetry = Telemetry(self._service.stats)
            atexit.register(self._service.telemetry.close)
            if front or settings.openai_port or settings.metrics_port:
                self._open_ports(settings, front)
        except SetupError:
            raise
        except Exception as error:
            log.exception("Set-up failed.")  # Cog shows the message alone
            raise SetupError(f"{type(error).__name__}: {error}") from error
        cancellation.install()
        if lifeline:
            lifeline.end_predictions = lambda: self._shut_down(settings.shutdown_seconds)
        # The engine's thread needs the GIL back soon after each kernel, and no pause in which the
        # collector walks all that torch has imported.
        sys.setswitchinterval(0.001)
        gc.freeze()
        gc.collect()  # Until it counts again, it lets garbage grow to a quarter of what is frozen.
        log.info("Set-up took %.1f s.", time.monotonic() - started)
        time.sleep(0.05)  # Cog's set-up log lacks the lines that are still on their way

    def _open_front(self, settings: Settings, lifeline: Lifeline) -> "Front":
        """Opens the one port before the model loads, so that the health check answers meanwhile."""
        from tokenmill.entrypoints.cog.front import Front
        from tokenmill.entrypoints.http.server import HttpServer

        assert self._tickets
        front = Front(settings, lifeline, self._tickets)
        atexit.register(HttpServer(socket.socket(fileno=lifeline.links.listener), front).close)
        return front

    def _open_ports(self, settings: Settings, front: "Front | None") -> None:
        # An image with no port of ours starts sooner without these.
        from tokenmill.entrypoints.http.app import create_app, create_metrics_app
        from tokenmill.entrypoints.http.server import HttpServer

        app = create_app(
            self._service,
            settings,
            uploads=front.uploads if front else None,
            is_stopping=lambda: self._is_shutting_down,
        )
        if port := settings.metrics_port:
            listener = listen(settings.metrics_host, port, "TOKENMILL_METRICS_PORT")
            self._metrics = HttpServer(listener, create_metrics_app(self._service, settings))
        if port := settings.openai_port:
            listener = listen(settings.openai_host, port, "TOKENMILL_OPENAI_PORT")
            self._openai = HttpServer(listener, app)
            log.info("The OpenAI API is at %s/v1", self._openai.url)
            # Cog's server waits only for its own callers before it ends the worker.
            atexit.register(self._shut_down, settings.shutdown_seconds)
        if front:
            front.add_routes(app)

    def is_healthy(self) -> bool:
        return not self._is_shutting_down and self._service.fault() is None

    async def predict(self, inputs: Mapping[str, object]) -> Iterator[str]:
        """Validates, then gives a plain generator, which Cog iterates on a thread of its own."""
        with ExitStack() as stack:
            if self._tickets:
                ticket = self._take_ticket(self._tickets)
                end_ticket = partial(self._tickets.end, ticket)
                stack.callback(end_ticket)
                caller, inputs = ticket.caller, {**inputs, **ticket.inputs}
                ticket.inputs.clear()
            else:
                caller, inputs = None, with_schemas_in_order(inputs)
            kind = prediction_class(inputs)
            prediction = kind(self._service, reads_text_files=True, caller=caller)
            stack.callback(self._report, prediction)
            if self._tickets:  # In an image, Cog's own lines are shown.
                stack.callback(_log_if_failed, ticket.id, prediction)
            if not cancellation.on_cancel(prediction.cancel):
                self._report_lost_cancels()
            try:
                output = await self._start(prediction, inputs)
            except RequestError as error:
                if "cancelled" in str(error).lower():
                    # Raised from here, Cog would take it for a cancel and drop the message.
                    return _failing(error)
                raise
            pieces = self._stream(prediction, output, stack.pop_all())
        if self._tickets:
            weakref.finalize(pieces, end_ticket)  # Cog may drop it unstarted, after a cancel.
        return _in_context(contextvars.copy_context(), pieces)

    def _take_ticket(self, tickets: Tickets) -> Ticket:
        scope: Any = cog.current_scope()
        if ticket := tickets.take(scope.context.get(CONTEXT_KEY, "")):
            return ticket
        raise RequestError(
            Code.INVALID_ARGUMENT, "This is Cog's private address. Call the server's own port."
        )

    async def _start(self, prediction: Prediction, inputs: Mapping[str, object]) -> Iterator[str]:
        if isinstance(prediction, TextPrediction):
            await prediction.start(inputs)
            return prediction.output()
        validated = await prediction.avalidate(inputs)
        return prediction.stream(validated, lambda: pause_among(len(self._streams)))

    def _stream(
        self, prediction: Prediction, output: Iterator[str], on_end: ExitStack
    ) -> Generator[str, None, None]:
        with on_end:
            self._streams.add(prediction)
            try:
                yield from output
            except CancelledError:
                raise cog.CancelationException from None
            finally:
                self._streams.discard(prediction)

    def _report(self, prediction: Prediction) -> None:
        prediction.close()
        scope: Any = cog.current_scope()
        # A copy, because a cancelled validation may still be adding to them.
        for name, value in prediction.metrics.copy().items():
            if isinstance(value, list):
                _record_list(scope, name, value)
            else:
                scope.record_metric(name, value)

    def _warm_up(self) -> None:
        """Takes both ways through the code once. Too short to enter the prefix cache."""
        if not self._service.generator:
            return
        self._service.generator.processor.warm_up()
        for inputs in (
            {"prompt": "a", "dry_run": True},
            {"prompt": "a", "prompt_template": "{prompt}", "max_tokens": 2},
        ):
            prediction = Prediction(self._service)
            try:
                list(prediction.stream(prediction.validate(inputs)))
            except RequestError as error:
                # A caller's error only means that a tiny limit has no room for this request.
                if error.code.is_server_fault:
                    raise SetupError(f"The model failed its first prediction. {error}") from None

    def _shut_down(self, grace_seconds: float) -> None:
        if self._is_shutting_down:
            return
        self._is_shutting_down = True
        log.info("Shutting down. Running predictions have %g s to finish.", grace_seconds)
        if self._openai:
            self._openai.stop_listening()
        self._service.close(grace_seconds)
        if self._openai:
            self._openai.close()
        deadline = time.monotonic() + _LAST_REPORT_SECONDS
        while self._streams and time.monotonic() < deadline:
            time.sleep(0.01)

    def _report_lost_cancels(self) -> None:
        if self._hears_cancels and coglet.server.active:
            self._hears_cancels = False
            log.error(
                "Cancels will not stop a stream: coglet %s starts predictions in a way that "
                "Tokenmill does not know. Install the release that requirements.txt names.",
                coglet.__version__,
            )


def forget_defaults(run: Callable[..., object]) -> None:
    """Cog has read the defaults. An omitted input now arrives as None, and can take the model's."""
    run.__defaults__ = (None,) * len(run.__defaults__ or ())


def _check_temporary_folder() -> None:
    """Without a writable one, Cog would report READY, and then fail every prediction."""
    try:
        PREDICTIONS_FOLDER.mkdir(parents=True, exist_ok=True)
        Path(tempfile.mkdtemp(dir=PREDICTIONS_FOLDER)).rmdir()
    except OSError as error:
        raise SetupError(
            f"Cog keeps temporary files in {PREDICTIONS_FOLDER}, which cannot be written: "
            f"{error.strerror}. With a read-only root, mount a writable /tmp, as by --tmpfs /tmp."
        ) from None


def _log_if_failed(prediction_id: str, prediction: Prediction) -> None:
    if prediction.error:
        log.info("Prediction %a failed: %s.", prediction_id, prediction.error.code)


def _record_list(scope: Any, name: str, items: list[Any]) -> None:
    # An item at a time, since the encoder holds the GIL until it is done.
    if sum(len(json.dumps(item)) + 1 for item in items) < _METRIC_BYTES:
        scope.record_metric(name, items)
        return
    for item in items:
        scope.record_metric(name, item, mode="append")
        time.sleep(0.0005)  # Cog cuts off an SSE reader that falls 1024 events behind


def _in_context(context: contextvars.Context, pieces: Generator[str, None, None]) -> Iterator[str]:
    """Cog finds the prediction that a metric or a log line belongs to in the context."""
    try:
        while (piece := context.run(next, pieces, None)) is not None:
            yield piece
    finally:
        context.run(pieces.close)


def _failing(error: RequestError) -> Iterator[str]:
    yield from ()
    raise error
