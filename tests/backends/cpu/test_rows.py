"""Sums, gates and embeddings in several parts."""

import numpy as np
import pytest
import torch

from tests.support.probes import Probe, cpu_backend, randn
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import NormWeights
from tokenmill.weights.weight import Weight

WIDTH = 37


@pytest.mark.parametrize("activation", ["sigmoid", "silu", "gelu_tanh"])
def test_sums_and_gates_agree_and_leave_their_arguments_alone(path, activation):
    def run(backend):
        one_gate = backend.linear(Weight(randn(1, WIDTH) / 6))
        norm = backend.norm(NormWeights(randn(WIDTH), 1e-6))

        def layers(x, step):
            y = backend.gate(norm(backend.add(x, None, 3.0), None)[0], x, activation)
            z = backend.gate(backend.add(x, y, 0.7), one_gate(x), activation)
            return backend.add(backend.add(x, z), y)

        return Probe(backend, WIDTH, layers)(randn(50, WIDTH))

    expected = run(ReferenceBackend())
    assert (run(cpu_backend(path)) - expected).norm() < 2e-4 * expected.norm()


def test_each_embedding_takes_its_own_part_of_a_given_row_or_none(path):
    def run(backend):
        tables = [
            backend.embedding(Weight(randn(5, WIDTH, seed=1))),
            backend.embedding(Weight(torch.zeros(1, WIDTH)), 0.0, given_part=2),
            backend.embedding(Weight(randn(5, WIDTH, seed=2)), 2.0, given_part=None),
        ]

        def layers(x, step):
            for table in tables:
                x = backend.add(x, table(step), 2.0)
            return x

        given = [(1, randn(2, 3 * WIDTH, seed=3)), (4, randn(1, 3 * WIDTH, seed=4))]
        ids = np.array([0, 1, 2, 3, 4, 0], np.int32)
        return Probe(backend, WIDTH, layers)(randn(6, WIDTH), token_ids=ids, embeddings=given)

    expected = run(ReferenceBackend())
    assert (run(cpu_backend(path)) - expected).norm() < 2e-4 * expected.norm()
