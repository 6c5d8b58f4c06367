"""Runs the draft model on copies of sequences, with a KV cache of its own."""

import math
import time
from dataclasses import replace

from tokenmill.backends.step import NO_TOKEN, SamplingMetadata, Token
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.generation import Generation
from tokenmill.engine.pacing import Chunker, Pacer
from tokenmill.engine.plan import Chunk, StepPlan, pack
from tokenmill.engine.sequence import Sequence
from tokenmill.models.protocol import Model

MAX_LAG = 16
"""So many tokens that the draft model has not seen go into a draft's first step."""


class DraftSequence(Sequence):
    """A sequence as the draft model has it: without images or an adapter, and with its draft.

    It draws with the sequence's own random numbers, so like scores give the same sampled token.
    """

    def __init__(self, sequence: Sequence, context_length: int, has_all_ids: bool) -> None:
        request = replace(
            sequence.request,
            spans=(),
            adapter=None,
            prompt_logprobs=None,
            logprobs=0,
            new_matcher=None,
        )
        if not has_all_ids:
            # These name tokens by id, and one may be beyond the draft model's logits.
            sampling = replace(
                request.sampling,
                presence_penalty=0.0,
                frequency_penalty=0.0,
                repetition_penalty=1.0,
                logit_bias=(),
            )
            request = replace(request, sampling=sampling, min_tokens=0)
        super().__init__(request, Generation(lambda _: None), context_length)
        self.source = sequence
        self.num_known = self.num_prompt_tokens
        """The tokens that are the sequence's own. The draft follows them."""


class DraftRunner:
    def __init__(self, model: Model, cache: KVCacheManager) -> None:
        self.cache = cache
        self.info = model.info
        self._model = model
        self.pacer = Pacer(model.info)

    def follow(self, copy: DraftSequence) -> bool:
        """Takes back a rejected draft, and adds the sequence's new tokens. False without room."""
        tokens, known = copy.source.tokens, copy.num_known
        if len(tokens) == known <= copy.num_launched:
            self.free(copy)  # The step that was to verify its draft has failed.
        agreed, most = known, min(len(tokens) - 1, len(copy.tokens))
        while agreed < most and tokens[agreed] == copy.tokens[agreed]:
            agreed += 1
        del copy.tokens[agreed:]
        for token_id in tokens[agreed:]:
            copy.append(Token(token_id))
        copy.num_known = len(tokens)
        if not copy.pages:
            return self.cache.admit(copy, spare_pages=0)
        copy.num_launched = min(copy.num_launched, agreed)
        self.cache.commit(copy, copy.num_launched)
        return self.cache.make_room(copy)

    def prefill(self, copies: list[DraftSequence]) -> None:
        """One step that is short enough for the readers who wait for it."""
        chunker = Chunker(self.cache, self.pacer.budget(has_decodes=True))
        chunker.budget.logit_rows = 0  # Each stops before its last token.
        for copy in copies:
            chunker.extend(copy)
        if chunks := list(chunker.chunks.values()):
            started = time.perf_counter()
            self._run(StepPlan([], chunks), [])
            self.pacer.record(chunker.budget.work_spent, True, time.perf_counter() - started)
            for chunk in chunks:
                self.cache.commit(chunk.sequence, chunk.end)

    def draft(self, copies: list[DraftSequence]) -> list[tuple[DraftSequence, int, float]]:
        """One more token, and its probability, for each that has room and can go on."""
        chunks, rows = [], self.info.limits.max_tokens
        for copy in copies[: self.info.limits.max_sequences]:
            if copy.num_pending <= rows and self.cache.reserve_draft(copy, 1):
                chunks.append(Chunk(copy, copy.num_launched, copy.length, 1))
                rows -= copy.num_pending
        if not chunks:
            return []
        tokens = self._run(StepPlan([], chunks), [c.sequence.output_sample() for c in chunks])
        ran = {chunk.sequence: token for chunk, token in zip(chunks, tokens, strict=True)}
        drafted = []
        for copy in copies:
            if (token := ran.get(copy)) and token.id != NO_TOKEN:
                copy.append(token)
                drafted.append((copy, token.id, math.exp(token.logprob or 0.0)))
        return drafted

    def free(self, copy: DraftSequence) -> None:
        if copy.pages:
            self.cache.free(copy)

    def _run(self, plan: StepPlan, samples: list[SamplingMetadata]) -> list[Token]:
        batch = self.cache.add_to(pack(plan), plan)
        # The served model may have ids that this one lacks. On a GPU, looking one up can be fatal.
        batch = replace(batch, token_ids=batch.token_ids.clip(0, self.info.vocab_size - 1))
        tokens = self._model.launch(batch, samples)()
        for chunk in plan.chunks:
            chunk.sequence.num_launched = chunk.end
        return tokens
