"""Drafts with a smaller model where that pays, and with n-grams otherwise."""

import logging
import time

from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.draft_policy import DraftPolicy, Outcomes, Round
from tokenmill.engine.speculation.draft_runner import MAX_LAG, DraftRunner, DraftSequence
from tokenmill.engine.speculation.ngram_proposer import NgramProposer
from tokenmill.errors import DeviceLostError

logger = logging.getLogger(__name__)

_MAX_DRAFT = 8
_SURE_NGRAM = 3
"""A match that drafts this many tokens is as good as the draft model, and free."""
_COST_OF_A_FAULT = 10.0
"""A fault costs this many plain steps, which keeps the draft model out of the next thousand."""


class DraftProposer:
    """The draft model reads a sequence only when it is to draft, so a crowd costs nothing."""

    def __init__(self, runner: DraftRunner, vocab_size: int) -> None:
        """`vocab_size` is the served model's. The two may be padded to different sizes."""
        self._runner = runner
        self._vocab_size = vocab_size
        self._ngrams = NgramProposer()
        self._policy = DraftPolicy()
        self._copies: dict[Sequence, DraftSequence] = {}
        self._round: Round | None = None

    def estimate(self, sequences: list[Sequence], num_decodes: int) -> list[int]:
        lengths = self._ngrams.estimate(sequences, num_decodes)
        outcomes = self._outcomes(sequences)
        if not self._policy.may_draft(outcomes, num_decodes):
            return lengths
        return [
            _MAX_DRAFT if self._is_worth_following(each, outcomes) else length
            for each, length in zip(sequences, lengths, strict=True)
        ]

    def propose(self, sequences: list[Sequence], limit: int, num_decodes: int) -> list[list[int]]:
        ngrams = self._ngrams.propose(sequences, limit, num_decodes)
        self._round, outcomes = None, self._outcomes(sequences)
        if not self._policy.may_draft(outcomes, num_decodes):
            return ngrams
        unsure = [
            each
            for each, ngram in zip(sequences, ngrams, strict=True)
            if len(ngram) < min(limit, _SURE_NGRAM) and self._is_worth_following(each, outcomes)
        ]
        share = min(_MAX_DRAFT, max(1, limit // num_decodes))
        made = Round(outcomes)
        try:
            self._draft(made, self._catch_up(unsure[:limit]), share, num_decodes)
        except DeviceLostError:
            raise
        except Exception as error:
            logger.warning("The draft model hit %s, and rests for a while.", type(error).__name__)
            outcomes.balance = -_COST_OF_A_FAULT
            for copy in self._copies.values():
                self._runner.free(copy)
            return ngrams
        self._round = made if made.num_steps else None
        return [made.drafts.get(each, ngram) for each, ngram in zip(sequences, ngrams, strict=True)]

    def observe(self, sequence: Sequence, num_accepted: int) -> None:
        if self._round and sequence in self._round.drafts:
            self._round.outcomes.observe(self._round.confidences[sequence], num_accepted)
            self._round.num_accepted += num_accepted
        else:
            self._ngrams.observe(sequence, num_accepted)

    def record(self, num_decodes: int, num_rows: int, seconds: float) -> None:
        last, self._round = self._round, None
        if last:
            self._policy.record_round(last, num_decodes, num_rows, seconds)
        elif num_rows == num_decodes:
            self._policy.record_plain(num_decodes, seconds)

    def forget(self, sequence: Sequence) -> None:
        self._ngrams.forget(sequence)
        if copy := self._copies.pop(sequence, None):
            self._policy.record_output(len(sequence.tokens) - sequence.num_prompt_tokens)
            self._runner.free(copy)

    def _outcomes(self, sequences: list[Sequence]) -> Outcomes:
        is_sampled = any(each.request.sampling.temperature for each in sequences)
        return self._policy.sampled if is_sampled else self._policy.greedy

    def _is_worth_following(self, sequence: Sequence, outcomes: Outcomes) -> bool:
        runner, length = self._runner, len(sequence.tokens)
        num_left = min(sequence.max_length, runner.cache.context_length) - length
        if num_left < 2:
            return False
        if not (copy := self._copies.get(sequence)):
            has_all_ids = runner.info.vocab_size >= self._vocab_size
            copy = DraftSequence(sequence, runner.cache.context_length, has_all_ids)
            copy.num_launched = runner.cache.num_cached_tokens(copy)
            self._copies[sequence] = copy
        if length - copy.num_launched <= MAX_LAG:
            return True
        seconds = runner.pacer.seconds_for(copy.num_launched, length - copy.num_launched)
        num_made = length - sequence.num_prompt_tokens
        return self._policy.may_prefill(outcomes, seconds, num_made, num_left)

    def _catch_up(self, sequences: list[Sequence]) -> list[DraftSequence]:
        """Gives those that are ready to draft."""
        copies = []
        for copy in map(self._copies.__getitem__, sequences):
            if self._runner.follow(copy):
                copies.append(copy)
            else:
                self._runner.free(copy)
        if behind := [each for each in copies if each.num_pending > MAX_LAG]:
            started = time.perf_counter()
            self._runner.prefill(behind)
            self._policy.spend_on_prefill(time.perf_counter() - started)
        return [each for each in copies if each.num_pending <= MAX_LAG]

    def _draft(
        self, made: Round, copies: list[DraftSequence], share: int, num_decodes: int
    ) -> None:
        """Goes on while the drafts so far are likely enough to be accepted whole."""
        policy, outcomes, started = self._policy, made.outcomes, time.perf_counter()
        chances = dict.fromkeys(copies, 1.0)
        while chances and made.num_steps < share:
            before, chances = chances, {}
            made.num_steps += 1
            for copy, token_id, confidence in self._runner.draft(list(before)):
                chance = before[copy] * outcomes.chance(confidence).value
                if token_id >= self._vocab_size:
                    continue
                if not policy.is_worth_a_row(outcomes, chance, num_decodes):
                    continue
                made.drafts.setdefault(copy.source, []).append(token_id)
                made.confidences.setdefault(copy.source, []).append(confidence)
                is_last = token_id in copy.request.end_token_ids
                if not is_last and copy.length < copy.max_length - 1:
                    chances[copy] = chance
            if not policy.is_worth_a_step(outcomes, list(chances.values()), num_decodes):
                break
        made.seconds = time.perf_counter() - started
