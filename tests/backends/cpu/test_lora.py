"""Layers in parts of mixed formats, and adapters on them."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.probes import Probe, cpu_backend, randn, weight_in
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import LoraFactors, LoraSpec
from tokenmill.backends.step import NO_SLOT

WIDTH, MAX_RANK = 83, 40

# The formats and outputs of the matrices, the outputs of an adapter's parts, and a tolerance.
LAYERS = {
    "joined": ([("float", 101)], (50, 18, 33), 1e-3),
    "parts": ([("int8", 37), ("float", 31), ("bf16", 60)], (20, 48, 60), 0.02),
    "gated": ([("bf16", 70), ("bf16", 70)], (70, 70), 0.01),
    "gated parts": ([("float", 70), ("int8", 70)], (70, 70), 0.02),
    "quantized": ([("Q4_K", 64), ("Q6_K", 23)], (41, 23, 23), 0.02),
    "head": ([("int8", 101)], (101,), 0.02),
    "gated, quantized": ([("AWQ", 40), ("AWQ", 40)], (40, 40), 0.03),
}


def base_of(backend, name):
    weights = [weight_in(kind, (n, WIDTH), n + i) for i, (kind, n) in enumerate(LAYERS[name][0])]
    if name.startswith("gated"):
        return backend.gated_linear(*weights, "silu")
    if name == "head":
        return backend.head(weights[0], soft_cap=3.0)
    bias = randn(sum(LAYERS[name][1])) / 3
    return backend.linear(weights if len(weights) > 1 else weights[0], bias, "gelu_tanh")


def factors_of(widths, ranks, seed):
    """The rows of A differ a hundredfold in size, and B's columns make up for it. One has gains."""
    parts = []
    for width, rank in zip(widths, ranks, strict=False):
        sizes = torch.logspace(-1, 1, rank)
        a = randn(rank, WIDTH, seed=seed + width) * sizes[:, None] / WIDTH**0.5
        b = randn(width, rank, seed=seed) / sizes / rank**0.5
        terms = randn(2, width) / 2 if rank in (7, MAX_RANK) else ()
        parts.append(LoraFactors(a, b, *terms) if rank else None)
    return parts


class Adapted:
    def __init__(self, backend, name):
        widths = LAYERS[name][1]
        self.layer = backend.lora(base_of(backend, name), LoraSpec(widths, 4, MAX_RANK))
        self._probe = Probe(backend, WIDTH, self.layer)
        for slot, ranks in enumerate([(16, 16, 16), (1, 0, 7), (0, MAX_RANK, 0)]):
            self.layer.load(slot, self.layer.prepare(factors_of(widths, ranks, slot)))

    def __call__(self, x, sequences):
        """Each is a number of rows, a slot and a scale."""
        counts, slots, scales = zip(*sequences, strict=True)
        return self._probe(
            x,
            [(0, count) for count in counts],
            [[0] * 4] * len(counts),
            adapter_slots=np.array(slots, np.int32),
            adapter_scales=np.array(scales, np.float32),
        )


@pytest.mark.parametrize("name", LAYERS)
def test_adapters_agree_and_a_row_depends_on_its_own_alone(path, name):
    sequences = [(13, 0, 1), (2, NO_SLOT, 1), (1, 1, 0.5), (3, 3, 1), (7, 2, -2), (4, 0, 0.3)]
    x = randn(30, WIDTH)
    together = Adapted(cpu_backend(path, threads=1), name)(x, sequences)
    expected = Adapted(ReferenceBackend(), name)(x, sequences)
    assert ((together - expected).norm(dim=1) < LAYERS[name][2] * expected.norm(dim=1)).all()

    adapted = Adapted(cpu_backend(path), name)
    each_row = [(1, slot, scale) for count, slot, scale in sequences for _ in range(count)]
    alone = [adapted(row[None], [sequence]) for row, sequence in zip(x, each_row, strict=True)]
    assert torch.equal(torch.cat(alone), together)

    backend = cpu_backend(path)
    base = base_of(backend, name)
    plain = Probe(backend, WIDTH, lambda x, _: base(x))(x)
    empty = (NO_SLOT, 2, 3) if name == "head" else (NO_SLOT, 3)
    is_plain = torch.tensor([slot in empty for _, slot, _ in each_row])
    assert torch.equal((together == plain).all(dim=1), is_plain)


def test_a_slot_forgets_all_that_it_held(path):
    adapted, x = Adapted(cpu_backend(path), "joined"), randn(3, WIDTH)
    layer, plain = adapted.layer, adapted(x, [(3, NO_SLOT, 1)])
    layer.load(0, layer.prepare(factors_of((50, 18, 33), (1, 0, 7), 1)))
    result = adapted(x, [(3, 0, 1)])
    assert torch.equal(result, adapted(x, [(3, 1, 1)]))
    assert torch.equal(result[:, 50:68], plain[:, 50:68])
    untrained = LoraFactors(randn(8, WIDTH), torch.zeros(50, 8))
    for prepared in (None, layer.prepare([None] * 3), layer.prepare([untrained, None, None])):
        layer.load(0, prepared)
        assert torch.equal(adapted(x, [(3, 0, 1)]), plain)


def test_an_adapter_is_prepared_on_any_thread_and_freed_once_no_slot_holds_it(path):
    adapted, x = Adapted(cpu_backend(path), "joined"), randn(3, WIDTH)
    with ThreadPoolExecutor(1) as thread:
        prepared = thread.submit(adapted.layer.prepare, factors_of((50, 18, 33), (16,) * 3, 0))
        memory = weakref.ref(prepared.result().numbers.base)
        adapted.layer.load(3, prepared.result())
        del prepared
        thread.submit(int).result()
        assert torch.equal(adapted(x, [(3, 3, 1)]), adapted(x, [(3, 0, 1)]))
        adapted.layer.load(3, None)
        assert memory() is None


def test_an_adapter_that_stays_keeps_no_memory_of_one_that_has_gone(path):
    layer, factors = (
        Adapted(cpu_backend(path), "joined").layer,
        factors_of((50, 18, 33), (4,) * 3, 0),
    )
    stays, goes = layer.prepare(factors), weakref.ref(layer.prepare(factors).numbers.base)
    assert stays.numbers.any()
    assert goes() is None


def test_factors_and_slots_that_do_not_fit_are_refused(path):
    adapted = Adapted(cpu_backend(path), "joined")
    for widths, ranks in [((50, 18, 33), (MAX_RANK + 1, 0, 0)), ((50, 19, 33), (4, 4, 4))]:
        with pytest.raises(ValueError, match="do not fit"):
            adapted.layer.prepare(factors_of(widths, ranks, 0))
    with pytest.raises(ValueError, match="no slot 4"):
        adapted(randn(1, WIDTH), [(1, 4, 1)])
