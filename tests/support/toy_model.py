"""A model in plain Python whose next token depends on every cache slot that it reads.

A wrong page, a stale slot or a skipped position changes its output, so a run through the engine
can be compared with `next_token`, which has no cache at all. What it finds wrong in a window,
a state or an image goes into `complaints`: the engine would take an exception for a passing fault.
"""

import copy
import random
import threading
from itertools import accumulate, count

import numpy as np

from tokenmill.backends.step import (
    NO_SLOT,
    PAGE_SIZE,
    CacheBudget,
    StepLimits,
    Token,
    resolve_samples,
)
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

    def copy(self):
        other = copy.copy(self)
        other.tokens = self.tokens[:]
        return other


class ToyModel:
    def __init__(
        self,
        *,
        max_tokens=32,
        max_sequences=8,
        async_scheduling=False,
        kv_cache_spec=KVCacheSpec.FULL_ATTENTION,
        context=256,
        has_lazy_pages=False,
        window=None,
        spare_logit_rows=3,
    ):
        limits = StepLimits(
            max_tokens,
            max_sequences,
            max_sequences + spare_logit_rows,
            8,
            async_scheduling,
            has_lazy_pages,
        )
        specs = (KVCacheSpec.FULL_ATTENTION, kv_cache_spec)
        self.info = ModelInfo(
            "toy", "toy", VOCAB, 1, context, 1000, limits, specs, window=window, num_adapter_slots=2
        )
        self.complaints = []
        self.adapters = {}
        self._is_recurrent = kv_cache_spec is KVCacheSpec.RECURRENT
        self.batches = []
        self.before_launch = self.before_sampling = self.before_result = lambda batch: None
        self.death = None
        self.closed = threading.Event()
        self.states = {}
        self._sampled = []

    def cache_budget(self):
        has_window = bool(self.info.window)
        return CacheBudget(4096, 1, int(has_window), int(self._is_recurrent))

    def open_cache(self, num_pages, num_window_pages=None, num_states=0):
        self._slots = [random.randrange(VOCAB) for _ in range(num_pages * PAGE_SIZE)]
        self._marks = [None] * len(self._slots)
        self._window_marks = [None] * ((num_window_pages or num_pages) * PAGE_SIZE)
        self._state_marks = [None] * num_states

    def prepare_adapter(self, adapter):
        return adapter

    def load_adapter(self, slot, adapter):
        assert 0 <= slot < self.info.num_adapter_slots
        self.adapters[slot] = adapter

    def launch(self, batch, samples):
        limits = self.info.limits
        assert len(batch.token_ids) <= limits.max_tokens
        assert len(batch.page_table) <= limits.max_sequences
        assert len(batch.logit_rows) <= limits.max_logit_rows
        assert limits.async_scheduling or not callable(samples)
        self.before_launch(batch)
        self.batches.append(batch)
        ids = batch.token_ids.tolist()
        for row, sample in batch.carried:
            ids[row] = self._sampled[sample].id
        for row, given in batch.embeddings:
            ids[row : row + len(given)] = given
        contexts = list(self._contexts(batch, ids))
        adapters = np.repeat(self._adapters_of(batch), np.diff(batch.row_starts)).tolist()
        if KVCacheSpec.STATE not in self.info.kv_cache_specs:
            self._check_marks(batch, contexts, adapters)
        self._check_images(batch)
        samples = resolve_samples(batch, samples)
        self.before_sampling(batch)
        sampled = [
            _sample(contexts[row], sample, adapters[row])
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
            slots = _slots_of(pages)
            for row in range(batch.row_starts[index], batch.row_starts[index + 1]):
                position = batch.positions[row]
                if KVCacheSpec.STATE not in self.info.kv_cache_specs:
                    self._slots[slots[position]] = ids[row]
                    yield [self._slots[slot] for slot in slots[: position + 1]]
                else:
                    state = self.states.setdefault(batch.sequence_ids[index], [])
                    state.append(ids[row])
                    yield list(state)

    def _adapters_of(self, batch):
        """An adapter is a number, which shifts the sampling."""
        if batch.adapter_slots is None:
            return [0.0] * len(batch.page_table)
        pairs = zip(batch.adapter_slots.tolist(), batch.adapter_scales.tolist(), strict=True)
        return [0.0 if slot == NO_SLOT else self.adapters[slot] * scale for slot, scale in pairs]

    def _check_marks(self, batch, contexts, adapters):
        """A mark is a hash of the adapter and of every token up to a position."""
        window = self.info.window
        windows = batch.page_table if batch.window_page_table is None else batch.window_page_table
        for index in range(len(batch.page_table)):
            first, last = batch.row_starts[index : index + 2].tolist()
            start, adapter = int(batch.positions[first]), adapters[first]
            marks = list(accumulate(contexts[last - 1], _mark, initial=adapter))[1:]
            pools = [("page", self._marks, batch.page_table, 0)]
            if window:
                pools.append(("window", self._window_marks, windows, max(0, start - window + 1)))
            for name, pool, table, earliest in pools:
                slots = _slots_of(table[index].tolist())[: len(marks)]
                for slot, mark in zip(slots[start:], marks[start:], strict=True):
                    pool[slot] = mark
                if [pool[slot] for slot in slots[earliest:]] != marks[earliest:]:
                    self.complaints.append(f"a wrong {name} before {start}")
            if self._is_recurrent:
                self._check_states(batch, index, marks, start)

    def _check_states(self, batch, index, marks, start):
        first, last = batch.row_starts[index : index + 2].tolist()
        read, writes = batch.state_reads[index], batch.state_writes.tolist()
        state = "zeros" if read == NO_SLOT else self._state_marks[read]
        if state != (marks[start - 1] if start else "zeros"):
            self.complaints.append(f"a wrong state at {start}")
        if read != NO_SLOT and read in writes[: last - 1] + writes[last:]:
            self.complaints.append("a state is written while it is read")
        for slot, mark in zip(writes[first:last], marks[start:], strict=True):
            if slot != NO_SLOT:
                self._state_marks[slot] = mark
                if writes.count(slot) > 1:
                    self.complaints.append("a state is written twice")

    def _check_images(self, batch):
        """Where an image's tokens see each other, its deepstack counts down to its last."""
        visible = batch.positions.copy()
        for row, countdown in batch.deepstack:
            visible[row : row + len(countdown)] += countdown
            if countdown[-1]:
                self.complaints.append("an image is cut")
        given = batch.positions if batch.last_visible is None else batch.last_visible
        if (visible != given).any():
            self.complaints.append("a row sees too much or too little")


def _mark(before, token):
    return hash((before, token))


def _slots_of(pages):
    return [page * PAGE_SIZE + slot for page in pages for slot in range(PAGE_SIZE)]


def _sample(context, sample, adapter):
    if sample.forced is not None:
        top = tuple((token, score(context, token)) for token in range(sample.num_top))
        return Token(sample.forced, score(context, sample.forced), top)
    if sample.history is not None:
        assert sample.history.tolist() == context
    banned = set(sample.banned)
    if sample.allowed is not None:
        banned |= {token for token in range(VOCAB) if not sample.allowed[0] >> token & 1}
    return Token(next_token(context, sample.uniform + adapter, banned))
