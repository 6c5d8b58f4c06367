"""Quantized weights are widened to exactly what their format defines."""

import pytest
import torch

from tests.backends.cuda.support.cards import IS_SIMULATED
from tests.backends.cuda.support.probe import (
    Probe,
    assert_close,
    batch_of,
    exact,
    multiplier,
    on_reference,
)
from tests.backends.cuda.support.slow import slow_case
from tests.support.quantized import FORMATS, random_quantized
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.weights.weight import Weight

DEPTH = 512 if IS_SIMULATED else 4096


def assert_exact_product(backend, weight, num_rows=3):
    """Only the order of the float32 sum may differ."""
    x, rounded = (
        exact(num_rows, weight.shape[1]),
        weight.dequantize().to(backend._device.card.dtype),
    )
    assert_close(
        multiplier(backend, [weight], batch_invariant=True)(x), x @ rounded.float().T, 1e-4
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_whole_and_as_a_shard_that_cuts_its_groups(new_backend, kind):
    weight = random_quantized(kind, 48, DEPTH)
    assert_exact_product(new_backend(), weight)
    assert_exact_product(new_backend(), weight.rows(range(5, 42)).columns(range(200, 323)))


@pytest.mark.parametrize("kind", ["FP8-channel", "NVFP4"])
def test_small_floats_are_widened_exactly_down_to_their_subnormal_numbers(new_backend, kind):
    weight, backend = random_quantized(kind, 64, 64), new_backend()
    rounded = weight.dequantize().to(backend._device.card.dtype)
    assert torch.equal(
        multiplier(backend, [weight], batch_invariant=True)(torch.eye(64)), rounded.float().T
    )


@pytest.mark.parametrize("kind", ["Q5_K", "NVFP4", "W8A16"])
def test_in_float16(new_backend, kind):
    assert_exact_product(new_backend(capability=75), random_quantized(kind, 16, 288))


@pytest.mark.parametrize(
    ("kind", "depth"), [slow_case("Q4_K", 1024), slow_case("MXFP4", 1056), ("FP8-block", 256)]
)
def test_a_row_has_the_same_bits_in_every_tile(new_backend, kind, depth):
    weight = random_quantized(kind, 128 if IS_SIMULATED else 4096, depth)
    multiply = multiplier(new_backend(), [weight], batch_invariant=True)
    x = exact(260 if IS_SIMULATED else 2000, depth)
    together = multiply(x)
    assert_close(together, x @ weight.dequantize().T)
    assert torch.equal(multiply(x[77:78]), together[77:78])


def test_parts_of_mixed_formats_and_orders(new_backend):
    kinds = [("Q4_K", 32), ("Q4_K", 16), ("Q6_K", 16), ("GPTQ-desc_act", 7), ("GPTQ-desc_act", 9)]
    parts = [random_quantized(*each, 256, seed) for seed, each in enumerate(kinds)]
    parts.append(Weight(exact(16, 256, spread=1 / 16)))

    def build(backend):
        fused = backend.linear(parts, exact(96))
        gated = backend.gated_linear(parts[1], parts[2], "silu")
        narrow = backend.linear(random_quantized("Q8_0", 96, 16))
        return lambda x, step: backend.add(fused(x), narrow(gated(x)))

    x = exact(3, 256)
    (outputs,) = Probe(new_backend(), build, (256, 96), [3]).feed([x], [{0: (0, 3)}])
    assert_close(outputs, on_reference(build, (256, 96), [x])[0])


@pytest.mark.parametrize(("kind", "width"), [("Q6_K", 1280), ("GPTQ-desc_act", 100)])
def test_a_table_serves_as_embedding_and_head(new_backend, kind, width):
    def run(backend):
        def build(backend):
            head = backend.head(random_quantized(kind, 37, width))
            embed = backend.embedding(head, 3.0)
            return lambda x, step: head(embed(step))

        probe = Probe(backend, build, (width, 37), [5])
        given = [(3, exact(1, width))]
        return probe.run(
            batch_of({0: (0, 5)}, probe.page_table, [0, 36, 37, -1, 5], embeddings=given)
        )

    assert_close(run(new_backend()), run(ReferenceBackend()))
