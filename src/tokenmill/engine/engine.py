"""The engine's loop and watchdog, and the methods through which other threads reach them."""

import logging
import threading
import time
from dataclasses import dataclass, replace
from queue import SimpleQueue

from tokenmill.engine.core import EngineCore
from tokenmill.engine.generation import Generation
from tokenmill.engine.kv_cache import KVCacheManager
from tokenmill.engine.ngram_proposer import NgramProposer
from tokenmill.engine.request import Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.stats import EngineStats
from tokenmill.errors import Code, DeviceLostError, RequestError, as_request_error, log_server_fault
from tokenmill.models.protocol import Model

logger = logging.getLogger(__name__)

_JOIN_SECONDS = 10.0
_TOKENS_PER_STALL = 256


@dataclass(frozen=True, slots=True)
class EngineOptions:
    kv_cache_tokens: int | None = None
    prefix_cache: bool = True
    speculation: bool = True
    max_queue: int = 1024
    stall_seconds: float = 120.0
    """After this long in one step, the engine fails every request and the health check."""


class Engine:
    """Every method is safe on any thread."""

    def __init__(self, model: Model, options: EngineOptions | None = None) -> None:
        self._options = options = options or EngineOptions()
        self._model = model
        self._cache = KVCacheManager(
            model, options.kv_cache_tokens, prefix_cache=options.prefix_cache
        )
        self.context_length = self._cache.context_length
        proposer = NgramProposer() if options.speculation else None
        self._scheduler = Scheduler(model.info, self._cache, proposer)
        self._core = EngineCore(model, self._scheduler)
        self._inbox: SimpleQueue[tuple[Sequence, bool] | None] = SimpleQueue()
        """A sequence and whether it is arriving or leaving; None only wakes the loop."""
        self._changed = threading.Condition()
        self._live: dict[Generation, Sequence] = {}
        self._refusal: str | None = None
        self._fault: str | None = None
        self._has_stopped = False
        self._num_turns = 0
        self._threads = [
            threading.Thread(target=self._loop, name="tokenmill-engine", daemon=True),
            threading.Thread(target=self._watch, name="tokenmill-watchdog", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, request: Request) -> Generation:
        if not 0 < len(request.token_ids) < self.context_length or request.max_tokens < 1:
            raise ValueError("The request was not validated against the served context.")
        generation = Generation(self._cancel, self._retire)
        try:
            sequence = Sequence(request, generation, self.context_length)
        except Exception as error:
            raise as_request_error(error, "starting the request") from error
        with self._changed:
            if self._refusal:
                raise RequestError(Code.ENGINE_ERROR, self._refusal)
            if self._num_waiting() >= self._options.max_queue:
                raise RequestError(
                    Code.OVERLOADED,
                    f"The queue is full, with {self._options.max_queue} requests waiting. "
                    "A retry in a moment can help.",
                )
            if not self._live:
                self._changed.notify_all()
            self._live[generation] = sequence
            self._inbox.put((sequence, True))
        return generation

    def stats(self) -> EngineStats:
        return replace(
            self._scheduler.stats,
            num_waiting=self._num_waiting(),
            num_running=len(self._scheduler.running),
            num_pages_in_use=self._cache.pool.num_held,
        )

    def fault(self) -> str | None:
        """Why no request can be served any more, if that is so."""
        if not self._has_stopped:
            try:
                self._model.check_alive()
            except DeviceLostError as error:
                self._die(str(error), error)
        return self._fault

    def shutdown(self, grace_seconds: float = 0.0) -> None:
        """Lets requests run on for the grace period, and fails those that are left."""
        message = "The server is shutting down. A retry on another server can help."
        with self._changed:
            self._refusal = self._refusal or message
            self._changed.wait_for(lambda: not self._live, grace_seconds)
        self._stop(message)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _num_waiting(self) -> int:
        return max(0, len(self._live) - len(self._scheduler.running))

    def _cancel(self, generation: Generation) -> None:
        if sequence := self._live.get(generation):
            self._inbox.put((sequence, False))

    def _retire(self, generation: Generation) -> None:
        with self._changed:
            self._live.pop(generation, None)
            if not self._live:
                self._changed.notify_all()

    def _loop(self) -> None:
        try:
            while not self._has_stopped:
                self._read_inbox()
                self._core.step()
                self._num_turns += 1
        except DeviceLostError as error:
            self._die(str(error), error)
        except BaseException as error:
            self._die("The engine has crashed.", error)
        finally:
            self._model.close()

    def _read_inbox(self) -> None:
        core = self._core
        while not self._inbox.empty() or (core.is_idle and not self._has_stopped):
            if core.is_idle:
                core.deliver()
            message = self._inbox.get()
            if message is None:
                continue
            sequence, is_arriving = message
            if is_arriving:
                core.add(sequence)
            else:
                core.drop(sequence)
                self._retire(sequence.generation)
            # An idle engine must not keep the last request's images alive.
            del message, sequence

    def _watch(self) -> None:
        """Counts its own ticks, not the clock, so that a paused process is not taken for stuck."""
        tick = min(1.0, self._options.stall_seconds / 4)
        last_turn, stalled = -1, 0.0
        while not self.fault():
            with self._changed:
                self._changed.wait_for(lambda: self._live or self._has_stopped)
                was_idle = self._changed.wait_for(lambda: not self._live, tick)
            if self._has_stopped:
                return
            has_moved = was_idle or self._num_turns != last_turn
            last_turn, stalled = self._num_turns, 0.0 if has_moved else stalled + tick
            if stalled >= self._stall_seconds():
                reason = f"The engine has been stuck in one step for {stalled:.0f} seconds."
                self._die(reason, TimeoutError(reason))

    def _stall_seconds(self) -> float:
        """A model that keeps states may have to prefill all of its sequences in one step."""
        if self._cache.can_rewind:
            return self._options.stall_seconds
        num_tokens = sum(len(each.tokens) for each in list(self._scheduler.running))
        return self._options.stall_seconds * max(1.0, num_tokens / _TOKENS_PER_STALL)

    def _die(self, reason: str, cause: BaseException) -> None:
        if self._has_stopped:
            return
        self._fault = reason
        message = f"{reason} This server needs a restart; a retry on another can help."
        error = RequestError(Code.ENGINE_ERROR, message)
        error.__cause__ = cause
        log_server_fault(error)
        self._stop(message)

    def _stop(self, message: str) -> None:
        with self._changed:
            self._refusal = message
            self._has_stopped = True
            for generation in list(self._live):
                generation.deliver(RequestError(Code.ENGINE_ERROR, message))
            self._changed.notify_all()
        self._inbox.put(None)
