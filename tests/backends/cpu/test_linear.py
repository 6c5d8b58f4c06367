"""The C kernels' matrices and norms against `reference`, at sizes that fit no tile."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import torch

from tests.support.probes import Probe, batch_of, cpu_backend, randn, weight_in
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.fusion import fuse
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.selfcheck import SelfCheck
from tokenmill.backends.specs import AttentionSpec, NormWeights
from tokenmill.weights.weight import Weight

# Errors are relative to the root mean square of the right result.
FORMATS = {
    "bf16": (torch.bfloat16, "bf16", 4e-3),
    "fp16": (torch.float16, "float", 6e-4),
    "fp32": (torch.float32, "float", 6e-4),
    "int8": (torch.bfloat16, "int8", 2.5e-2),
}
LAYERS = {
    "plain": lambda backend, w: backend.linear(w[0]),
    "gelu": lambda backend, w: backend.linear(w[0], w[1].values[:, 0], "gelu_tanh"),
    "gated": lambda backend, w: backend.gated_linear(w[0], w[1], "silu"),
    "capped": lambda backend, w: backend.head(w[0], soft_cap=1.5),
}


def probe(backend, layer, weights, weight_format="float"):
    linear = LAYERS[layer](backend, [Weight(each, weight_format) for each in weights])
    return Probe(backend, weights.shape[-1], lambda x, step: linear(x))


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("number_format", FORMATS)
def test_linear_layers_agree_and_a_row_never_depends_on_its_batch(path, number_format, layer):
    dtype, weight_format, tolerance = FORMATS[number_format]
    for outputs, inputs in [(3, 5), (67, 130), (310, 70), (257, 1031)]:
        weights, x = (randn(2, outputs, inputs) * inputs**-0.5).to(dtype), randn(53, inputs, seed=1)
        ours = probe(cpu_backend(path), layer, weights, weight_format)
        whole = ours(x)
        assert relative_error(whole, probe(ReferenceBackend(), layer, weights)(x)) < tolerance
        for count in (*range(1, 14), 25):
            assert torch.equal(ours(x[count : 2 * count]), whole[count : 2 * count])
        on_one_thread = probe(cpu_backend(path, threads=1), layer, weights, weight_format)
        assert torch.equal(on_one_thread(x), whole)


@pytest.mark.parametrize("kind", ["bf16", "int8", "Q8_0"])
def test_each_head_has_its_own_matrix(path, kind):
    weights, x = [weight_in(kind, (64, 96), seed) for seed in range(5)], randn(29, 5 * 102)

    def probe(backend):
        layer = backend.per_head_linear(weights, num_passed=6, num_after=x.shape[1])
        return Probe(backend, x.shape[1], lambda x, step: layer(x, x))

    ours = probe(cpu_backend(path))
    whole = ours(x)
    assert relative_error(whole, probe(ReferenceBackend())(x)) < 0.015
    assert all(torch.equal(ours(x[3:stop]), whole[3:stop]) for stop in (4, 16))


@pytest.mark.parametrize("number_format", FORMATS)
def test_integer_sums_do_not_overflow_when_a_row_equals_a_weight(path, number_format):
    dtype, weight_format, tolerance = FORMATS[number_format]
    rows = torch.stack([torch.ones(9001), -torch.ones(9001), randn(9001).sign(), randn(9001)])
    weights = rows.to(dtype)[None]
    ours = probe(cpu_backend(path), "plain", weights, weight_format)(rows)
    assert relative_error(ours, rows @ weights[0].float().T) < 2 * tolerance


@pytest.mark.parametrize("width", [64, 64 * 141])
def test_int8_sums_do_not_overflow_on_the_worst_transformed_rows(path, width):
    """Rows that are flat, or a few equal peaks, after the Walsh-Hadamard transform."""
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / 8
    at = torch.arange(width)
    shapes = [at >= 0, at < 16, at % 8 == 0, at % 4 == 0, at == 0, (at == 0) | (at == 8)]
    peaks = torch.stack(shapes).float()
    rows = (torch.cat([peaks, -peaks]).unflatten(1, (-1, 64)) @ hadamard).flatten(1)
    ours = probe(cpu_backend(path), "plain", rows[None], "int8")(rows)
    torch.testing.assert_close(ours, rows @ rows.T, rtol=FORMATS["int8"][2], atol=1e-3)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("number_format", FORMATS)
def test_a_row_that_is_not_finite_shows_it_and_spoils_no_other(path, number_format, poison):
    dtype, weight_format, _ = FORMATS[number_format]
    ours = probe(cpu_backend(path), "gated", randn(2, 20, 70).to(dtype), weight_format)
    x = randn(3, 70)
    x[2] = 0
    clean = ours(x)
    x[1, 69] = poison
    spoiled = ours(x)
    assert not spoiled[1].isfinite().all()
    assert torch.equal(spoiled[[0, 2]], clean[[0, 2]])
    assert not clean[2].any()


def embedded(backend, table, token_ids, given, scale=1.0, positions=None):
    """The rows of these tokens, the first of which are replaced by `given`."""
    embed, seen = backend.embedding(backend.head(table), scale, positions), []

    def keep(x):
        seen.append(x.clone())
        return x

    def forward(step):
        return backend.logit_rows(backend.collective(keep, embed(step), table.shape[1]), step)

    batch = batch_of([(0, len(token_ids))], [[0]], [])
    batch = replace(batch, token_ids=np.array(token_ids, np.int32), embeddings=[(0, given)])
    backend.compile(forward, 1, len(token_ids))(batch, [])()
    return seen[0]


@pytest.mark.parametrize("number_format", FORMATS)
def test_embeddings_come_back_out_of_the_heads_panels(path, number_format):
    dtype, weight_format, tolerance = FORMATS[number_format]
    table, positions, given = randn(45, 200).to(dtype), randn(5, 200, seed=1), randn(1, 200, seed=2)
    rows = embedded(
        cpu_backend(path), Weight(table, weight_format), [7, 0, 44, 45, -1], given, 3.0, positions
    )
    expected = torch.cat([given, 3 * table[[0, 44]].float(), torch.zeros(2, 200)]) + positions
    assert relative_error(rows, expected) < tolerance


@pytest.mark.parametrize("number_format", ["bf16", "fp16", "fp32"])
def test_a_tokens_own_embedding_gives_the_tokens_bits(path, number_format):
    dtype, weight_format, _ = FORMATS[number_format]
    table = randn(6, 203).to(dtype)
    rows = embedded(
        cpu_backend(path), Weight(table, weight_format), [0] * 6 + list(range(6)), table.float()
    )
    assert torch.equal(rows[:6], rows[6:])


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [3, 64, 131])
def test_norms_agree(path, width, centered):
    weights = NormWeights(randn(width, seed=1), 1e-5, randn(width) if centered else None, centered)

    def twice(backend):
        norm = backend.norm(weights)
        return Probe(backend, width, lambda x, step: norm(*norm(x, None))[0])

    x = randn(9, width, seed=2) + 2
    torch.testing.assert_close(twice(cpu_backend(path))(x), twice(ReferenceBackend())(x))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_whole_model_agrees(path, quantize):
    agreement = SelfCheck(cpu_backend(path), quantize).run()
    assert agreement.holds, str(agreement)


@pytest.mark.parametrize("number_format", FORMATS)
def test_fusing_removes_ops_and_changes_no_bit(path, number_format, monkeypatch):
    dtype, weight_format, tolerance = FORMATS[number_format]
    weights = [Weight(each, weight_format) for each in (randn(3, 192, 192) / 14).to(dtype)]
    ops = []

    def run(backend, fusing=fuse):
        def recording(entries):
            ops[:] = fusing(entries)
            return ops

        monkeypatch.setattr("tokenmill.backends.cpu.program.fuse", recording)
        norm = backend.norm(NormWeights(randn(192), 1e-5))
        gated, plain = (LAYERS[name](backend, weights) for name in ("gated", "gelu"))
        attend = backend.attention(AttentionSpec(1, 1, 64, 0.1, kv_cache_dtype=dtype))
        lift = backend.linear(weights[2].columns(range(64)))

        def layers(x, step):
            x, residual = norm(x, None)
            x, residual = norm(lift(attend(plain(gated(x)), step)), residual)
            return norm(plain(plain(x)), residual)[0]

        result = Probe(backend, 192, layers, num_pages=9)(randn(130, 192), page_table=[range(9)])
        encodings = sum(op.action == Kind.ENCODE for op in ops)
        additions = sum(op.action == Kind.MATMUL and op.residual is not None for op in ops)
        return result, (encodings, additions)

    apart, counts = run(cpu_backend(path, threads=2), fusing=list)
    assert counts == (5, 0)
    fused, counts = run(cpu_backend(path, threads=2))
    # Only a norm can encode integers, while any op can encode bf16.
    assert counts == (0 if weight_format == "bf16" and path.has_bf16 else 3, 2)
    assert torch.equal(fused, apart)
    assert relative_error(fused, run(ReferenceBackend())[0]) < 3 * tolerance
