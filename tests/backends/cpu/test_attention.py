"""The C kernels' paged attention: against `reference`, and the same bits however it is batched."""

import random
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.support.probes import Probe, cpu_backend, randn
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import AttentionSpec, NormWeights, Rotary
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
    "latent": AttentionSpec(20, 1, 138, 0.09, rotary(5), value_norm=norm(128, 4), latent_dim=128),
    "sinks": AttentionSpec(
        4,
        2,
        24,
        0.2,
        rotary(8),
        70,
        value_norm=norm(24, 3),
        sinks=randn(4) * 3,
        query_scales=1 + torch.arange(LENGTHS[0]) // 100 / 10,
    ),
}


def attend(backend, spec, dtype, chunk_sizes, together, seed=0):
    """Each sequence's results, fed in chunks of the given sizes into pages that held NaN."""
    probe = Probe(
        backend, spec.num_inputs, backend.attention(replace(spec, kv_cache_dtype=dtype)), NUM_PAGES
    )
    chance = random.Random(seed)
    for first in range(0, NUM_PAGES, 8):
        garbage = torch.full((8 * PAGE_SIZE, spec.num_inputs), torch.nan)
        probe(garbage, page_table=[range(first, first + 8)])
    pages = torch.tensor(chance.sample(range(NUM_PAGES), NUM_PAGES)).view(len(LENGTHS), -1)
    inputs = [randn(length, spec.num_inputs, seed=length) for length in LENGTHS]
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


@cache
def exact(name):
    return attend(ReferenceBackend(), SPECS[name], torch.float32, [512], together=1)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float32, 0.005), (torch.int8, 0.04)]
)
@pytest.mark.parametrize("name", SPECS)
def test_attention_agrees_and_does_not_depend_on_chunks_pages_or_threads(
    path, name, dtype, tolerance
):
    spec = SPECS[name]
    if spec.latent_dim and dtype != torch.float32:
        pytest.skip("Latents are always kept in fp16.")
    whole = attend(cpu_backend(path, threads=1), spec, dtype, [512], together=1)
    expected = exact(name)
    assert (whole - expected).abs().max() < tolerance
    for seed, (sizes, together) in enumerate([([1, 1, 1, 2, 3, 40], 1), ([1, 7, 16, 127], 4)]):
        assert torch.equal(attend(cpu_backend(path), spec, dtype, sizes, together, seed), whole)


def test_a_latent_is_cached_once_for_all_heads(path):
    backend, spec = cpu_backend(path), SPECS["latent"]
    backend.attention(replace(spec, num_heads=128, head_dim=576, latent_dim=512))
    assert backend.cache_budget(None, 16).page_bytes < 1.2 * PAGE_SIZE * 576 * 2


def test_values_beyond_fp16_saturate_and_tiny_ones_survive(path):
    backend = cpu_backend(path)
    probe = Probe(backend, 12, backend.attention(AttentionSpec(1, 1, 4, 1.0)))
    x = torch.tensor([[0.0] * 8 + [1e9, -1e9, 2.0**-20, -0.3337]])
    assert probe(x).tolist() == x[:, 8:].clamp(-65504, 65504).half().tolist()


def test_int8_takes_half_the_room_and_bears_keys_with_a_huge_dimension(path):
    spec = AttentionSpec(8, 8, 128, 0.09)
    x = randn(16, spec.num_inputs)
    x[:, 1024:2048:128] += 100

    def run(backend, dtype=torch.int8):
        layer = backend.attention(replace(spec, kv_cache_dtype=dtype))
        return Probe(backend, spec.num_inputs, layer)(x), backend.cache_budget(None, 16).page_bytes

    expected, _ = run(ReferenceBackend(), torch.float32)
    ours, page_bytes = run(cpu_backend(path))
    assert (ours - expected).norm() < (run(ReferenceBackend())[0] - expected).norm() / 2
    assert page_bytes < 0.55 * run(cpu_backend(path), torch.float16)[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_window_has_its_own_pool_and_never_reads_the_pages_behind_it(path, dtype):
    spec = AttentionSpec(2, 1, 8, 0.3, window=20, kv_cache_dtype=dtype)
    x, width = randn(320, spec.num_inputs), spec.num_inputs
    backend = cpu_backend(path)
    whole = Probe(backend, width, backend.attention(spec), 20)(x, page_table=[range(20)])

    backend = cpu_backend(path)
    probe = Probe(backend, width, backend.attention(spec), 0, num_window_pages=5)
    budget = backend.cache_budget(None, 320)
    assert budget.page_bytes == budget.state_bytes == 0 < budget.window_page_bytes
    unused = [[10**6] * 20]
    probe(x[:16] * torch.nan, page_table=[[10**6]], window_page_table=np.array([[4]]))
    for start in range(0, 320, 10):
        table = [[page % 4 if (page + 1) * PAGE_SIZE > start - 19 else 4 for page in range(20)]]
        rows = slice(start, start + 10)
        result = probe(x[rows], [(start, 10)], unused, window_page_table=np.array(table))
        assert torch.equal(result, whole[rows])


@pytest.mark.parametrize("window", [None, 30])
def test_images_see_ahead_and_turn_by_three_axes_and_a_later_layer_shares_their_cache(path, window):
    axes = torch.arange(12, dtype=torch.int32) % 3
    spec = AttentionSpec(
        4, 2, 32, 0.2, replace(rotary(12), axes=axes), window, is_bidirectional=True
    )
    x = randn(300, spec.num_inputs)
    last_visible = np.arange(300, dtype=np.int32)
    last_visible[3:20], last_visible[200:290] = 19, 289
    turns = np.random.default_rng(0).integers(0, 300, (300, 3), np.int32)

    def run(backend, *starts):
        first = backend.attention(spec)
        causal = backend.attention(replace(spec, is_bidirectional=False), shared=first)

        def layers(x, step):
            y = first(x, step)
            return backend.add(y, causal(y, step))

        probe = Probe(backend, spec.num_inputs, layers, 19)
        return torch.cat(
            [
                probe(
                    x[a:b],
                    [(a, b - a)],
                    [range(19)],
                    last_visible=last_visible[a:b],
                    rotary_positions=turns[a:b],
                )
                for a, b in pairwise(starts)
            ]
        )

    whole = run(cpu_backend(path, threads=1), 0, 300)
    assert (whole - run(ReferenceBackend(), 0, 300)).abs().max() < 0.005
    assert torch.equal(run(cpu_backend(path), 0, 3, 21, 199, 290, 291, 300), whole)


def test_the_largest_image_whose_tokens_see_each_other_fits_a_step(path):
    backend = cpu_backend(path)
    probe = Probe(
        backend, 12, backend.attention(AttentionSpec(1, 1, 4, 0.0, is_bidirectional=True)), 70
    )
    x = randn(1120, 12)
    result = probe(x, page_table=[range(70)], last_visible=np.full(1120, 1119))
    assert (result - x[:, 8:].mean(dim=0)).abs().max() < 1e-4
