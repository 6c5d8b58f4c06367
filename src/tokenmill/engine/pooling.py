"""The engine of an embedder or a reranker: packs the texts of all requests into steps."""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Container, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from tokenmill.engine.scheduler import EngineStats
from tokenmill.errors import Code, DeviceLostError, RequestError, as_request_error, log_server_fault
from tokenmill.models.protocol import Floats, PoolingModel, Text

_SMALL_REQUEST = 16
"""So few texts are never refused for what larger requests have queued."""
_TEXTS_PER_PLACE = 16
"""The queue holds this many texts for each request that it has room for."""
_JOIN_SECONDS = 10.0
_STALL_SECONDS = 120.0
_SHUTTING_DOWN = "The server is shutting down. A retry on another server can help."


@dataclass(eq=False, slots=True)
class _Job:
    texts: Sequence[Text]
    results: Floats
    caller: str | None
    future: Future[Floats] = field(default_factory=Future)
    num_taken: int = 0
    num_done: int = 0


_Step = list[tuple[_Job, int]]
"""Each text, as its request and its index there."""


class PoolingEngine:
    """Callers get equal shares of the tokens, as do one caller's requests. Safe on any thread."""

    def __init__(self, model: PoolingModel, max_queue: int) -> None:
        """Owns the model. `max_queue` is for each caller, so that none can lock another out."""
        self._model, self._max_queue = model, max_queue
        self._changed = threading.Condition()
        self._live: set[_Job] = set()
        self._queue: list[tuple[int, int, _Job]] = []
        """A heap, by the `_clock` at which each one's next text is due."""
        self._clock, self._arrivals = 0, count()
        self._num_jobs, self._num_texts = Counter[str | None](), Counter[str | None]()
        self._num_running = self._num_tokens = 0
        self._refusal: str | None = None
        self._fault: str | None = None
        self._has_stopped, self._moved_at = False, 0.0
        self._thread = threading.Thread(target=self._loop, name="tokenmill-pooling", daemon=True)
        self._thread.start()

    def submit(self, texts: Sequence[Text], caller: str | None = None) -> Future[Floats]:
        """Gives a row for each text, or a `RequestError`. Cancelling the future ends the work."""
        job = _Job(texts, np.empty((len(texts), self._model.width), np.float32), caller)
        if not texts:
            job.future.set_result(job.results)
            return job.future
        with self._changed:
            if self._refusal:
                raise RequestError(Code.ENGINE_ERROR, self._refusal)
            is_full = self._num_texts[caller] >= self._max_queue * _TEXTS_PER_PLACE
            if self._num_jobs[caller] >= self._max_queue or (
                is_full and len(texts) > _SMALL_REQUEST
            ):
                raise RequestError(
                    Code.OVERLOADED, "The queue is full. A retry in a moment can help."
                )
            self._live.add(job)
            self._num_jobs[caller] += 1
            self._num_texts[caller] += len(texts)
            self._enqueue(job)
            job.future.add_done_callback(lambda _: self._retire(job))
            self._changed.notify_all()
        return job.future

    def stats(self) -> EngineStats:
        running = min(self._num_running, len(self._live))
        return EngineStats(len(self._live) - running, running, prompt_tokens=self._num_tokens)

    def fault(self) -> str | None:
        if self._num_running and time.monotonic() - self._moved_at > _STALL_SECONDS:
            return "An encoder is stuck in one step."
        return self._fault

    def shutdown(self, grace_seconds: float = 0.0) -> None:
        """Lets requests run on for the grace period, and fails those that are left."""
        with self._changed:
            self._refusal = self._refusal or _SHUTTING_DOWN
            self._changed.wait_for(lambda: not self._live, grace_seconds)
        self._stop(self._refusal)
        self._thread.join(_JOIN_SECONDS)

    def _enqueue(self, job: _Job) -> None:
        due = self._clock + len(job.texts[job.num_taken].token_ids) * self._num_jobs[job.caller]
        heapq.heappush(self._queue, (due, next(self._arrivals), job))

    def _retire(self, job: _Job) -> None:
        with self._changed:
            self._live.remove(job)
            self._num_jobs[job.caller] -= 1
            self._num_texts[job.caller] -= len(job.texts)
            if job.num_taken < len(job.texts):
                self._queue = sorted(each for each in self._queue if each[2] is not job)
            if self._refusal:
                self._changed.notify_all()

    def _loop(self) -> None:
        try:
            while self._wait_for_work():
                self._run(self._take(), may_pause=True)
        except BaseException as error:
            self._fault = (
                str(error) if isinstance(error, DeviceLostError) else "The engine has crashed."
            )
            log_server_fault(as_request_error(error, "running an encoder"))
            self._stop(f"{self._fault} This server needs a restart; a retry on another can help.")
        finally:
            self._model.close()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._num_running = 0
            self._changed.wait_for(lambda: self._queue or self._has_stopped)
        return not self._has_stopped

    def _take(self, paused: Container[_Job] = ()) -> _Step:
        """A text that is longer than a step has one to itself, but not in another's pause."""
        limits, passed_over = self._model.info.limits, []
        step: _Step = []
        room = limits.max_tokens
        with self._changed:
            while self._queue and len(step) < limits.max_sequences:
                due, _, job = self._queue[0]
                length = len(job.texts[job.num_taken].token_ids)
                if paused and (job in paused or length > limits.max_tokens):
                    passed_over.append(heapq.heappop(self._queue))
                    continue
                if step and length > room:
                    break
                heapq.heappop(self._queue)
                step.append((job, job.num_taken))
                room, self._clock = room - length, max(self._clock, due)
                job.num_taken += 1
                if job.num_taken < len(job.texts):
                    self._enqueue(job)
            for each in passed_over:
                heapq.heappush(self._queue, each)
        return step

    def _run(self, step: _Step, may_pause: bool = False) -> None:
        if not step:
            return
        jobs, texts = {job for job, _ in step}, [job.texts[index] for job, index in step]
        self._moved_at, self._num_running, own_until = time.monotonic(), len(jobs), 0.0

        def pause() -> None:
            """Other requests get up to half of the time, however long this step is."""
            nonlocal own_until
            self._moved_at = started = time.monotonic()
            if all(job.future.done() for job in jobs):
                raise CancelledError
            if may_pause and started >= own_until:
                self._run(self._take(jobs))
                own_until = 2 * time.monotonic() - started

        try:
            results = self._model.run(texts, pause)
        except CancelledError:
            return
        except DeviceLostError:
            raise
        except Exception as error:
            if len(step) == 1:
                _fail(step[0][0], as_request_error(error, "encoding a text"))
            for each in step if len(step) > 1 else ():
                self._run([each], may_pause)
            return
        self._num_tokens += sum(len(text.token_ids) for text in texts)
        self._deliver(step, results)

    def _deliver(self, step: _Step, results: Floats) -> None:
        for (job, index), result in zip(step, results, strict=True):
            if not np.isfinite(result).all():
                cause = "The model gave numbers that are not finite. Its weights may be damaged."
                _fail(job, RequestError(Code.ENGINE_ERROR, cause))
            job.results[index] = result
            job.num_done += 1
            if job.num_done == len(job.texts):
                with suppress(InvalidStateError):
                    job.future.set_result(job.results)

    def _stop(self, message: str) -> None:
        with self._changed:
            self._refusal, self._has_stopped = message, True
            for job in list(self._live):
                _fail(job, RequestError(Code.ENGINE_ERROR, message))
            self._changed.notify_all()


def _fail(job: _Job, error: RequestError) -> None:
    with suppress(InvalidStateError):  # It has been cancelled, or has failed already.
        job.future.set_exception(error)
