"""Decides when drafts are worth their rows, and adds them to a step."""

from typing import Protocol

from tokenmill.backends.step import StepLimits
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.lookahead import mask_deadline
from tokenmill.engine.pacing import Budget
from tokenmill.engine.plan import Chunk, StepPlan
from tokenmill.engine.sequence import Sequence

_MAX_COUNTED = 4
"""Later tokens of a draft are too seldom accepted to count towards its worth."""
_ASKED_PER_STEP = 4


class Proposer(Protocol):
    """The model verifies every draft token, so a proposer changes speed and never output."""

    def estimate(self, sequences: list[Sequence], num_decodes: int) -> list[int]:
        """About how long their drafts would be, in a step of so many. Quick, and a token behind."""

    def propose(self, sequences: list[Sequence], limit: int, num_decodes: int) -> list[list[int]]:
        """For each sequence, tokens that may come next. The step has `limit` rows for them all."""

    def observe(self, sequence: Sequence, num_accepted: int) -> None:
        """The model has accepted this many tokens of the sequence's last draft."""

    def record(self, num_decodes: int, num_rows: int, seconds: float) -> None:
        """A step without prefills has ended, and its drafts have been observed."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""


class Speculator:
    """Fills only the rows that cost next to nothing, so a large batch drafts none.

    A step with drafts cannot overlap its neighbours, and every sequence pays for that. So a model
    with async scheduling gets drafts only when there is a token to try for each sequence.
    """

    def __init__(self, proposer: Proposer, limits: StepLimits, cache: KVCacheManager) -> None:
        self.proposer = proposer
        self._cache = cache
        self._async_scheduling = limits.async_scheduling
        self._free_rows = limits.free_rows
        self._max_decodes = (
            limits.free_rows // 2 if limits.async_scheduling else limits.free_rows - 1
        )
        self._worth: dict[Sequence, int] = {}
        """The counted tokens of each sequence's latest proposal."""
        self._turn = 0
        self._step_seconds = 0.0

    def expects_drafts(self, decodes: list[Sequence]) -> bool:
        """Asks a few sequences in turn: asking all would take as long as the rest of a step."""
        if not 0 < len(decodes) <= self._max_decodes:
            return False
        first = self._turn % len(decodes)
        self._turn += _ASKED_PER_STEP
        asked = _draftable((decodes[first:] + decodes[:first])[:_ASKED_PER_STEP])
        self._note(asked, self.proposer.estimate(asked, len(decodes)))
        return self._is_worth_a_wait(decodes)

    def add_drafts(self, plan: StepPlan, budget: Budget) -> None:
        decodes = plan.decodes
        spare = min(self._free_rows - len(decodes), budget.rows, budget.logit_rows)
        if not 0 < len(decodes) <= self._max_decodes or spare <= 0:
            return
        asked = _draftable(decodes)
        drafts = dict(zip(asked, self.proposer.propose(asked, spare, len(decodes)), strict=True))
        self._note(asked, list(map(len, drafts.values())))
        if self._async_scheduling and not self._is_worth_a_wait(decodes):
            return
        plan.decodes, deadline = [], mask_deadline(self._step_seconds)
        for index, sequence in enumerate(decodes):
            length = sequence.length
            share = -(-spare // (len(decodes) - index))
            draft = drafts.get(sequence, [])[: min(share, sequence.max_draft)]
            draft = sequence.allowed_part(draft, deadline)
            if draft := draft and draft[: self._cache.reserve_draft(sequence, len(draft))]:
                plan.chunks.append(Chunk(sequence, length - 1, length, 1 + len(draft), draft=draft))
                spare -= len(draft)
            else:
                plan.decodes.append(sequence)

    def record(self, plan: StepPlan, seconds: float) -> None:
        self._step_seconds = seconds
        self.proposer.record(len(plan), plan.num_rows, seconds)

    def forget(self, sequence: Sequence) -> None:
        self._worth.pop(sequence, None)
        self.proposer.forget(sequence)

    def _note(self, sequences: list[Sequence], lengths: list[int]) -> None:
        for sequence, length in zip(sequences, lengths, strict=True):
            self._worth[sequence] = min(length, _MAX_COUNTED)

    def _is_worth_a_wait(self, decodes: list[Sequence]) -> bool:
        return sum([self._worth.get(each, 0) for each in decodes]) >= len(decodes)


def _draftable(sequences: list[Sequence]) -> list[Sequence]:
    return [each for each in sequences if each.max_draft]
