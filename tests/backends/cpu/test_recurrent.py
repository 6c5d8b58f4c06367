"""Recurrent layers: against `reference`, and the same bits from any state that was saved."""

import numpy as np
import pytest
import torch

from tests.support.probes import Probe, cpu_backend, randn
from tests.support.recurrent import random_spec
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import NO_SLOT

SHAPES = {"as published": (1, 2, 128, 128, 4), "odd": (2, 6, 5, 67, 3), "one tap": (3, 3, 16, 8, 1)}


class Layers:
    """Two layers on the same input, so that their states lie side by side."""

    def __init__(self, backend, *shape):
        specs = [random_spec(*shape, seed=seed) for seed in (10, 20)]
        self.width = shape_of(specs[0]).width
        first, second = map(backend.recurrent, specs)

        def both(x, step):
            return backend.add(first(x, step), second(x, step))

        self._probe = Probe(backend, self.width, both, num_states=6)

    def __call__(self, *sequences):
        """Each is its rows, the slot to read, and the slots to write by row."""
        writes = [slots.get(row, NO_SLOT) for x, _, slots in sequences for row in range(len(x))]
        counts = [len(x) for x, _, _ in sequences]
        return self._probe(
            torch.cat([x for x, _, _ in sequences]),
            [(0, count) for count in counts],
            [[0] * 4] * len(sequences),
            state_reads=np.array([read for _, read, _ in sequences], np.int32),
            state_writes=np.array(writes, np.int32),
        ).split(counts)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("rule", ["delta", "mamba", "short"])
def test_it_agrees_and_does_not_depend_on_chunks_slots_or_threads(path, rule, shape):
    shape = rule, *shape
    alone, layers = (Layers(cpu_backend(path, threads), *shape) for threads in (1, 3))
    x = randn(41, layers.width)
    x[7, -1] = 200
    [whole] = alone((x, NO_SLOT, {}))
    [expected] = Layers(ReferenceBackend(), *shape)((x, NO_SLOT, {}))
    assert (whole - expected).norm() < 2e-5 * expected.norm()

    layers((x[:6] * torch.nan, NO_SLOT, {slot: slot for slot in range(6)}))
    steps = [
        # Snapshots of inner rows, beside a sequence that saves nothing.
        [(0, 20, NO_SLOT, {0: 1, 8: 2, 9: 3, 19: 0}), (0, 5, NO_SLOT, {})],
        # Two go on from one snapshot, one writes in place, and one starts a used slot again.
        [(9, 30, 2, {20: 4}), (9, 10, 2, {0: 5}), (20, 21, 0, {0: 0}), (0, 2, NO_SLOT, {1: 3})],
        [(1, 3, 1, {1: 1}), (30, 41, 4, {}), (10, 12, 5, {}), (21, 39, 0, {17: 0}), (2, 9, 3, {})],
        [(39, 41, 0, {}), (3, 4, 1, {}), (9, 11, 2, {})],
    ]
    for step in steps:
        results = layers(*((x[start:end], read, writes) for start, end, read, writes in step))
        for (start, end, _, _), result in zip(step, results, strict=True):
            assert torch.equal(result, whole[start:end])
