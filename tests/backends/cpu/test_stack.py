"""Stacks of matrices, of which the caller chooses some for each row, against `reference`."""

import pytest
import torch

from tests.support.probes import cpu_backend, randn, weight_in
from tokenmill.backends.reference import ReferenceBackend

COUNT, TOP_K, WIDTH, HEIGHT = 5, 3, 96, 2 * 45


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("float", 1e-3), ("bf16", 0.01), ("int8", 0.03), ("IQ2_XS", 0.02)]
)
def test_products_agree_and_a_row_never_depends_on_its_batch(path, kind, tolerance):
    """There are more choices than one call of the kernel takes."""
    matrices = [weight_in(kind, (HEIGHT, WIDTH), seed) for seed in range(COUNT)]
    x, shares = randn(1400, WIDTH), randn(1400, TOP_K, seed=1)
    ids = randn(1400, COUNT, seed=2).topk(TOP_K).indices

    def results_of(backend, *row_counts):
        eager = backend.eager()
        stack = eager.stack(matrices, COUNT)
        with eager.running():
            return [
                [stack(x[:n], ids[:n], None, "silu"), stack(x[:n], ids[:n], shares[:n])]
                for n in row_counts
            ]

    whole, few = results_of(cpu_backend(path), 1400, 2)
    (right,) = results_of(ReferenceBackend(), 1400)
    for ours, first, expected in zip(whole, few, right, strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()
        assert torch.equal(first, ours[: len(first)])
