"""Decides, from measured times and acceptance, when a draft model pays and how far it drafts.

Gains and costs are counted in plain steps: those that give each sequence one token.
"""

from dataclasses import dataclass, field

from tokenmill.engine.lookahead import mask_deadline
from tokenmill.engine.sequence import Sequence

_NUM_BINS = 8
_ALLOWED_LOSS = 0.01
"""The share of time that may go on trying drafts that do not pay, and as much on their prompts."""
_FIRST_BALANCE = 4.0
_MAX_BALANCE = 16.0
"""One rejected draft can cost two plain steps, so a few in a row must not end the drafting."""
_ROUNDS_PER_PLAIN_STEP = 48
"""How often a plain step is timed again."""


@dataclass(slots=True)
class Average:
    """The mean of about the latest `span` values. The first is a guess worth `count` of them."""

    value: float
    span: int
    count: int = 1

    def add(self, value: float) -> None:
        self.count = min(self.count + 1, self.span)
        self.value += (value - self.value) / self.count


def _by_confidence() -> list[Average]:
    return [Average((index + 1) / (_NUM_BINS + 1), 100, 4) for index in range(_NUM_BINS)]


@dataclass(slots=True)
class Acceptance:
    """How often tokens are accepted under one kind of sampling: greedy ones more often."""

    overall: Average = field(default_factory=lambda: Average(0.6, 200, 4))
    by_confidence: list[Average] = field(default_factory=_by_confidence)

    def chance(self, confidence: float) -> Average:
        """The chance that a token is accepted, given the draft model's own probability for it."""
        return self.by_confidence[min(int(confidence * _NUM_BINS), _NUM_BINS - 1)]

    def observe(self, confidences: list[float], num_accepted: int) -> None:
        for index, confidence in enumerate(confidences[: num_accepted + 1]):
            self.chance(confidence).add(index < num_accepted)
            self.overall.add(index < num_accepted)


@dataclass(slots=True)
class Outcomes:
    """How drafts fare under one kind of sampling, in steps of about one size."""

    acceptance: Acceptance
    balance: float = _FIRST_BALANCE
    """What drafts have saved lately. None is made while it is negative."""
    draft_step: Average = field(default_factory=lambda: Average(0.1, 16))
    extra_row: Average = field(default_factory=lambda: Average(0.02, 32))
    tokens: Average = field(default_factory=lambda: Average(1.3, 64, 4))
    cost: Average = field(default_factory=lambda: Average(1.0, 64, 4))
    """These two are for a round: the drafting, and the step that verifies it."""

    @property
    def speedup(self) -> float:
        return self.tokens.value / self.cost.value


@dataclass(slots=True)
class Round:
    """The drafting for one step."""

    outcomes: Outcomes
    num_decodes: int
    max_length: int
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    confidences: dict[Sequence, list[float]] = field(default_factory=dict)
    num_steps: int = 0
    seconds: float = 0.0
    num_accepted: int = 0


class DraftPolicy:
    def __init__(self) -> None:
        self._acceptance = {False: Acceptance(), True: Acceptance()}
        self._outcomes: dict[tuple[bool, int], Outcomes] = {}
        self._plain_seconds = Average(0.0, 4, 0)
        self._plain_decodes = 0
        """The size of the steps that were timed."""
        self._rounds_since_plain = 0
        self._output_tokens = Average(128.0, 8)
        self._prefill_allowance = 0.0
        """The seconds that the draft model may spend on prompts that might not repay them."""

    def outcomes(self, is_sampled: bool, num_decodes: int) -> Outcomes:
        """Sizes are kept apart, or losses in a crowd would stop the drafts of a lone request."""
        if (key := (is_sampled, num_decodes.bit_length())) not in self._outcomes:
            self._outcomes[key] = Outcomes(self._acceptance[is_sampled])
        return self._outcomes[key]

    def may_draft(self, outcomes: Outcomes, num_decodes: int) -> bool:
        is_timed = self._is_like_timed(num_decodes)
        is_recent = self._rounds_since_plain < _ROUNDS_PER_PLAIN_STEP
        return is_timed and is_recent and outcomes.balance >= 0

    def may_prefill(self, outcomes: Outcomes, seconds: float, num_made: int, num_left: int) -> bool:
        """Whether the rest of an answer repays the draft model's reading of what came before."""
        expected = min(num_left, max(self._output_tokens.value - num_made, num_made))
        plain = expected * self._plain_seconds.value / self._plain_decodes
        return seconds <= max(plain * (1 - 1 / outcomes.speedup), self._prefill_allowance)

    def spend_on_prefill(self, seconds: float) -> None:
        self._prefill_allowance = max(0.0, self._prefill_allowance - seconds)

    def is_worth_a_row(self, made: Round, chance: float) -> bool:
        """`chance`: that a token and all before it in its draft are accepted."""
        return chance / made.num_decodes >= made.outcomes.extra_row.value * made.outcomes.speedup

    def is_worth_a_step(self, made: Round, chances: list[float]) -> bool:
        """Whether it pays to add a token to each of the drafts that have these chances."""
        outcomes = made.outcomes
        gain = sum(chances) * outcomes.acceptance.overall.value / made.num_decodes
        cost = outcomes.draft_step.value + len(chances) * max(0.0, outcomes.extra_row.value)
        return gain >= cost * max(1.0, outcomes.speedup)

    def mask_deadline(self) -> float:
        return mask_deadline(self._plain_seconds.value)

    def record_output(self, num_tokens: int) -> None:
        self._output_tokens.add(num_tokens)

    def record_plain(self, num_decodes: int, seconds: float) -> None:
        if not self._is_like_timed(num_decodes):
            self._plain_seconds.count, self._plain_decodes = 0, num_decodes
        self._plain_seconds.add(seconds)
        self._rounds_since_plain = 0
        self._prefill_allowance += _ALLOWED_LOSS * seconds
        for outcomes in self._outcomes.values():
            if outcomes.balance < 0:
                outcomes.balance += _ALLOWED_LOSS

    def record_round(self, made: Round, num_rows: int, seconds: float) -> None:
        """The step that verified the round's drafts had that many rows, and took that long."""
        outcomes, extra_rows = made.outcomes, num_rows - made.num_decodes
        plain = max(1e-9, min(self._plain_seconds.value, seconds))
        tokens, cost = 1 + made.num_accepted / made.num_decodes, (made.seconds + seconds) / plain
        outcomes.balance = min(outcomes.balance + tokens - cost, _MAX_BALANCE)
        outcomes.tokens.add(tokens)
        outcomes.cost.add(cost)
        outcomes.draft_step.add(made.seconds / made.num_steps / plain)
        # Without drafts the cost of a row falls, or one slow step would end them for good.
        outcomes.extra_row.add((seconds / plain - 1) / extra_rows if extra_rows else 0.0)
        self._rounds_since_plain += 1

    def _is_like_timed(self, num_decodes: int) -> bool:
        return abs(num_decodes - self._plain_decodes) <= self._plain_decodes // 4
