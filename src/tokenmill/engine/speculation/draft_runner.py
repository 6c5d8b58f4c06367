"""The two ways to run a draft's steps: in the served model's own cache, or in a separate one."""

import time
from dataclasses import replace
from typing import NamedTuple, Protocol

from tokenmill.backends.step import PendingTokens, SamplingMetadata, SamplingParams
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.generation import Generation
from tokenmill.engine.pacing import Chunker, Pacer
from tokenmill.engine.plan import Chunk, StepPlan, pack, pack_ahead
from tokenmill.engine.sequence import Sequence
from tokenmill.models.protocol import Drafter, Model, ModelInfo

_MAX_LAG = 16
"""So many tokens that the draft model has not seen go into a draft's first step."""

Drafts = dict[Sequence, list[int]]


class DraftStep(NamedTuple):
    sequences: list[Sequence]
    result: PendingTokens
    """One more drafted token for each of them, with its logprob."""


class Runner(Protocol):
    is_async: bool
    """Whether a step can take its tokens on the device, from a step that is still unread."""

    def reading_seconds(self, sequence: Sequence) -> float | None:
        """How long it needs for what it has not seen of the sequence. None if it cannot draft."""

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Gives those that are ready to draft. Comes before a round's first step."""

    def launch(self, drafts: Drafts, unread: DraftStep | None) -> DraftStep | None:
        """Leaves out those without room. The drafts are equally long, and `unread` adds a token."""

    def forget(self, sequence: Sequence) -> None:
        """Frees what it holds for the sequence."""


class SharedCacheRunner:
    """Drafts in the sequence's own pages and states, past what the served model has computed.

    So it reads no prompt, and the step that verifies a draft overwrites all that it wrote.
    """

    def __init__(self, drafter: Drafter, info: ModelInfo, cache: KVCacheManager) -> None:
        self.is_async = info.limits.async_scheduling
        self._drafter, self._cache = drafter, cache

    def reading_seconds(self, sequence: Sequence) -> float | None:
        return 0.0 if self._drafter.is_ready else None

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        return sequences

    def launch(self, drafts: Drafts, unread: DraftStep | None) -> DraftStep | None:
        ahead = len(next(iter(drafts.values()))) + bool(unread)
        sequences = [each for each in drafts if self._cache.reserve_draft(each, ahead + 1) > ahead]
        if not sequences:
            return None
        batch = pack_ahead(sequences, ahead)
        if unread:
            batch = replace(batch, carried=list(enumerate(map(unread.sequences.index, sequences))))
        elif ahead:
            batch.token_ids[:] = [drafts[each][-1] for each in sequences]
        samples = [each.draft_sample(drafts[each], bool(unread)) for each in sequences]
        batch = self._cache.add_to_draft(batch, sequences)
        return DraftStep(sequences, self._drafter.launch(batch, samples))

    def forget(self, sequence: Sequence) -> None:
        """It holds nothing of its own."""


class DraftSequence(Sequence):
    """A sequence as a draft model has it: without images or an adapter, and with its draft."""

    def __init__(self, sequence: Sequence, context_length: int) -> None:
        request = replace(
            sequence.request,
            sampling=SamplingParams(),
            spans=(),
            adapter=None,
            prompt_logprobs=None,
            new_matcher=None,
            new_sampling=None,
        )
        super().__init__(request, Generation(lambda _: None), context_length)
        self.num_known = self.num_prompt_tokens
        """The tokens that are the sequence's own. The draft follows them."""


