"""Every other layer against the reference, at sizes that are no multiple of a tile.

Triton builds other kernels for multiples of 16, so the matmul also gets shapes like real models'.
"""

from functools import partial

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
from tests.backends.cuda.support.slow import cases
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import NormWeights, QkNormSpec
from tokenmill.weights.weight import Weight

WIDTH, OUTPUTS = 301, 75
INT8_TOLERANCE = 0.02
"""Against the weights as given. One product of normal numbers loses about 0.007."""
MATMULS = {
    "cuBLAS": {},
    "batch-invariant": {"batch_invariant": True},
    "int8": {"format": "int8"},
    "int8 in float16": {"format": "int8", "capability": 75},
}


def weight(seed, weight_format="float", outputs=OUTPUTS):
    return Weight(exact(outputs, WIDTH, seed=seed, spread=WIDTH**-0.5), weight_format)


def check(backend, build, widths, x, tolerance=0.01, exactly=None):
    (outputs,) = Probe(backend, build, widths, [len(x)]).feed([x], [{0: (0, len(x))}])
    assert_close(outputs, on_reference(exactly or build, widths, [x])[0], tolerance)


def without_step(make):
    def build(backend):
        layer = make(backend)
        return lambda x, step: layer(x)

    return build


@pytest.mark.parametrize("matmul", MATMULS)
@pytest.mark.parametrize(
    "make",
    [
        lambda backend, kind: backend.linear(weight(1, kind), exact(OUTPUTS), "gelu_tanh"),
        lambda backend, kind: backend.gated_linear(weight(1, kind), weight(2, kind), "silu"),
        lambda backend, kind: backend.head(weight(1, kind), soft_cap=1.5),
    ],
    ids=["bias and activation", "gated", "capped head"],
)
def test_linear_layers(new_backend, make, matmul):
    options = dict(MATMULS[matmul])
    kind = options.pop("format", "float")
    build, exactly = (without_step(partial(make, kind=each)) for each in (kind, "float"))
    tolerance = INT8_TOLERANCE if kind == "int8" else 0.01
    check(new_backend(**options), build, (WIDTH, OUTPUTS), exact(3, WIDTH), tolerance, exactly)


def test_an_int8_table_survives_a_constant_column_that_meets_a_huge_activation(new_backend):
    """As in GPT-2. With a scale for each row alone, the logits would be off by about 0.1."""
    table, x = weight(1).values, exact(3, WIDTH)
    table[:, 5], x[:, 5] = -0.2 + table[:, 5] / 100, 192
    build = without_step(lambda backend: backend.head(Weight(table, "int8")))
    probe = Probe(new_backend(), build, (WIDTH, OUTPUTS), [3])
    (logits,) = probe.feed([x], [{0: (0, 3)}])
    assert (logits - x @ table.T).abs().max() < 0.04


def test_logits_are_not_rounded_to_16_bits(new_backend):
    build = without_step(lambda backend: backend.head(weight(1)))
    check(new_backend(), build, (WIDTH, OUTPUTS), exact(3, WIDTH), tolerance=1e-5)


def test_activations_wider_than_one_block(new_backend):
    parts = weight(1, outputs=1030), weight(2, outputs=1030)
    build = without_step(lambda backend: backend.gated_linear(*parts, "gelu_tanh"))
    check(new_backend(), build, (WIDTH, 1030), exact(3, WIDTH, spread=8))


def both_products(backend, kind, shape, batch_invariant=False):
    weights = Weight(exact(*shape, seed=1, spread=shape[1] ** -0.5), kind)
    bias = exact(shape[0], seed=2)
    ours = multiplier(backend, [weights], bias, batch_invariant)
    return ours, ReferenceBackend().linear(weights, bias)


SHAPES = {
    "odd": (OUTPUTS, WIDTH),
    "odd and split": (61, 1601),
    "real and split": (128, 1536) if IS_SIMULATED else (4096, 14336),
    "real and wide": (768, 64) if IS_SIMULATED else (28672, 4096),
}


@pytest.mark.parametrize("num_rows", cases([16, 17, 1100], 17))
@pytest.mark.parametrize("shape", ["odd", "real and split"])
def test_each_int8_tile_gives_the_quantized_product(new_backend, shape, num_rows):
    x = exact(num_rows, SHAPES[shape][1])
    multiply, reference = both_products(new_backend(), "int8", SHAPES[shape])
    assert_close(multiply(x), reference(x), 1e-3)


