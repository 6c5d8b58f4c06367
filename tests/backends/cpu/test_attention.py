"""The C kernels' paged attention: against `reference`, and the same bits however it is batched."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.probes import Probe, cpu_backend, randn
from tokenmill.backends.protocol import AttentionSpec, NormWeights, Rotary
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import PAGE_SIZE, pages_for

LENGTHS = (601, 1, 37, 258)
PAGES_EACH = pages_for(max(LENGTHS))
NUM_PAGES = PAGES_EACH * len(LENGTHS)


def rotary(pairs):
    angles = torch.arange(max(LENGTHS) + PAGE_SIZE)[:, None] * 100 ** (-torch.arange(pairs) / pairs)
    return Rotary(angles.cos(), angles.sin())


def norm(size, seed):
    return NormWeights(1 + randn(size, seed=seed) / 4, 1e-6)


SPECS = {
    "grouped": AttentionSpec(9, 3, 64, 0.125, rotary(32)),
    "tiny heads": AttentionSpec(2, 2, 5, 0.4, rotary(2)),
    "short window": AttentionSpec(7, 1, 80, 0.11, rotary(19), window=21, soft_cap=2.0),
    "long window": AttentionSpec(1, 1, 256, 0.06, None, 300, None, norm(256, 1), norm(256, 2)),
}


def width_of(spec):
    return (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim


def attend(backend, spec, dtype, chunk_sizes, together, seed=0):
    """Each sequence's results, fed in chunks of the given sizes into pages that held NaN."""
    probe = Probe(
        backend, width_of(spec), backend.attention(replace(spec, kv_cache_dtype=dtype)), NUM_PAGES
    )
    chance = random.Random(seed)
    for first in range(0, NUM_PAGES, 8):
        garbage = torch.full((8 * PAGE_SIZE, width_of(spec)), torch.nan)
        probe(garbage, page_table=[range(first, first + 8)])
    pages = torch.tensor(chance.sample(range(NUM_PAGES), NUM_PAGES)).view(len(LENGTHS), -1)
    inputs = [randn(length, width_of(spec), seed=length) for length in LENGTHS]
    results, done = [[] for _ in LENGTHS], [0] * len(LENGTHS)
    while active := [s for s, length in enumerate(LENGTHS) if done[s] < length][:together]:
        counts = [min(chance.choice(chunk_sizes), LENGTHS[s] - done[s]) for s in active]
        spans = [(done[s], count) for s, count in zip(active, counts, strict=True)]
        x = torch.cat([inputs[s][a : a + n] for s, (a, n) in zip(active, spans, strict=True)])
        for s, part in zip(
            active, probe(x, spans, pages[active].numpy()).split(counts), strict=True
        ):
            results[s].append(part)
            done[s] += len(part)
    return torch.cat([part for parts in results for part in parts])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float32, 0.005)])
@pytest.mark.parametrize("name", SPECS)
def test_attention_agrees_and_does_not_depend_on_chunks_pages_or_threads(
    path, name, dtype, tolerance
):
    spec = SPECS[name]
    whole = attend(cpu_backend(path, threads=1), spec, dtype, [512], together=1)
    expected = attend(ReferenceBackend(), spec, dtype, [512], together=1)
    assert (whole - expected).abs().max() < tolerance
    for seed, (sizes, together) in enumerate([([1, 1, 1, 2, 3, 40], 1), ([1, 7, 16, 127], 4)]):
        assert torch.equal(attend(cpu_backend(path), spec, dtype, sizes, together, seed), whole)


def test_values_beyond_fp16_saturate_and_tiny_ones_survive(path):
    backend = cpu_backend(path)
    probe = Probe(backend, 12, backend.attention(AttentionSpec(1, 1, 4, 1.0)))
    x = torch.tensor([[0.0] * 8 + [1e9, -1e9, 2.0**-20, -0.3337]])
    assert probe(x).tolist() == x[:, 8:].clamp(-65504, 65504).half().tolist()
