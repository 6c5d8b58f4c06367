"""An output's progress through a grammar, and the workers that compute its masks."""

from __future__ import annotations

import re
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue

import numpy as np

from tokenmill.backends.step import Ints
from tokenmill.children import Cancelled, Child, ChildEndedError, ForkServer
from tokenmill.errors import Code, RequestError
from tokenmill.grammar.masks import MAX_BYTES, TOKEN_SECONDS, Mask, Step

_MAX_REASON = 200
_OUTPUTS_PER_WORKER = 16
_WORKERS_PER_GRAMMAR = 3
"""So that one request, however many outputs it has, takes a bounded share of the machine."""
_SHARE_BYTES = MAX_BYTES // _OUTPUTS_PER_WORKER
_MAX_COPIED_BYTES = MAX_BYTES // 8
"""In a larger process, a draft's copy of an output would be slow, and might not fit."""
_MAX_IDLE = 16
_MAX_IDLE_BYTES = 64 << 20
_MAX_BUSY_BYTES = 2 << 30
_numbers = count()


def bad_constraint(input_name: str, reason: str) -> RequestError:
    return RequestError(
        Code.BAD_CONSTRAINT, f"{input_name} cannot be enforced: {reason}. Change or simplify it."
    )


def reason_in(report: str) -> str:
    """The one line of llguidance's report that says why. The others quote the grammar."""
    lines = report.strip().splitlines() or ["no reason is known"]
    line = next((line for line in lines if line.startswith("error: ")), lines[0])
    if "NoExtension" in line:
        return "no text can satisfy it"
    line = re.sub(r'^error: |^at \d+\(\d+\): | ".*" \(in regex\)', "", line)
    return line[:_MAX_REASON].rstrip(". ")


@dataclass(slots=True, eq=False)
class _Output:
    """All that a new process needs to take an output over."""

    input_name: str
    number: int = field(default_factory=_numbers.__next__)
    token_ids: list[int] = field(default_factory=list)
    num_bytes: int = 0
    """How much the present process has grown by for it."""
    has_lost_a_process: bool = False
    failure: Exception | None = None
    copied_from: tuple[_Output, int] | None = None
    """For a draft's copy: the output that it follows, and how many tokens that had."""


_Job = tuple[_Output, int, "Future[Mask] | None"]
"""Asks for the mask after so many tokens. Without a future, it says that the output has ended."""


class GrammarMatcher:
    """Implements `engine.request.Matcher`. Until its first token it needs no worker."""

    def __init__(self, workers: Workers, source: str, first: Mask, input_name: str) -> None:
        self._workers, self._source = workers, source
        self._output = _Output(input_name)
        self._worker: Worker | None = None
        self._mask: Future[Mask] = Future()
        self._mask.set_result(first)

    def allowed(self) -> Ints:
        return np.frombuffer(bytearray(self._mask.result().bits), np.int32)

    def accept(self, token_id: int) -> Future[Mask]:
        worker = self._worker or self._join(self._workers.assign(self._source))
        self._output.token_ids.append(token_id)
        self._mask = Future()
        worker.jobs.put((self._output, len(self._output.token_ids), self._mask))
        return self._mask

    def is_complete(self) -> bool:
        return self._mask.result().is_complete

    def copy(self) -> GrammarMatcher | None:
        own, worker = self._output, self._worker
        if worker and worker.num_bytes > _MAX_COPIED_BYTES:
            return None
        other = GrammarMatcher(self._workers, self._source, self._mask.result(), own.input_name)
        other._output.token_ids = own.token_ids[:]
        if worker:
            other._output.copied_from = own, len(own.token_ids)
            other._join(self._workers.share(worker))
        return other

    def _join(self, worker: Worker) -> Worker:
        weakref.finalize(self, worker.jobs.put, (self._output, 0, None))
        self._worker = worker
        return worker


class Workers:
    """The workers of all grammars, of which some idle ones are kept. Safe on any thread."""

    def __init__(self, forks: ForkServer, encode: Callable[[str], list[int]]) -> None:
        self.forks, self.encode = forks, encode
        self._lock = threading.Lock()
        self._all: list[Worker] = []
        """The one that was used last comes last."""

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self._all)

    def try_out(self, source: str, cancelled: Cancelled, is_crowded: bool) -> Mask:
        """Compiles a new grammar, and gives its first mask. Raises `ChildEndedError`.

        One of a crowd lets the engine go first, so the crowd comes no faster than it is served.
        """
        worker = Worker(self, source)
        first = worker.compile(cancelled, is_new=True, gives_way=is_crowded)
        if not first.objection:
            with self._lock:
                self._start(worker)
                # A grammar's outputs gather on few workers, which compute their masks in batches.
                if sum(each.source == source for each in self._all) > 1:
                    self._all.pop().jobs.put(None)
            self.release(worker, 0)
        return first

    def assign(self, source: str) -> Worker:
        with self._lock:
            own = [each for each in self._all if each.source == source]
            worker = min(own, key=lambda each: each.num_outputs, default=None)
            may_add = len(own) < _WORKERS_PER_GRAMMAR
            if not worker or (worker.num_outputs >= _OUTPUTS_PER_WORKER and may_add):
                self._start(worker := Worker(self, source))
            worker.num_outputs += 1
            return worker

    def share(self, worker: Worker) -> Worker:
        """Counts one more output on a worker that has one."""
        with self._lock:
            worker.num_outputs += 1
        return worker

    def release(self, worker: Worker, num_outputs: int) -> None:
        with self._lock:
            worker.num_outputs -= num_outputs
            self._all.sort(key=lambda each: each is worker)
            idle = deque(each for each in self._all if not each.num_outputs)
            while len(idle) > _MAX_IDLE or sum(each.num_bytes for each in idle) > _MAX_IDLE_BYTES:
                self._all.remove(idle[0])
                idle.popleft().jobs.put(None)

    def close(self) -> None:
        with self._lock:
            for worker in self._all:
                worker.jobs.put(None)
            self._all = []
        self.forks.close()

    def _start(self, worker: Worker) -> None:
        threading.Thread(target=worker.serve, name="tokenmill-masks", daemon=True).start()
        self._all.append(worker)


