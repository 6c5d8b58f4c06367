"""Launches the scheduler's steps, and turns their results and faults into events."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass

from tokenmill.backends.step import PendingTokens, SamplingMetadata, Token
from tokenmill.engine.generation import FinishReason, Generation, Update, deliver_all
from tokenmill.engine.plan import Chunk, StepPlan, pack
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence, non_finite_error
from tokenmill.errors import DeviceLostError, RequestError, as_request_error, log_server_fault
from tokenmill.models.protocol import Model

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _PendingStep:
    plan: StepPlan
    result: PendingTokens
    started: float


class EngineCore:
    """Used from the engine's thread alone. Only `DeviceLostError` and its own bugs escape it."""

    def __init__(self, model: Model, scheduler: Scheduler) -> None:
        self._model = model
        self._scheduler = scheduler
        self._runs_ahead = model.info.limits.runs_ahead
        self._pending: deque[_PendingStep] = deque()
        self._outbox: list[tuple[Generation, Update | RequestError]] = []
        self._timed: dict[Sequence, float] = {}
        self._next_deadline = math.inf

    @property
    def is_idle(self) -> bool:
        return not (self._pending or self._scheduler.running or self._scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)
        deadline = sequence.request.deadline
        if deadline is not None:
            self._timed[sequence] = deadline
            self._next_deadline = min(self._next_deadline, deadline)

    def drop(self, sequence: Sequence) -> None:
        """Its pages are free at once: a step that still writes to them precedes any reuse."""
        sequence.is_finished = True
        self._timed.pop(sequence, None)
        self._scheduler.remove(sequence)

    def step(self) -> bool:
        """False if there was nothing to run or to read."""
        self._end_overdue()
        had_pending = bool(self._pending)
        plan = self._scheduler.plan() if self._may_launch() else StepPlan()
        had_plan = bool(plan)
        has_launched = self._launch(plan)
        stays_ahead = has_launched and self._runs_ahead and len(self._pending) == 1
        self.deliver()
        if self._pending and not stays_ahead:
            self._finish_step(self._pending.popleft())
        return had_plan or had_pending

    def deliver(self) -> None:
        """Timed so that readers take the GIL while the model runs, and do not hold it up."""
        deliver_all(self._outbox)
        self._outbox.clear()

    def _may_launch(self) -> bool:
        if not self._pending:
            return True
        has_drafts = any(chunk.draft for chunk in self._pending[0].plan)
        return not has_drafts and self._scheduler.can_plan_ahead()

    def _launch(self, plan: StepPlan) -> bool:
        samples = self._samples(plan)
        if not plan:
            return False
        started = time.perf_counter()
        try:
            batch = pack(plan)
            if not self._runs_ahead:
                self.deliver()
            result = self._model.launch(batch, samples)
        except DeviceLostError:
            raise
        except Exception as error:
            if self._pending:
                self._finish_step(self._pending.popleft())
            self._recover(plan, error)
            return False
        num_samples = 0
        for chunk in plan:
            num_samples += chunk.num_samples
            chunk.sequence.num_launched = chunk.end
            chunk.sequence.awaited_sample = num_samples - 1 if chunk.num_outputs else None
        self._pending.append(_PendingStep(plan, result, started))
        return True

    def _samples(self, plan: StepPlan) -> list[SamplingMetadata]:
        """Takes a sequence whose constraint fails out of the plan."""
        samples: list[SamplingMetadata] = []
        for chunk in list(plan):
            sequence = chunk.sequence
            try:
                outputs = sequence.output_samples(chunk.draft) if chunk.num_outputs else []
            except Exception as error:
                plan.chunks.remove(chunk)
                self._fail(sequence, error, "applying the constraint")
                continue
            if chunk.scored:
                samples += map(sequence.scoring_sample, chunk.scored)
            samples += outputs
        return samples

    def _finish_step(self, step: _PendingStep) -> None:
        try:
            tokens = step.result()
        except DeviceLostError:
            raise
        except Exception as error:
            self._abandon_pending()
            self._recover(step.plan, error)
            return
        now = time.perf_counter()
        self._scheduler.pacer.record(step.plan.work, step.plan.has_prefills, now - step.started)
        for later in self._pending:
            later.started = now
        first = 0
        for chunk in step.plan:
            last = first + chunk.num_samples
            if not chunk.sequence.is_finished:
                try:
                    self._apply(chunk, tokens[first:last])
                except Exception as error:
                    self._fail(chunk.sequence, error, "choosing a token")
            first = last

    def _apply(self, chunk: Chunk, sampled: list[Token]) -> None:
        sequence, stats = chunk.sequence, self._scheduler.stats
        for token in sampled[: len(chunk.scored)]:
            if token.logprob is None:
                raise non_finite_error()
            sequence.generation.prompt_logprobs.append(token)
        if not chunk.num_outputs:
            self._scheduler.confirm(sequence, chunk.end)
            if chunk.end == sequence.max_length:
                self._send(sequence, [], "length")
            return

        # Each row was sampled as it would be without a draft, so accepting changes nothing.
        outputs = sampled[len(chunk.scored) :]
        num_accepted = 0
        reason = sequence.append(outputs[0])
        for drafted in chunk.draft:
            if reason or drafted != outputs[num_accepted].id:
                break
            num_accepted += 1
            reason = sequence.append(outputs[num_accepted])
        if chunk.draft:
            self._scheduler.count_draft(chunk, num_accepted)
        if sequence.num_launched == chunk.end:
            sequence.num_launched += num_accepted
            sequence.awaited_sample = None
        self._scheduler.confirm(sequence, chunk.end + num_accepted)
        stats.output_tokens += num_accepted + 1
        self._send(sequence, outputs[: num_accepted + 1], reason)

    def _abandon_pending(self) -> None:
        """A step that was launched on the heels of a failed one is worth nothing."""
        while self._pending:
            step = self._pending.popleft()
            try:
                step.result()
            except DeviceLostError:
                raise
            except Exception:
                logger.debug("An abandoned step failed as well.")
            for chunk in step.plan:
                if not chunk.sequence.is_finished:
                    self._scheduler.rewind(chunk.sequence, suspect=False)

    def _recover(self, plan: StepPlan, error: Exception) -> None:
        """Tries again with less, until the request that is at fault stands alone."""
        rows = sum(chunk.num_rows for chunk in plan)
        # A model that keeps states would start from position 0 again, and meet the same end.
        can_shrink = isinstance(error, MemoryError) and self._scheduler.cache.can_rewind
        sequences = [chunk.sequence for chunk in plan if not chunk.sequence.is_finished]
        if rows == 1 or (len(plan) == 1 and not can_shrink):
            for sequence in sequences:
                self._fail(sequence, error, "running the model")
            return
        logger.warning("A step of %d tokens hit %s; retrying in parts.", rows, type(error).__name__)
        if can_shrink:
            self._scheduler.pacer.shrink_below(rows)
        for sequence in sequences:
            self._scheduler.rewind(sequence, suspect=not can_shrink or rows <= 2 * len(plan))

    def _end_overdue(self) -> None:
        now = time.monotonic()
        if now < self._next_deadline:
            return
        for sequence in [each for each, deadline in self._timed.items() if deadline <= now]:
            self._send(sequence, [], "time_limit")
        self._next_deadline = min(self._timed.values(), default=math.inf)

    def _send(self, sequence: Sequence, tokens: list[Token], reason: FinishReason | None) -> None:
        if reason:
            self.drop(sequence)
        self._outbox.append((sequence.generation, Update(tokens, reason)))

    def _fail(self, sequence: Sequence, error: Exception, doing: str) -> None:
        coded = as_request_error(error, doing)
        log_server_fault(coded, may_quote_caller=sequence.matcher is not None)
        self.drop(sequence)
        self._outbox.append((sequence.generation, coded))
