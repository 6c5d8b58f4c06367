"""Decides when drafts are worth their rows, and adds them to a step."""

from tokenmill.backends.step import StepLimits
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.pacing import Budget
from tokenmill.engine.plan import Chunk, StepPlan
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.proposer import Proposer

_MAX_COUNTED = 4
"""Later tokens of a draft are too seldom accepted to count towards its worth."""
_ASKED_PER_STEP = 4


class Speculator:
    """Fills only the rows that cost next to nothing, so a large batch drafts none.

    A step with drafts cannot overlap its neighbours, and every sequence pays for that. So a model
    that runs ahead gets drafts only when there is a token to try for each sequence.
    """

    def __init__(self, proposer: Proposer, limits: StepLimits, cache: KVCacheManager) -> None:
        self.proposer = proposer
        self._cache = cache
        self._runs_ahead = limits.runs_ahead
        self._free_rows = limits.free_rows
        self._max_decodes = limits.free_rows // 2 if limits.runs_ahead else limits.free_rows - 1
        self._worth: dict[Sequence, int] = {}
        """The counted tokens of each sequence's latest proposal."""
        self._turn = 0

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
        if self._runs_ahead and not self._is_worth_a_wait(decodes):
            return
        plan.decodes = []
        for index, sequence in enumerate(decodes):
            length = sequence.length
            share = -(-spare // (len(decodes) - index))
            draft = drafts.get(sequence, [])[: min(share, sequence.max_draft)]
            if draft := draft and draft[: self._cache.reserve_draft(sequence, len(draft))]:
                plan.chunks.append(Chunk(sequence, length - 1, length, 1 + len(draft), draft=draft))
                spare -= len(draft)
            else:
                plan.decodes.append(sequence)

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
