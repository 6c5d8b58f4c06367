"""The host's time for one decode step on CUDA: `python -m benchmarks.host_time`. Needs no GPU.

The scheduler, the engine's core and the CUDA back end's own packing run as they do in the product,
with the limits of an H100. The card is a stand-in that does nothing, so the few calls into the
CUDA runtime are not counted. Readers are left out too: their time is their own threads'.
"""

import argparse
import time
from contextlib import nullcontext
from statistics import fmean

import numpy as np
import torch

from benchmarks.timing import spread
from tokenmill.backends.cuda.card import Card, sizes_for
from tokenmill.backends.cuda.graph_runner import GraphRunner, _Graphs
from tokenmill.backends.cuda.packing import Needs
from tokenmill.backends.cuda.planning import planner_for, tiles_for
from tokenmill.backends.cuda.precompile import DryDevice
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import CacheBudget, SamplingParams
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.core import EngineCore
from tokenmill.engine.generation import Generation
from tokenmill.engine.request import Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.ngram_proposer import NgramProposer
from tokenmill.models.protocol import KVCacheSpec, ModelInfo

_H100 = Card("H100", 90, 132, 227 * 1024, 80 << 30)
_VOCAB, _HIDDEN, _CONTEXT = 128_256, 4096, 8192
_PROMPT_TOKENS, _STEPS = 1000, 128
_SAMPLING = {
    "greedy": SamplingParams(),
    "default sampling": SamplingParams(0.7, 0.95),
    "penalties": SamplingParams(0.7, 0.95, presence_penalty=0.5),
}


def _nothing(*_: object) -> None:
    pass


class _IdleCard:
    card = _H100
    active = staticmethod(nullcontext)
    copy = staticmethod(_nothing)

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)

    def pinned(self, num_words: int) -> torch.Tensor:
        return torch.zeros(num_words, dtype=torch.int32)

    def record_event(self) -> object:
        return _nothing


class _Runner(GraphRunner):
    def _capture_all(self, has_adapters: bool) -> list[_Graphs]:
        return [_Graphs(_nothing, _nothing)] * len(self._buckets)


class _Model:
    """Shaped like an 8B Llama. Its tokens are random, so no draft saves a step."""

    forget = open_cache = staticmethod(_nothing)

    def __init__(self) -> None:
        sizes, specs = sizes_for(_H100), (KVCacheSpec.FULL_ATTENTION,)
        self.info = ModelInfo("cuda", "", _VOCAB, _HIDDEN, _CONTEXT, 26_624, sizes.limits, specs)
        spec = AttentionSpec(32, 8, 128, scale=128**-0.5)
        planner = planner_for(_H100, sizes, spec, tiles_for(DryDevice(_H100), sizes, spec, False))
        self._runner = _Runner(_IdleCard(), sizes, Needs((planner,), _HIDDEN), _nothing, _CONTEXT)
        self.launch = self._runner.launch
        self._random = np.random.default_rng(0)

    def cache_budget(self) -> CacheBudget:
        return CacheBudget(1 << 15, 1)

    def write_results(self) -> None:
        for staging in self._runner._stagings:
            results = staging.results.numpy()
            results[:] = self._random.integers(0, _VOCAB, len(results), np.int32)


def milliseconds_per_step(model: _Model, num_sequences: int, sampling: SamplingParams) -> float:
    """The mean, which includes the steps that hash a page or collect garbage."""
    scheduler = Scheduler(
        model.info, KVCacheManager(model, None, prefix_cache=True), NgramProposer()
    )
    core = EngineCore(model, scheduler)
    prompts = np.random.default_rng(0).integers(0, _VOCAB, (num_sequences, _PROMPT_TOKENS))
    sequences = [
        Sequence(Request(tuple(each), 1000, sampling=sampling), Generation(_nothing), _CONTEXT)
        for each in prompts.tolist()
    ]
    for sequence in sequences:
        core.add(sequence)

    def step() -> float:
        model.write_results()
        start = time.thread_time()
        core.step()
        seconds = time.thread_time() - start
        for sequence in sequences:
            while not sequence.generation._events.empty():
                sequence.generation._events.get()
        return seconds

    while min(len(each.tokens) for each in sequences) < _PROMPT_TOKENS + 16:
        step()
    before = scheduler.stats.output_tokens
    seconds = fmean(step() for _ in range(_STEPS))
    if scheduler.stats.output_tokens - before != _STEPS * num_sequences:
        raise RuntimeError("A timed step did not give each sequence one token.")
    return 1000 * seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options, model = parser.parse_args(), _Model()
    print(f"CPU time in ms: median (least–most)\n\n| Sequences | {' | '.join(_SAMPLING)} |")
    print("|---" * (1 + len(_SAMPLING)) + "|")
    for count in options.sequences:
        rounds = [
            [milliseconds_per_step(model, count, sampling) for sampling in _SAMPLING.values()]
            for _ in range(options.rounds)
        ]
        print(f"| {count} | {' | '.join(map(spread, zip(*rounds, strict=True)))} |", flush=True)


if __name__ == "__main__":
    main()
