"""Mixtures of experts: against `reference`, and the same bits whatever rows lie beside a row."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.expert_adapters import with_adapters
from tests.support.probes import Probe, cpu_backend, randn, weight_in
from tests.support.routers import SIZES, published_router
from tokenmill.backends.cpu.paths import runnable_paths
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import ClampedSwiglu, Expert, ExpertsSpec
from tokenmill.backends.step import NO_SLOT
from tokenmill.weights.weight import Weight

WIDTH, HIDDEN, NUM_EXPERTS = 72, 45, 12

PLAIN = ExpertsSpec(torch.eye(NUM_EXPERTS, WIDTH), 3, "silu")
SPECS = {
    "plain": PLAIN,
    "over all": replace(
        PLAIN, activation="gelu_tanh", renormalize=False, expert_scales=randn(NUM_EXPERTS), top_k=1
    ),
    "clamped": replace(
        PLAIN,
        activation=ClampedSwiglu(1.702, 0.8),
        router_bias=torch.arange(NUM_EXPERTS) % 4 / 8,
        top_k=NUM_EXPERTS - 1,
    ),
    "sigmoid in groups": replace(
        PLAIN, scoring="sigmoid", selection_bias=randn(NUM_EXPERTS), num_groups=3, top_groups=2
    ),
    "softmax in groups": replace(PLAIN, renormalize=False, num_groups=6, top_groups=2),
    "no gate": replace(
        PLAIN, router=PLAIN.router[:, :20], activation="relu2", scoring="sigmoid", renormalize=False
    ),
}
CASES = [
    ("plain", ("float",) * 3, 1e-3),
    ("over all", ("bf16",) * 3, 0.01),
    ("clamped", ("float",) * 3, 1e-3),
    ("sigmoid in groups", ("float",) * 3, 1e-3),
    ("softmax in groups", ("float",) * 3, 1e-3),
    ("no gate", ("float",) * 3, 1e-3),
    ("plain", ("int8",) * 3, 0.03),
    ("clamped", ("float", "int8", "bf16"), 0.03),
    ("plain", ("Q4_K", "Q4_K", "Q6_K"), 0.03),
    ("clamped", ("MXFP4",) * 3, 0.03),
    ("plain", ("GPTQ-desc_act",) * 3, 0.03),
]


def experts_in(formats, has_biases):
    shapes = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    for index in range(NUM_EXPERTS):
        seeds = range(3 * index, 3 * index + 3)
        matrices = [weight_in(*each) for each in zip(formats, shapes, seeds, strict=True)]
        biases = [randn(shape[0], seed=seed) / 3 for shape, seed in zip(shapes, seeds, strict=True)]
        yield Expert(*matrices, *(biases if has_biases else ()))


def probe_of(backend, spec, experts):
    """The router reads an input of its own, which is given to the right of the experts'."""
    layer, width = backend.experts(spec, experts), spec.router.shape[1]

    def layers(x, step):
        left = backend.collective(lambda rows: rows[:, :WIDTH], x, WIDTH)
        right = backend.collective(lambda rows: rows[:, WIDTH : WIDTH + width], x, width)
        return layer(left, right, step)

    return Probe(backend, 2 * WIDTH, layers)


def rows(count):
    """Logits are far enough apart, even with the biases, that no rounding reorders them."""
    x = randn(count, 2 * WIDTH)
    x[:, WIDTH : WIDTH + NUM_EXPERTS] = randn(count, NUM_EXPERTS, seed=1).argsort() / 2
    return x


@pytest.mark.parametrize(("name", "formats", "tolerance"), CASES, ids=str)
def test_experts_agree_and_a_row_never_depends_on_its_batch(path, name, formats, tolerance):
    spec, x = SPECS[name], rows(512)
    experts = list(experts_in(formats, has_biases=name == "clamped"))
    if name == "no gate":
        experts = [replace(each, gate=None) for each in experts]
    whole = probe_of(cpu_backend(path, threads=1), spec, experts)(x)
    expected = probe_of(ReferenceBackend(), spec, experts)(x[:64])
    assert (whole[:64] - expected).norm() < tolerance * expected.norm()
    probe = probe_of(cpu_backend(path), spec, iter(experts))
    for start, count in [(0, 1), (9, 1), (1, 2), (100, 7), (30, 16), (200, 131)]:
        assert torch.equal(probe(x[start : start + count]), whole[start : start + count])


