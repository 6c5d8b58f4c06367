"""The engine's loop and watchdog, and the methods through which other threads reach them."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue

from tokenmill.backends.step import CacheBudget
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.cache.sizes import share_memory
from tokenmill.engine.core import EngineCore
from tokenmill.engine.generation import Generation, deliver_all
from tokenmill.engine.request import Request
from tokenmill.engine.request_queue import LARGE_GROUP
from tokenmill.engine.scheduler import EngineStats, Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.spans import check_spans
from tokenmill.engine.speculation.draft_proposer import DraftProposer
from tokenmill.engine.speculation.draft_runner import DraftModelRunner, SharedCacheRunner
from tokenmill.engine.speculation.ngram_proposer import NgramProposer
from tokenmill.engine.speculation.speculator import Proposer
from tokenmill.errors import (
    Code,
    DeviceLostError,
    RequestError,
    SetupError,
    as_request_error,
    log_server_fault,
)
from tokenmill.models.protocol import Drafter, KVCacheSpec, Model

logger = logging.getLogger(__name__)

_JOIN_SECONDS = 10.0
_TOKENS_PER_STALL = 256
_EMPTY_STEP_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class EngineOptions:
    kv_cache_tokens: int | None = None
    prefix_cache: bool = True
    prefix_cache_tokens: int | None = None
    """The most that idle pages may hold. None follows the free memory."""
    memory_share: float = 1.0
    """Its share of the host's free memory. Unused pages cost nothing, so replicas all count it."""
    speculation: bool = True
    max_queue: int = 1024
    stall_seconds: float = 120.0
    """After this long in one step, the engine fails every request and the health check."""


