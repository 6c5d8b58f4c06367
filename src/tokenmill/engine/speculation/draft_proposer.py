"""Drafts with a model where that pays, and with n-grams otherwise."""

import logging
import math
import time

from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.draft_policy import DraftPolicy, Outcomes, Round
from tokenmill.engine.speculation.draft_runner import Drafts, DraftStep, Runner
from tokenmill.engine.speculation.ngram_proposer import NgramProposer
from tokenmill.errors import DeviceLostError

logger = logging.getLogger(__name__)

_MAX_DRAFT = 8
_SURE_NGRAM = 3
"""A match that drafts this many tokens is as good as the draft model, and free."""
_COST_OF_A_FAULT = 10.0
"""A fault costs this many plain steps, which keeps the draft model out of the next thousand."""


class DraftProposer:
    """Draws with each sequence's own random numbers, so like scores give the same sampled token."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is the served model's. The two may be padded to different sizes."""
        self._runner = runner
        self._vocab_size = vocab_size
        self._ngrams = NgramProposer()
        self._policy = DraftPolicy()
        self._followed: set[Sequence] = set()
        self._round: Round | None = None

    def estimate(self, sequences: list[Sequence], num_decodes: int) -> list[int]:
        lengths = self._ngrams.estimate(sequences, num_decodes)
        outcomes = self._outcomes(sequences, num_decodes)
        if not self._policy.may_draft(outcomes, num_decodes):
            return lengths
        return [
            _MAX_DRAFT if self._is_worth_following(each, outcomes) else length
            for each, length in zip(sequences, lengths, strict=True)
        ]

    def propose(self, sequences: list[Sequence], limit: int, num_decodes: int) -> list[list[int]]:
        ngrams = self._ngrams.propose(sequences, limit, num_decodes)
        self._round, outcomes = None, self._outcomes(sequences, num_decodes)
        if not self._policy.may_draft(outcomes, num_decodes):
            return ngrams
        unsure = [
            each
            for each, ngram in zip(sequences, ngrams, strict=True)
            if len(ngram) < min(limit, _SURE_NGRAM) and self._is_worth_following(each, outcomes)
        ]
        made = Round(outcomes, num_decodes, min(_MAX_DRAFT, max(1, limit // num_decodes)))
        try:
            started = time.perf_counter()
            ready = self._runner.catch_up(unsure[:limit])
            self._policy.spend_on_prefill(time.perf_counter() - started)
            self._draft(made, ready)
        except DeviceLostError:
            raise
        except Exception as error:
            logger.warning("The draft model hit %s, and rests for a while.", type(error).__name__)
            outcomes.balance = -_COST_OF_A_FAULT
            for sequence in self._followed:
                self._runner.forget(sequence)
            return ngrams
        self._round = made if made.num_steps else None
        return [made.drafts.get(each, ngram) for each, ngram in zip(sequences, ngrams, strict=True)]

    def observe(self, sequence: Sequence, num_accepted: int) -> None:
        if self._round and sequence in self._round.drafts:
            self._round.outcomes.acceptance.observe(self._round.confidences[sequence], num_accepted)
            self._round.num_accepted += num_accepted
        else:
            self._ngrams.observe(sequence, num_accepted)

    def record(self, num_decodes: int, num_rows: int, seconds: float) -> None:
        last, self._round = self._round, None
        if last:
            self._policy.record_round(last, num_rows, seconds)
        elif num_rows == num_decodes:
            self._policy.record_plain(num_decodes, seconds)

    def forget(self, sequence: Sequence) -> None:
        self._ngrams.forget(sequence)
        if sequence in self._followed:
            self._followed.remove(sequence)
            self._policy.record_output(len(sequence.tokens) - sequence.num_prompt_tokens)
            self._runner.forget(sequence)

    def _outcomes(self, sequences: list[Sequence], num_decodes: int) -> Outcomes:
        is_sampled = any(each.request.sampling.temperature for each in sequences)
        return self._policy.outcomes(is_sampled, num_decodes)

    def _is_worth_following(self, sequence: Sequence, outcomes: Outcomes) -> bool:
        self._followed.add(sequence)
        if (seconds := self._runner.reading_seconds(sequence)) is None:
            return False
        length = len(sequence.tokens)
        num_made, num_left = length - sequence.num_prompt_tokens, sequence.max_length - length
        return self._policy.may_prefill(outcomes, seconds, num_made, num_left)

    def _draft(self, made: Round, sequences: list[Sequence]) -> None:
        """Goes on while the drafts so far are likely enough to be accepted whole.

        On a card, each step is queued before the last one is read, so the card never waits for the
        host. A constraint rules that out, since its next mask needs the token.
        """
        started = time.perf_counter()
        needs_masks = any(each.may_be_masked(made.max_length) for each in sequences)
        runs_ahead = self._runner.is_async and not needs_masks
        chances = dict.fromkeys(sequences, 1.0)
        step = self._launch(made, chances, None)
        while step:
            ahead = self._launch(made, chances, step) if runs_ahead else None
            chances = self._read(made, chances, step)
            step = ahead if runs_ahead else self._launch(made, chances, None)
        made.seconds = time.perf_counter() - started

    def _launch(
        self, made: Round, chances: dict[Sequence, float], unread: DraftStep | None
    ) -> DraftStep | None:
        """`chances`: that each draft is accepted whole, as far as it has been read."""
        drafts: Drafts = {
            each: made.drafts.get(each, [])
            for each in (unread.sequences if unread else chances)
            if each in chances and made.num_steps < min(made.max_length, each.max_draft)
        }
        usual = made.outcomes.acceptance.overall.value if unread else 1.0
        so_far = [chances[each] * usual for each in drafts]
        if not drafts or (made.num_steps and not self._policy.is_worth_a_step(made, so_far)):
            return None
        step = self._runner.launch(drafts, unread)
        made.num_steps += bool(step)
        return step

    def _read(
        self, made: Round, before: dict[Sequence, float], step: DraftStep
    ) -> dict[Sequence, float]:
        """Adds the step's tokens to the drafts, and gives the chances of those that may go on."""
        chances = {}
        for sequence, token in zip(step.sequences, step.result(), strict=True):
            if sequence not in before or not 0 <= token.id < self._vocab_size:
                continue
            confidence = math.exp(token.logprob or 0.0)
            chance = before[sequence] * made.outcomes.acceptance.chance(confidence).value
            draft = [*made.drafts.get(sequence, []), token.id]
            is_wanted = self._policy.is_worth_a_row(made, chance)
            if is_wanted and sequence.allowed_part(draft, self._policy.mask_deadline()) == draft:
                made.drafts[sequence] = draft
                made.confidences.setdefault(sequence, []).append(confidence)
                if token.id not in sequence.request.end_token_ids:
                    chances[sequence] = chance
        return chances
