"""The scheduler and the core on the toy model, driven step by step on the test's thread."""

from dataclasses import replace
from unittest.mock import patch

from tests.support.generations import drain
from tests.support.toy_model import VOCAB, ToyModel
from tokenmill.backends.step import PAGE_SIZE
from tokenmill.engine.cache import manager
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.cache.sizes import cache_sizes
from tokenmill.engine.core import EngineCore
from tokenmill.engine.generation import Generation
from tokenmill.engine.request import AdapterRequest, EmbeddedSpan
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.ngram_proposer import NgramProposer

STEM = tuple(index * index % VOCAB for index in range(70))


def adapter(number, scale=1.0):
    return AdapterRequest(number, bytes([number]), scale)


def image(start, length, value=1):
    """One whose tokens see each other."""
    countdown = list(range(length))[::-1]
    digest = bytes([value])
    return EmbeddedSpan(start, [value] * length, digest, is_bidirectional=True, deepstack=countdown)


def small_cache(model, num_pages, prefix_cache=True, num_window_pages=None, num_states=None):
    """With pools smaller than the engine would choose."""

    def sizes(*arguments):
        chosen = cache_sizes(*arguments)
        return replace(
            chosen,
            num_window_pages=num_window_pages or chosen.num_window_pages,
            num_states=chosen.num_states and (num_states or chosen.num_states),
        )

    with patch.object(manager, "cache_sizes", sizes):
        return KVCacheManager(model, num_pages * PAGE_SIZE, prefix_cache=prefix_cache)


def assert_all_free(cache):
    for pool in cache.pools:
        assert pool.num_held == 0
        assert len({pool.allocate() for _ in range(pool.num_pages)}) == pool.num_pages
        pool.release(range(pool.num_pages))


class Rig:
    def __init__(
        self,
        num_pages=64,
        prefix_cache=True,
        speculation=True,
        model=None,
        proposer=None,
        num_window_pages=None,
        num_states=None,
        **shape,
    ):
        self.model = model or ToyModel(**shape)
        cache = small_cache(self.model, num_pages, prefix_cache, num_window_pages, num_states)
        self.cache = cache
        self.pool, self.context = cache.pool, cache.context_length
        self.proposer = proposer or (NgramProposer() if speculation else None)
        self.scheduler = Scheduler(self.model.info, cache, self.proposer)
        if model is None:
            # Every step counts as equally quick, so that every run plans the same ones.
            pacer, record = self.scheduler.pacer, self.scheduler.pacer.record
            pacer.record = lambda work, has_prefills, _: record(work, has_prefills, 1e-4)
        self.core = EngineCore(self.model, self.scheduler)

    def add(self, request):
        return self.add_all([request])[0]

    def add_all(self, requests):
        sequences = [Sequence(each, Generation(lambda _: None), self.context) for each in requests]
        self.scheduler.cache.share_prompts(sequences)
        for sequence in sequences:
            self.core.add(sequence)
        return sequences

    @property
    def num_rows(self):
        return sum(len(batch.token_ids) for batch in self.model.batches)

    def step(self, count=1):
        for _ in range(count):
            assert self.core.step() or self.core.is_idle, "an empty step"
            held = {page for sequence in self.scheduler.running for page in sequence.pages}
            assert len(held) == self.pool.num_held <= self.pool.num_pages
            assert not self.model.complaints

    def finish(self):
        for _ in range(5000):
            if self.core.is_idle:
                break
            self.step()
        self.core.deliver()
        assert self.core.is_idle
        assert not self.model.states
        assert self.core.adapters.num_in_use == 0
        assert_all_free(self.cache)

    def run(self, request):
        sequence = self.add(request)
        while not self.core.is_idle:
            self.step()
        self.core.deliver()
        return sequence


def alone(request, context):
    """The output with nothing shared, guessed or split."""
    rig = Rig(prefix_cache=False, speculation=False, max_tokens=256, context=context)
    return drain(rig.run(request).generation)
