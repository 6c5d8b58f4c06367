"""A model in plain Python whose next token depends on every cache slot that it reads.

A wrong page, a stale slot or a skipped position changes its output, so a run through the engine
can be compared with `next_token`, which has no cache at all.
"""

import random
import threading
from itertools import count

import numpy as np

from tokenmill.backends.step import PAGE_SIZE, StepLimits, Token, resolve_samples
from tokenmill.errors import DeviceLostError
from tokenmill.models.protocol import KVCacheSpec, ModelInfo

VOCAB = 5


def next_token(context, uniform=0.0, banned=()):
    # Mostly a short cycle, so that drafts are often right; otherwise a hash of the whole context.
    digest = hash((tuple(context), uniform))
    token = (context[-1] + 1) % VOCAB if digest % 4 else digest // 4 % VOCAB
    return next(each % VOCAB for each in count(token) if each % VOCAB not in banned)


def score(context, token):
    return -float(hash((tuple(context), token)) % 1000)


class ToyMatcher:
    """Allows anything for three tokens. Then its mask depends on all of them, up to the 30th."""

    def __init__(self):
        self.tokens = []

    def allowed(self):
        if len(self.tokens) < 3:
            return None
        return np.array([~(1 << hash(tuple(self.tokens)) % VOCAB)], np.int32)

    def accept(self, token_id):
        self.tokens.append(token_id)

    def is_complete(self):
        return len(self.tokens) == 30


class ToyModel:
    def __init__(
        self,
        *,
        max_tokens=32,
        max_sequences=8,
        runs_ahead=False,
        kv_cache_spec=KVCacheSpec.FULL_ATTENTION,
        context=256,
        has_lazy_pages=False,
        weights_in_kv_tokens=0,
        spare_logit_rows=3,
    ):
        limits = StepLimits(
            max_tokens,
            max_sequences,
            max_sequences + spare_logit_rows,
            8,
            runs_ahead,
            has_lazy_pages,
        )
        specs = (KVCacheSpec.FULL_ATTENTION, kv_cache_spec)
        self.info = ModelInfo(
            "toy", "toy", VOCAB, 1, context, 1000, limits, specs, weights_in_kv_tokens
        )
        self.batches = []
        self.before_launch = self.before_sampling = self.before_result = lambda batch: None
        self.death = None
        self.closed = threading.Event()
        self.states = {}
        self._sampled = []

    def affordable_pages(self):
        return 4096

    def open_cache(self, num_pages):
        self._slots = [random.randrange(VOCAB) for _ in range(num_pages * PAGE_SIZE)]

    def launch(self, batch, samples):
        limits = self.info.limits
        assert len(batch.token_ids) <= limits.max_tokens
        assert len(batch.page_table) <= limits.max_sequences
        assert len(batch.logit_rows) <= limits.max_logit_rows
        assert limits.runs_ahead or not callable(samples)
        self.before_launch(batch)
        self.batches.append(batch)
        ids = batch.token_ids.tolist()
        for row, sample in batch.carried:
            ids[row] = self._sampled[sample].id
        for row, given in batch.embeddings:
            ids[row : row + len(given)] = given
        contexts = list(self._contexts(batch, ids))
        samples = resolve_samples(batch, samples)
        self.before_sampling(batch)
        sampled = [
            _sample(contexts[row], sample)
            for row, sample in zip(batch.logit_rows, samples, strict=True)
        ]
        self._sampled = sampled

        def result():
            self.before_result(batch)
            return sampled

        return result

    def forget(self, sequence_id):
        self.states.pop(sequence_id, None)

    def check_alive(self):
        if self.death:
            raise DeviceLostError(self.death)

    def close(self):
        self.closed.set()

    def _contexts(self, batch, ids):
        for index, pages in enumerate(batch.page_table.tolist()):
            slots = [page * PAGE_SIZE + slot for page in pages for slot in range(PAGE_SIZE)]
            for row in range(batch.row_starts[index], batch.row_starts[index + 1]):
                position = batch.positions[row]
                if KVCacheSpec.STATE not in self.info.kv_cache_specs:
                    self._slots[slots[position]] = ids[row]
                    yield [self._slots[slot] for slot in slots[: position + 1]]
                else:
                    state = self.states.setdefault(batch.sequence_ids[index], [])
                    state.append(ids[row])
                    yield list(state)


def _sample(context, sample):
    if sample.forced is not None:
        top = tuple((token, score(context, token)) for token in range(sample.num_top))
        return Token(sample.forced, score(context, sample.forced), top)
    if sample.history is not None:
        assert sample.history.tolist() == context
    banned = set(sample.banned)
    if sample.allowed is not None:
        banned |= {token for token in range(VOCAB) if not sample.allowed[0] >> token & 1}
    return Token(next_token(context, sample.uniform, banned))