class DraftModelRunner:
    """Runs a model of its own, which reads a sequence only when it is to draft."""

    def __init__(self, model: Model, cache: KVCacheManager, served_vocab_size: int) -> None:
        self.cache = cache
        self.is_async = model.info.limits.async_scheduling
        self._model, self._pacer = model, Pacer(model.info)
        self._has_all_ids = model.info.vocab_size >= served_vocab_size
        self._copies: dict[Sequence, DraftSequence] = {}

    def reading_seconds(self, sequence: Sequence) -> float | None:
        length = len(sequence.tokens)
        if self.cache.context_length - length < 2:
            return None
        if not (copy := self._copies.get(sequence)):
            copy = self._copies[sequence] = DraftSequence(sequence, self.cache.context_length)
            copy.num_launched = self.cache.num_cached_tokens(copy)
        lag = length - copy.num_launched
        return self._pacer.seconds_for(copy.num_launched, lag) if lag > _MAX_LAG else 0.0

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        copies = {}
        for sequence in sequences:
            if self._follow(copy := self._copies[sequence], sequence.tokens):
                copies[sequence] = copy
            else:
                self._free(copy)
        if behind := [each for each in copies.values() if each.num_pending > _MAX_LAG]:
            self._prefill(behind)
        return [each for each, copy in copies.items() if copy.num_pending <= _MAX_LAG]

    def launch(self, drafts: Drafts, unread: DraftStep | None) -> DraftStep | None:
        limits, plan, sequences = self._model.info.limits, StepPlan([], []), []
        for sequence, draft in list(drafts.items())[: limits.max_sequences]:
            copy = self._copies[sequence]
            copy.tokens[copy.num_known :] = draft
            copy.awaited_sample = unread.sequences.index(sequence) if unread else None
            fits = plan.num_rows + copy.num_pending <= limits.max_tokens
            if fits and copy.length < copy.max_length and self.cache.reserve_draft(copy, 1):
                sequences.append(sequence)
                if draft or unread:
                    plan.decodes.append(copy)
                else:
                    plan.chunks.append(Chunk(copy, copy.num_launched, copy.length, 1))
        if not sequences:
            return None
        samples = [self._own(each.draft_sample(drafts[each], bool(unread))) for each in sequences]
        return DraftStep(sequences, self._run(plan, samples))

    def forget(self, sequence: Sequence) -> None:
        if copy := self._copies.pop(sequence, None):
            self._free(copy)

    def _follow(self, copy: DraftSequence, tokens: list[int]) -> bool:
        """Takes back a rejected draft, and adds the sequence's new tokens. False without room."""
        known, copy.awaited_sample = copy.num_known, None
        if len(tokens) == known <= copy.num_launched:
            self._free(copy)  # The step that was to verify its draft has failed.
        agreed, most = known, min(len(tokens) - 1, len(copy.tokens))
        while agreed < most and tokens[agreed] == copy.tokens[agreed]:
            agreed += 1
        copy.tokens[agreed:] = tokens[agreed:]
        copy.num_known = len(tokens)
        if not copy.pages:
            return self.cache.admit(copy, spare_pages=0)
        copy.num_launched = min(copy.num_launched, agreed)
        self.cache.commit(copy, copy.num_launched)
        return self.cache.make_room(copy)

    def _prefill(self, copies: list[DraftSequence]) -> None:
        """One step that is short enough for the readers who wait for it."""
        chunker = Chunker(self.cache, self._pacer.budget(has_decodes=True))
        chunker.budget.logit_rows = 0  # Each stops before its last token.
        for copy in copies:
            chunker.extend(copy)
        if chunks := list(chunker.chunks.values()):
            started = time.perf_counter()
            self._run(StepPlan([], chunks), [])()
            self._pacer.record(chunker.budget.work_spent, True, time.perf_counter() - started)
            for chunk in chunks:
                self.cache.commit(chunk.sequence, chunk.end)

    def _own(self, sample: SamplingMetadata) -> SamplingMetadata:
        if self._has_all_ids:
            return sample
        # These name tokens by id, and one may be beyond the draft model's logits.
        sampling = replace(sample.sampling, logit_bias=())
        return replace(sample, sampling=sampling, history=None, banned=())

    def _free(self, copy: DraftSequence) -> None:
        if copy.pages:
            self.cache.free(copy)

    def _run(self, plan: StepPlan, samples: list[SamplingMetadata]) -> PendingTokens:
        batch = self.cache.add_to(pack(plan), plan)
        # The served model may have ids that this one lacks. On a GPU, looking one up can be fatal.
        batch = replace(batch, token_ids=batch.token_ids.clip(0, self._model.info.vocab_size - 1))
        result = self._model.launch(batch, samples)
        plan.mark_launched()
        return result
