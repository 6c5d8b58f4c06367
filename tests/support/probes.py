"""Runs single layers of a back end on given numbers, through the protocol alone."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.quantized import FORMATS, random_quantized
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.step import Batch, SamplingMetadata, SamplingParams
from tokenmill.weights.weight import Weight


def cpu_backend(path, threads=3):
    return CpuBackend(BackendOptions("cpu", threads=threads), path)


class Probe:
    """`layers(x, step)` between given input rows and a copy of all its output rows."""

    def __init__(self, backend, width, layers, num_pages=1, **pools):
        embed = backend.embedding(Weight(torch.zeros(1, width)))

        def keep(x):
            self._output = x.clone()
            return x[:, :1]

        def forward(step):
            x = backend.collective(lambda _: self._input, embed(step), width)
            return backend.logit_rows(backend.collective(keep, layers(x, step), 1), step)

        self._layers = layers  # They own what their slots point to.
        self._launch = backend.compile(forward, num_pages, 4096, **pools)

    def __call__(self, x, spans=None, page_table=((0,),), **fields):
        """`spans` gives each sequence's first position and number of rows."""
        self._input = x.clone()
        batch = batch_of(spans or [(0, len(x))], page_table, [])
        self._launch(replace(batch, **fields), [])()
        return self._output


def batch_of(spans, page_table, logit_rows):
    positions = [position for start, count in spans for position in range(start, start + count)]
    return Batch(
        token_ids=np.zeros(len(positions), np.int32),
        positions=np.array(positions, np.int32),
        row_starts=np.cumsum([0, *(count for _, count in spans)], dtype=np.int32),
        page_table=np.array(page_table, np.int32),
        logit_rows=np.array(logit_rows, np.int32),
    )


def sampler_of(backend, vocab_size):
    """A function from logits and samples to tokens."""
    embed, given = backend.embedding(Weight(torch.zeros(1, vocab_size))), []

    def forward(step):
        logits = backend.collective(lambda _: given.pop(), embed(step), vocab_size)
        return backend.logit_rows(logits, step)

    launch = backend.compile(forward, 1, 16)

    def sample(logits, samples=None):
        given.append(logits.clone())
        samples = samples or [SamplingMetadata(SamplingParams())] * len(logits)
        return launch(batch_of([(0, len(logits))], [[0]], range(len(logits))), samples)()

    return sample


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def weight_in(kind, shape, seed):
    """With rows about 1 long. `kind` is a format of floats, or one of `quantized.FORMATS`."""
    if kind in FORMATS:
        return random_quantized(kind, *shape, seed)
    values = randn(*shape, seed=seed) / shape[1] ** 0.5
    return Weight(values.bfloat16() if kind == "bf16" else values, kind)