class Worker:
    """A thread that keeps a process of masks.py, and starts another if that one ends."""

    def __init__(self, workers: Workers, source: str) -> None:
        self.source = source
        self.jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self.num_outputs = self.num_bytes = 0
        self._workers = workers
        self._child: Child | None = None
        self._num_sent: dict[_Output, int] = {}
        """How many tokens of each output the process has."""
        self._goes_singly = False
        """Once a process has ended amid several steps, each is sent alone, to show the cause."""

    def compile(
        self, cancelled: Cancelled = lambda: False, is_new: bool = False, gives_way: bool = False
    ) -> Mask:
        try:
            self._child = self._workers.forks.fork()
            if gives_way:
                self._child.give_way()
            self._child.send((self.source, is_new))
            [first] = self._receive(cancelled)
            self.num_bytes = first.process_bytes
        except BaseException:
            self._end_process()
            raise
        if first.objection:
            self._end_process()
        return first

    def serve(self) -> None:
        while job := self.jobs.get():
            jobs = deque([job])
            while not self.jobs.empty() and (job := self.jobs.get()):
                jobs.append(job)
            if num_ended := sum(future is None for _, _, future in jobs):
                self._workers.release(self, num_ended)
            while jobs:
                batch = deque(jobs.popleft() for _ in range(1 if self._goes_singly else len(jobs)))
                try:
                    self._run(batch)
                except Exception as error:
                    if isinstance(error, ChildEndedError) and len(batch) > 1:
                        self._goes_singly = True
                    else:
                        self._blame(batch[0][0], error)
                    self._end_process()
                    jobs = batch + jobs
            if not job:
                break
        self._end_process()

    def _run(self, jobs: deque[_Job]) -> None:
        """Takes each job off `jobs` once it is done."""
        steps: list[Step] = []
        for job in list(jobs):
            output, num_tokens, future = job
            if future and not output.failure:
                steps.append(self._step(output, num_tokens))
                continue
            jobs.remove(job)
            if future:
                future.set_exception(output.failure)
            if self._num_sent.pop(output, None):
                steps.append((output.number, None, None))
        if jobs and not self._child and (objection := self.compile().objection):
            raise RuntimeError(f"A grammar no longer compiles: {reason_in(objection)}.")
        if self._child and steps:
            self._child.send(steps)
        for mask in self._receive() if jobs else ():
            (output, _, future), before = jobs[0], self.num_bytes
            self.num_bytes = mask.process_bytes
            output.num_bytes += self.num_bytes - before
            has_grown = self.num_bytes > max(before, _SHARE_BYTES)
            if has_grown and self._workers.num_bytes > _MAX_BUSY_BYTES:
                raise _no_room()
            assert future
            jobs.popleft()
            if mask.objection:  # llguidance's own words may quote the output.
                reason = "it is too complex to follow, or no token can continue the output"
                future.set_exception(bad_constraint(output.input_name, reason))
            else:
                future.set_result(mask)

    def _step(self, output: _Output, num_tokens: int) -> Step:
        """A copy reads all of its tokens only if this process lacks its original as it was."""
        sent, number = self._num_sent.get(output, 0), None
        if not sent and output.copied_from:
            original, length = output.copied_from
            if self._num_sent.get(original) == length:
                sent, number = length, original.number
        self._num_sent[output] = num_tokens
        return output.number, output.token_ids[sent:num_tokens], number

    def _receive(self, cancelled: Cancelled = lambda: False) -> list[Mask]:
        assert self._child
        while isinstance(message := self._child.receive(cancelled), str):
            self._child.send(self._workers.encode(message))
        return list(message)

    def _blame(self, output: _Output, error: Exception) -> None:
        """Fails at most one output, since the others can go on in the next process."""
        if not isinstance(error, ChildEndedError):
            output.failure = error.with_traceback(None)
        elif not error.is_over_limit:
            output.failure = error.with_traceback(None) if output.has_lost_a_process else None
            output.has_lost_a_process = True
        else:
            is_own_fault = True
            if error.is_out_of_memory:
                output.num_bytes += MAX_BYTES - self.num_bytes
                output = max(self._num_sent, key=lambda each: each.num_bytes, default=output)
                is_own_fault = output.num_bytes >= _SHARE_BYTES or len(self._num_sent) == 1
            reason = f"following it takes more than {TOKEN_SECONDS} s a token, or too much memory"
            output.failure = (
                bad_constraint(output.input_name, reason) if is_own_fault else _no_room()
            )

    def _end_process(self) -> None:
        if self._child:
            self._child.close()
        for output in self._num_sent:
            output.num_bytes = 0
        self._child, self._num_sent, self.num_bytes = None, {}, 0


def _no_room() -> RequestError:
    return RequestError(
        Code.OVERLOADED, "The constraints that are running use too much memory. A retry can help."
    )
