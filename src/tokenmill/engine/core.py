"""Launches the scheduler's steps, and turns their results and faults into events."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

from tokenmill.backends.step import (
    PAGE_SIZE,
    PendingTokens,
    Samples,
    SamplingMetadata,
    SamplingParams,
    Token,
)
from tokenmill.engine.adapter_slots import AdapterSlots
from tokenmill.engine.generation import FinishReason, Generation, Update, deliver_all
from tokenmill.engine.plan import Chunk, StepPlan, pack
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence, non_finite_error
from tokenmill.errors import DeviceLostError, RequestError, as_request_error, log_server_fault
from tokenmill.models.protocol import Model

logger = logging.getLogger(__name__)

_UNREAD = SamplingMetadata(SamplingParams())
"""The sampling metadata of a row whose token will not be used."""
_MASK_SECONDS = 0.005
_MASK_SHARE_OF_STEP = 0.2
"""A step waits for masks for the longer of these two, and then goes on without those sequences."""
_SYNCHRONOUS_TOKENS = 16


@dataclass(slots=True)
class _PendingStep:
    plan: StepPlan
    result: PendingTokens
    started: float


class EngineCore:
    """Used from the engine's thread alone. Only `DeviceLostError` and its own bugs escape it."""

    def __init__(
        self, model: Model, scheduler: Scheduler, wake: Callable[[], None] = lambda: None
    ) -> None:
        """`wake` is called, on any thread, when a late mask has come."""
        self._wake = wake
        self._held: dict[Sequence, list[Token]] = {}
        """The last token of each that awaits its mask, which will tell whether it has ended."""
        self._model = model
        self._scheduler = scheduler
        self.adapters = AdapterSlots(model)
        self._async_scheduling = model.info.limits.async_scheduling
        self._pending: deque[_PendingStep] = deque()
        self._outbox: list[tuple[Generation, Update | RequestError]] = []
        self._timed: dict[Sequence, float] = {}
        self._next_deadline = math.inf
        self._last_result_at = -math.inf

    @property
    def is_idle(self) -> bool:
        return not (self._pending or self._scheduler.running or self._scheduler.waiting)

    @property
    def awaits_masks(self) -> bool:
        return bool(self._held)

    def add(self, sequence: Sequence) -> None:
        for each in self.adapters.add(sequence):
            self._scheduler.add(each)
        deadline = sequence.request.deadline
        if deadline is not None:
            self._timed[sequence] = deadline
            self._next_deadline = min(self._next_deadline, deadline)

    def drop(self, sequence: Sequence) -> None:
        """Frees its pages at once: a step that still writes to them precedes any reuse."""
        sequence.is_finished = True
        self._timed.pop(sequence, None)
        self._held.pop(sequence, None)
        self._scheduler.remove(sequence)
        for each in self.adapters.remove(sequence):
            self._scheduler.add(each)

    def step(self) -> bool:
        """False if there was nothing to run or to read."""
        self._end_overdue()
        self._release_held()
        scheduler, is_ahead = self._scheduler, bool(self._pending)
        may_launch = not is_ahead or scheduler.can_plan_ahead(self._pending[0].plan)
        plan = scheduler.plan(is_ahead) if may_launch else None
        has_launched = plan and self._launch(plan)
        stays_ahead = has_launched and self._async_scheduling and len(self._pending) == 1
        self.deliver()
        if self._pending and not stays_ahead:
            self._finish_step()
        return is_ahead or bool(plan)

    def deliver(self) -> None:
        """Timed so that readers take the GIL while the model runs, and do not hold it up."""
        deliver_all(self._outbox)
        self._outbox.clear()

    def _launch(self, plan: StepPlan) -> bool:
        is_valid = True

        def samples_after_last_step() -> list[SamplingMetadata]:
            """Runs while the device computes this step's logits."""
            nonlocal is_valid
            is_valid = self._finish_step()
            return self._samples(plan) if is_valid else [_UNREAD] * len(batch.logit_rows)

        samples: Samples = samples_after_last_step
        if not (self._pending and any(each.needs_last_token for each in plan.decodes)):
            num_running = len(self._scheduler.running)
            samples = self._samples(plan)
            if len(self._scheduler.running) < num_running:
                # A constraint has failed, and its sequence has given up its pages.
                rest = plan.without_finished()
                return bool(rest) and self._launch(rest)
        started = time.perf_counter()
        try:
            batch = self.adapters.add_to(self._scheduler.cache.add_to(pack(plan), plan), plan)
            if not self._async_scheduling:
                self.deliver()
            result = self._model.launch(batch, samples)
        except DeviceLostError:
            raise
        except Exception as error:
            if self._pending:
                self._finish_step()
            self._recover(plan, error)
            return False
        plan.mark_launched()
        self._pending.append(_PendingStep(plan, result, started))
        if not is_valid:
            self._abandon_pending()
        return is_valid

    def _samples(self, plan: StepPlan) -> list[SamplingMetadata]:
        samples: list[SamplingMetadata] = []
        for sequence in plan.decodes:
            if sequence.awaited_mask:
                plan.unmasked.add(sequence)
            try:
                is_unread = sequence.is_finished or sequence.awaited_mask
                samples.append(_UNREAD if is_unread else sequence.output_sample())
            except Exception as error:
                self._fail(sequence, error, "applying the constraint")
                samples.append(_UNREAD)
        for chunk in plan.chunks:
            sequence, outputs = chunk.sequence, [_UNREAD] * chunk.num_outputs
            try:
                if outputs and not sequence.is_finished:
                    outputs = sequence.output_samples(chunk.draft)
            except Exception as error:
                self._fail(sequence, error, "applying the constraint")
            samples += map(sequence.scoring_sample, chunk.scored)
            samples += outputs
        return samples

    def _finish_step(self) -> bool:
        """Waits for the oldest running step and applies its tokens. False if it has failed."""
        step = self._pending.popleft()
        plan = step.plan
        try:
            tokens = step.result()
        except DeviceLostError:
            raise
        except Exception as error:
            self._abandon_pending()
            self._recover(plan, error)
            return False
        # A step that was launched ahead began when the one before it ended.
        started, self._last_result_at = max(step.started, self._last_result_at), time.perf_counter()
        held_before = set(self._held)
        self._apply_decodes(plan, tokens)
        first = len(plan.decodes)
        for chunk in plan.chunks:
            last = first + chunk.num_samples
            if not chunk.sequence.is_finished:
                try:
                    self._apply(chunk, tokens[first:last])
                except Exception as error:
                    self._fail(chunk.sequence, error, "choosing a token")
            first = last
        seconds = self._last_result_at - started
        self._scheduler.record(plan, seconds)
        if self._held:
            patience = max(_MASK_SECONDS, _MASK_SHARE_OF_STEP * seconds)
            self._await_masks(self._held.keys() - held_before, patience)
        return True

    def _await_masks(self, sequences: set[Sequence], seconds: float) -> None:
        masks = {each.awaited_mask: each for each in sequences if each.awaited_mask}
        for late in futures.wait(masks, seconds).not_done:
            masks[late].synchronous_until = len(masks[late].tokens) + _SYNCHRONOUS_TOKENS
            late.add_done_callback(lambda _: self._wake())
        self._release_held()

    def _release_held(self) -> None:
        for sequence in [s for s in self._held if s.awaited_mask and s.awaited_mask.done()]:
            tokens, sequence.awaited_mask = self._held.pop(sequence), None
            try:
                self._send(sequence, tokens, sequence.finish_reason())
            except Exception as error:
                self._fail(sequence, error, "applying the constraint")

    def _apply_decodes(self, plan: StepPlan, tokens: list[Token]) -> None:
        """What `_apply` does, for the case that sets the host's time for a step."""
        outbox, stats = self._outbox, self._scheduler.stats
        for sequence, token in zip(plan.decodes, tokens, strict=False):
            if sequence.is_finished:
                continue
            if sequence in plan.unmasked:
                self._scheduler.rewind(sequence, suspect=False)
                continue
            try:
                reason = sequence.append(token)
            except Exception as error:
                self._fail(sequence, error, "choosing a token")
                continue
            end = sequence.num_computed + 1
            if not end % PAGE_SIZE:
                self._scheduler.confirm(sequence, end)
            sequence.num_computed = end
            if sequence.num_launched == end:
                sequence.awaited_sample = None
            stats.output_tokens += 1
            if reason or sequence.awaited_mask:
                self._send(sequence, [token], reason)
            else:
                outbox.append((sequence.generation, Update([token])))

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
            for sequence in step.plan.without_finished().sequences:
                self._scheduler.rewind(sequence, suspect=False)

    def _recover(self, plan: StepPlan, error: Exception) -> None:
        """Tries again with less, until the request that is at fault stands alone."""
        rows = plan.num_rows
        # A model that keeps states would start again from an earlier one, and meet the same end.
        can_shrink = isinstance(error, MemoryError) and self._scheduler.cache.can_rewind
        sequences = plan.without_finished().sequences
        if len(plan) == 1 and (not can_shrink or plan.is_indivisible):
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
        elif sequence.awaited_mask:
            self._held[sequence] = tokens
            return
        self._outbox.append((sequence.generation, Update(tokens, reason)))

    def _fail(self, sequence: Sequence, error: Exception, doing: str) -> None:
        coded = as_request_error(error, doing)
        log_server_fault(coded, may_quote_caller=sequence.matcher is not None)
        self.drop(sequence)
        self._outbox.append((sequence.generation, coded))