@pytest.mark.parametrize("kind", cases(["float", "int8"], "float"))
@pytest.mark.parametrize("shape", cases(SHAPES, "odd and split"))
def test_the_batch_invariant_matmul_gives_a_row_the_same_bits_anywhere(new_backend, shape, kind):
    """Few rows get a program for each split, and many get a larger tile that adds them itself."""
    multiply, reference = both_products(new_backend(), kind, SHAPES[shape], batch_invariant=True)
    x = exact(260 if IS_SIMULATED else 2000, SHAPES[shape][1])
    together = multiply(x)
    assert_close(together, reference(x), 1e-3)
    for rows in (slice(77, 78), slice(3, 20), slice(101, 199)):
        assert torch.equal(multiply(x[rows]), together[rows])


@pytest.mark.parametrize("centered", [False, True])
def test_norms_add_the_residual_and_pass_it_on(new_backend, centered):
    bias = exact(WIDTH, seed=2) if centered else None

    def build(backend):
        norm = backend.norm(NormWeights(1 + exact(WIDTH, spread=0.3), 0.5, bias, centered))
        return lambda x, step: norm(*norm(*norm(x, None)))[0]

    check(new_backend(), build, (WIDTH, WIDTH), exact(3, WIDTH, seed=5, spread=0.5) + 1)


def test_the_residual_outgrows_float16_unharmed(new_backend):
    def build(backend):
        norm = backend.norm(NormWeights(torch.ones(WIDTH), 1e-6))
        return lambda x, step: norm(x, norm(x, x)[1])[0]

    x = exact(2, WIDTH)
    x[:, 7] = 49152
    check(new_backend(capability=75), build, (WIDTH, WIDTH), x)


def test_a_norm_across_heads_takes_the_means_of_all_ranks(new_backend):
    def build(backend):
        spec = QkNormSpec(exact(WIDTH - 10), 1e-6, WIDTH - 20, (0.01, 0.07))
        norm = backend.qk_norm(spec, lambda terms: backend.collective(lambda x: 3 * x, terms, 2))
        return lambda x, step: norm(x)

    check(new_backend(), build, (WIDTH, WIDTH), exact(3, WIDTH))


def test_sums_and_gates_on_the_float32_residual(new_backend):
    def build(backend):
        norm = backend.norm(NormWeights(torch.ones(WIDTH), 1e-6))
        one, square = (backend.linear(weight(1, outputs=each)) for each in (1, WIDTH))

        def layer(x, step):
            normed, residual = norm(x, backend.add(x, None, 0.5))
            total = backend.add(normed, residual, 0.75)
            gated = backend.gate(norm(total, None)[0], one(x), "sigmoid")
            return backend.gate(gated, square(total), "gelu_tanh")

        return layer

    check(new_backend(), build, (WIDTH, WIDTH), exact(3, WIDTH), 0.015)


@pytest.mark.parametrize("part", [None, 1])
def test_an_embedding_takes_its_own_part_of_what_is_given(new_backend, part):
    def run(backend):
        def build(backend):
            embed = backend.embedding(weight(1), 2.0, given_part=part)
            return lambda x, step: embed(step)

        probe, given = Probe(backend, build, (WIDTH, WIDTH), [3]), [(1, exact(2, 2 * WIDTH))]
        return probe.run(batch_of({0: (0, 3)}, probe.page_table, [4, 5, 6], embeddings=given))

    assert_close(run(new_backend()), run(ReferenceBackend()))


@pytest.mark.parametrize("kind", ["float", "int8"])
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings(new_backend, tied, kind):
    def run(backend, kind):
        def build(backend):
            table = backend.head(weight(1, kind)) if tied else weight(1, kind)
            embed = backend.embedding(table, 3.0, positions=None if tied else weight(2).values)
            return lambda x, step: embed(step)

        probe = Probe(backend, build, (WIDTH, WIDTH), [12, 2])
        token_ids = [0, OUTPUTS - 1, OUTPUTS, -1, -1, -9, 5]
        given = [(3, exact(2, WIDTH))]
        spans = {0: (7, 12), 1: (0, 2)}
        return probe.run(batch_of(spans, probe.page_table, token_ids, embeddings=given))

    assert_close(
        run(new_backend(), kind),
        run(ReferenceBackend(), "float"),
        INT8_TOLERANCE if kind == "int8" else 0.01,
    )


def test_each_head_has_its_own_matrix(new_backend):
    weights, x = [weight(seed, outputs=96) for seed in range(2)], exact(5, 2 * (WIDTH + 6))

    def build(backend):
        layer = backend.per_head_linear(weights, num_passed=6, num_after=x.shape[1])
        return lambda x, step: layer(x, x)

    check(new_backend(), build, (x.shape[1], 2 * (96 + 6) + x.shape[1]), x)