class Engine:
    """Every method is safe on any thread."""

    def __init__(
        self,
        model: Model,
        options: EngineOptions | None = None,
        draft: Model | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        """Owns the model and the draft model, whose tokens are the same, once it has started."""
        self._options = options = options or EngineOptions()
        self._model = model
        self._draft = draft
        open_cache = partial(
            KVCacheManager,
            num_tokens=options.kv_cache_tokens,
            prefix_cache=options.prefix_cache,
            prefix_cache_tokens=options.prefix_cache_tokens,
        )
        proposer: Proposer | None = NgramProposer() if options.speculation else None
        budget, vocab_size = _own_budget(model, options), model.info.vocab_size
        if draft:
            _check_draft(model, draft)
            budget, draft_budget = share_memory(budget, draft.cache_budget())
            runner = DraftModelRunner(draft, open_cache(draft, budget=draft_budget), vocab_size)
            proposer = DraftProposer(runner, vocab_size)
        self._cache = open_cache(model, budget=budget)
        if drafter:
            shared = SharedCacheRunner(drafter, model.info, self._cache)
            proposer = DraftProposer(shared, vocab_size)
        self.context_length = self._cache.context_length
        self._scheduler = Scheduler(model.info, self._cache, proposer)
        self._core = EngineCore(model, self._scheduler, lambda: self._inbox.put([]))
        self._inbox: SimpleQueue[list[Sequence] | Sequence] = SimpleQueue()
        """Sequences that arrive together, or one that is cancelled."""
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
        return self.submit_all([request])[0]

    def submit_all(self, requests: Iterable[Request]) -> list[Generation]:
        """Admits all or none. Those with the same prompt compute its full pages once."""
        sequences = [self._new_sequence(request) for request in requests]
        for sequence in sequences:
            if sequence.request.group is None:
                sequence.group = sequences[0].group
        limit = self._options.max_queue
        if len(sequences) > limit:
            raise RequestError(
                Code.INVALID_ARGUMENT,
                f"This asks for {len(sequences)} answers at once, and the queue holds {limit}. "
                "Split it into smaller requests.",
            )
        self._cache.share_prompts(sequences)
        with self._changed:
            if self._refusal:
                raise RequestError(Code.ENGINE_ERROR, self._refusal)
            excess = self._num_waiting() + len(sequences) - limit
            if excess > 0 and excess > self._num_uncounted(sequences):
                raise RequestError(
                    Code.OVERLOADED, "The queue is full. A retry in a moment can help."
                )
            if not self._live:
                self._changed.notify_all()
            self._live |= {sequence.generation: sequence for sequence in sequences}
            self._inbox.put(sequences)
        return [sequence.generation for sequence in sequences]

    def stats(self) -> EngineStats:
        windows, states = self._cache.windows, self._cache.states
        return replace(
            self._scheduler.stats,
            num_waiting=self._num_waiting(),
            num_running=len(self._scheduler.running),
            num_pages_in_use=self._cache.pool.num_held,
            num_window_pages_in_use=windows.pool.num_held if windows else 0,
            num_states_in_use=states.pool.num_held if states else 0,
            num_adapter_slots_in_use=self._core.adapters.num_in_use,
        )

    def is_idle(self) -> bool:
        return not self._live

    def num_queued(self) -> int:
        """The waiting sequences that count against a newcomer."""
        with self._changed:
            num_waiting = self._num_waiting()
            is_roomy = num_waiting <= self._options.max_queue // 2
            return num_waiting if is_roomy else num_waiting - max(0, self._num_uncounted([]))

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

    def _new_sequence(self, request: Request) -> Sequence:
        longest = self.context_length - (request.max_tokens > 0)
        if not 0 < len(request.token_ids) <= longest or request.max_tokens < 0:
            raise ValueError("The request was not validated against the served context.")
        if request.adapter and not self._model.info.num_adapter_slots:
            raise ValueError("The request has an adapter, and the model takes none.")
        check_spans(request, self._model.info.limits.max_tokens)
        try:
            return Sequence(request, Generation(self._cancel, self._retire), self.context_length)
        except Exception as error:
            raise as_request_error(error, "starting the request") from error

    def _num_waiting(self) -> int:
        return max(0, len(self._live) - len(self._scheduler.running))

    def _num_uncounted(self, newcomers: list[Sequence]) -> int:
        """Against others, the largest group counts as at most half of the queue."""
        own = {each.group for each in newcomers}
        sizes = Counter(each.group for each in self._live.values() if each.group not in own)
        return max(sizes.values(), default=0) - max(LARGE_GROUP, self._options.max_queue // 2)

    def _cancel(self, generation: Generation) -> None:
        if sequence := self._live.get(generation):
            self._inbox.put(sequence)

    def _retire(self, generation: Generation) -> None:
        with self._changed:
            self._live.pop(generation, None)
            if not self._live:
                self._changed.notify_all()

    def _loop(self) -> None:
        try:
            while not self._has_stopped:
                self._read_inbox()
                if self._core.step():
                    self._num_turns += 1
                elif not self._core.is_idle:
                    # Nothing can run. If that lasts, and no mask is the cause, it is a stall.
                    self._num_turns += self._core.awaits_masks
                    with suppress(Empty):
                        self._handle(self._inbox.get(timeout=_EMPTY_STEP_SECONDS))
        except DeviceLostError as error:
            self._die(str(error), error)
        except BaseException as error:
            self._die("The engine has crashed.", error)
        finally:
            self._model.close()
            if self._draft:
                self._draft.close()

    def _read_inbox(self) -> None:
        core = self._core
        while not self._inbox.empty() or (core.is_idle and not self._has_stopped):
            if core.is_idle:
                core.deliver()
            self._handle(self._inbox.get())

    def _handle(self, message: list[Sequence] | Sequence) -> None:
        if isinstance(message, list):
            for sequence in message:
                self._core.add(sequence)
        else:
            self._core.drop(message)
            self._retire(message.generation)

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
        if self._cache.can_branch:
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
            deliver_all([(each, RequestError(Code.ENGINE_ERROR, message)) for each in self._live])
            self._changed.notify_all()
        self._inbox.put([])


def _own_budget(model: Model, options: EngineOptions) -> CacheBudget:
    budget = model.cache_budget()
    if options.kv_cache_tokens or not model.info.limits.has_lazy_pages:
        return budget
    return replace(budget, num_bytes=int(budget.num_bytes * options.memory_share))


def _check_draft(model: Model, draft: Model) -> None:
    for role, each in (("served model", model), ("draft model", draft)):
        if KVCacheSpec.STATE in each.info.kv_cache_specs:
            raise SetupError(
                f"TOKENMILL_DRAFT_MODEL cannot be used: the {role} runs one request at a time "
                "through transformers, which cannot take a rejected token back. Unset it."
            )