@pytest.mark.parametrize(
    ("formats", "tolerance"),
    [(("float",) * 3, 1e-3), (("Q4_K", "Q6_K", "Q4_K"), 0.03), ((None, "float", "float"), 1e-3)],
    ids=str,
)
def test_adapters_agree_and_a_row_depends_on_its_own_alone(path, formats, tolerance):
    experts = experts_in([each or "float" for each in formats], has_biases=False)
    experts = [each if formats[0] else replace(each, gate=None) for each in experts]

    def runner(backend):
        layer = with_adapters(backend, backend.experts(PLAIN, experts), experts, PLAIN.router)
        probe = Probe(backend, WIDTH, lambda x, step: layer(x, x, step))

        def run(x, *sequences):
            counts, slots, scales = zip(*sequences, strict=True)
            adapters = {"adapter_slots": np.int32(slots), "adapter_scales": np.float32(scales)}
            return probe(x, [(0, n) for n in counts], [[0] * 4] * len(counts), **adapters)

        return probe, run

    sequences = [(40, 0, 1), (2, NO_SLOT, 1), (1, 1, 0.5), (3, 2, 1), (9, 1, -2), (4, 0, 0.3)]
    x = rows(59)[:, WIDTH:].contiguous()
    together = runner(cpu_backend(path, threads=1))[1](x, *sequences)
    expected = runner(ReferenceBackend())[1](x, *sequences)
    assert (together - expected).norm() < tolerance * expected.norm()
    (plain, run), start = runner(cpu_backend(path)), 0
    for count, slot, scale in sequences:
        own = slice(start, start := start + count)
        assert torch.equal(run(x[own], (count, slot, scale)), together[own])
        assert torch.equal(plain(x[own]), together[own]) == (slot in (NO_SLOT, 2))


@pytest.mark.parametrize("name", SIZES)
def test_routing_strays_less_from_transformers_than_with_rows_in_bfloat16(name):
    """Which is what the publishers' routers read."""
    (spec, weights_of), x = published_router(name, 2048), randn(1024, 2048)
    x[:, :2] *= 30
    backend, count = cpu_backend(runnable_paths()[0]), len(spec.router)
    into, down = Weight(torch.zeros(1, count)), Weight(torch.zeros(count, 1))
    layer = backend.experts(spec, (Expert(None, into, down, down_bias=e) for e in torch.eye(count)))

    def layers(x, step):
        return layer(backend.collective(lambda rows: rows[:, :count], x, count), x, step)

    ours = torch.cat([*map(Probe(backend, 2048, layers), x.split(512))])
    right, theirs = weights_of(x), weights_of(x.bfloat16().float())
    strays, their_strays = (((each > 0) != (right > 0)).any(dim=1) for each in (ours, theirs))
    assert strays.sum() < their_strays.sum()
    torch.testing.assert_close(ours[~strays], right[~strays], rtol=5e-3, atol=0)


@pytest.mark.parametrize("name", ["plain", "sigmoid in groups"])
def test_ties_go_to_the_lowest_experts_and_the_others_are_not_used(path, name):
    spec = replace(SPECS[name], selection_bias=None)
    experts = list(experts_in(("float",) * 3, has_biases=False))
    poisoned = [replace(each, down_bias=torch.full((WIDTH,), torch.nan)) for each in experts[3:]]
    x = rows(512)
    x[:, WIDTH:] = 0
    result = probe_of(cpu_backend(path), spec, experts[:3] + poisoned)(x)
    expected = probe_of(ReferenceBackend(), spec, experts)(x)
    assert (result - expected).norm() < 1e-3 * expected.norm()


def test_a_row_that_is_not_finite_spoils_only_itself(path):
    probe = probe_of(cpu_backend(path), PLAIN, experts_in(("float",) * 3, has_biases=False))
    x = rows(9)
    clean = probe(x)
    x[0, 0], x[1, WIDTH] = torch.inf, torch.nan
    result = probe(x)
    assert result[:2].isnan().all()
    assert torch.equal(result[2:], clean[2:])
