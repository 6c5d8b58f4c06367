"""The C kernels' quantized matrices against each format's own dequantization."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from tests.backends.cpu.test_linear import embedded, relative_error
from tests.support.probes import Probe, cpu_backend, randn
from tests.support.quantized import FORMATS, random_quantized
from tokenmill.backends.cpu.linear import Matrix
from tokenmill.backends.cpu.paths import runnable_paths
from tokenmill.weights.gguf import blocks
from tokenmill.weights.gguf.header import tensor_types
from tokenmill.weights.int4 import quantize_int4
from tokenmill.weights.quantized import Factor, join_quantized

# What rounding the activations to bytes costs. llama.cpp's rounding costs 5.4e-3 on normal rows.
TOLERANCE = 6.5e-3
TYPES = {each.name: each for each in tensor_types().values()}


def linear(backend, weight):
    layer = backend.linear(weight)
    return Probe(backend, weight.shape[1], lambda x, step: layer(x))


def gated(backend, gate, up):
    layer = backend.gated_linear(gate, up, "silu")
    return Probe(backend, gate.shape[1], lambda x, step: layer(x))


def from_random_bytes(name, height):
    _, block_size, block_bytes = TYPES[name]
    count = 512 // block_size + 1  # Short blocks leave the last chunk short.
    rows = np.random.default_rng(0).integers(0, 256, (height, count * block_bytes), np.uint8)
    read = blocks.unpack(rows, name, count * block_size)
    # Random bytes would give scales that are not finite.
    tame = random_quantized(name, *read.shape)
    return replace(read, scales=tame.scales, mins=tame.mins)


@pytest.mark.parametrize("kind", FORMATS)
def test_products_agree_and_a_row_never_depends_on_its_batch(path, kind):
    for outputs, inputs in [(67, 130), (210, 1376), (40, 768)]:
        weight, x = random_quantized(kind, outputs, inputs), randn(29, inputs, seed=1)
        ours = linear(cpu_backend(path, threads=1), weight)
        whole = ours(x)
        assert relative_error(whole, x @ weight.dequantize().T) < TOLERANCE
        for count in (1, 2, 3, 4, 5, 6, 7, 14):
            assert torch.equal(ours(x[count : 2 * count]), whole[count : 2 * count])


@pytest.mark.parametrize("is_table", [False, True])
def test_so_do_those_of_floats_quantized_at_load(path, is_table):
    weight, x = quantize_int4(randn(200, 544), is_table), randn(29, 544, seed=1)
    ours = linear(cpu_backend(path, threads=1), weight)
    whole = ours(x)
    assert relative_error(whole, x @ weight.dequantize().T) < TOLERANCE
    assert all(torch.equal(ours(x[:count]), whole[:count]) for count in range(1, 8))


@pytest.mark.parametrize("kind", FORMATS)
def test_every_weight_is_kept_exactly_in_a_shard_that_cuts_groups(path, kind):
    weight = random_quantized(kind, 90, 600).columns(range(200, 533)).rows(range(1, 90, 2))
    expected, tiny = weight.dequantize(), {"rtol": 1e-5, "atol": 1e-6}
    rows = embedded(cpu_backend(path, threads=1), weight, [0, *range(45)], torch.zeros(1, 333))
    torch.testing.assert_close(rows[1:], expected, **tiny)
    # A lone number is rounded to within 1 in 4000, and to the same for every column.
    products = linear(cpu_backend(path, threads=1), weight)(torch.eye(333)).T
    rounding = (products * expected).sum() / expected.square().sum()
    assert rounding == pytest.approx(1, abs=8e-3)
    torch.testing.assert_close(products / rounding, expected, **tiny)


def test_a_table_of_whole_q4_k_chunks_gives_its_rows_back(path):
    weight = random_quantized("Q4_K", 70, 512)
    rows = embedded(cpu_backend(path, threads=1), weight, [0, *range(70)], torch.zeros(1, 512))
    torch.testing.assert_close(rows[1:], weight.dequantize(), rtol=1e-5, atol=1e-6)


def test_the_errors_of_a_long_q4_k_row_do_not_lean_one_way(path):
    weight, x = random_quantized("Q4_K", 64, 8192), randn(256, 8192)
    errors = linear(cpu_backend(path), weight)(x) - x @ weight.dequantize().T
    assert errors.mean(0).abs().mean() < 0.1 * errors.std()


@pytest.mark.parametrize("kind", ["Q4_0", "Q2_K", "Q8_0", "GPTQ-desc_act", "FP8-block"])
def test_gated_matrices_agree_on_any_number_of_threads(path, kind):
    both, x = random_quantized(kind, 150, 300), randn(301, 300)
    gate, up = both.rows(range(75)), both.rows(range(75, 150))
    whole = gated(cpu_backend(path), gate, up)(x)
    expected = silu(x @ gate.dequantize().T) * (x @ up.dequantize().T)
    assert relative_error(whole, expected) < 2 * TOLERANCE
    alone = gated(cpu_backend(path, threads=1), gate, up)
    assert torch.equal(alone(x), whole)
    assert torch.equal(alone(x[300:]), whole[300:])


@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q4_K", "Q5_0", "Q6_K", "Q8_0", "IQ4_NL", "MXFP4", "IQ2_XS", "IQ2_XXS"]
)
def test_sums_do_not_overflow_at_the_extreme_levels(path, kind):
    weight = random_quantized(kind, 2, 512)
    levels = weight.format.level_table()
    codes = torch.stack([levels.argmax(), levels.argmin()]).byte()[:, None].expand(2, 512)
    scales = [Factor(each.values[:, :1], each.groups * 0) for each in weight.scales]
    weight = replace(weight, stored=codes, scales=tuple(scales))
    x = torch.stack([torch.ones(512), -torch.ones(512), (torch.arange(512) % 16 < 9).float()])
    ours = linear(cpu_backend(path), weight)(x)
    torch.testing.assert_close(ours, x @ weight.dequantize().T, rtol=1.6e-2, atol=0)


@pytest.mark.parametrize(
    ("kind", "block"), [("Q4_0", 32), ("Q8_0", 32), ("Q4_K", 256), ("IQ2_XXS", 256)]
)
@pytest.mark.parametrize("outlier", [1, 300])
def test_activations_lose_less_than_with_one_scale_to_a_block(path, kind, block, outlier):
    """Which is how llama.cpp rounds them."""
    weight, x = random_quantized(kind, 64, 1024), randn(64, 1024)
    x[:, 100] *= outlier
    blocks = x.unflatten(1, (-1, block))
    steps = blocks.abs().amax(2, keepdim=True) / 127
    theirs = ((blocks / steps).round() * steps).flatten(1) @ weight.dequantize().T
    ours, right = linear(cpu_backend(path), weight)(x), x @ weight.dequantize().T
    assert relative_error(ours, right) < 0.95 * relative_error(theirs, right)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("width", [70, 512])
@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "FP8-channel"])
def test_a_row_that_is_not_finite_shows_it_and_spoils_no_other(path, kind, width, poison):
    ours, x = linear(cpu_backend(path), random_quantized(kind, 20, width)), randn(3, width)
    x[2] = 0
    clean = ours(x)
    x[1, 69] = poison
    spoiled = ours(x)
    assert spoiled[1].isnan().all()
    assert torch.equal(spoiled[[0, 2]], clean[[0, 2]])
    assert not clean[2].any()


@pytest.mark.parametrize("kind", [kind for kind, each in FORMATS.items() if not each.codebook])
def test_a_matrix_takes_what_its_layout_says_and_little_more_than_its_file(kind):
    backend, weight = cpu_backend(runnable_paths()[0]), random_quantized(kind, 32, 1024)
    codes = Matrix.from_address(backend.head(weight).address).codes
    bits = codes.bits * codes.width / 1024 + codes.factor_bytes / 32
    assert bits == backend.layout(weight.format).bits
    stated = weight.format
    in_file = stated.bits_per_weight
    if len(stated.mins) > len(stated.scales):
        in_file -= stated.mins[1].bits_per_weight
    assert bits <= 1.06 * in_file


@pytest.mark.parametrize("name", blocks.FORMATS)
def test_codes_that_are_read_from_a_file_s_blocks_give_the_bits_of_unpacked_ones(path, name):
    read = from_random_bytes(name, 150)
    unpacked, x = replace(read, stored=read.codes, blocks=None), randn(3, read.shape[1])
    even, odd = range(0, 150, 2), range(1, 150, 2)
    expected = gated(cpu_backend(path), unpacked.rows(even), unpacked.rows(odd))(x)
    for gate in read, unpacked:
        assert torch.equal(gated(cpu_backend(path), gate.rows(even), read.rows(odd))(x), expected)
    for last in read, unpacked:
        joined = join_quantized([read.rows(range(70)), last.rows(range(70, 150))])
        assert torch.equal(joined.codes, unpacked.codes)
    assert torch.equal(read.columns(range(40, 300)).codes, unpacked.codes[:, 40:300])


@pytest.mark.parametrize("name", [name for name, each in blocks.FORMATS.items() if each.codebook])
def test_a_codebook_gives_those_bits_for_any_rows_and_in_a_table_and_a_shard(path, name):
    read = from_random_bytes(name, 70).columns(torch.arange(96, 512).roll(128))
    assert read.blocks
    unpacked, x = replace(read, stored=read.codes, blocks=None), randn(29, read.shape[1])
    ours, expected = linear(cpu_backend(path), read), linear(cpu_backend(path), unpacked)(x)
    assert all(torch.equal(ours(x[:count]), expected[:count]) for count in (1, 2, 7, 29))
    assert relative_error(expected, x @ read.dequantize().T) < TOLERANCE
    rows = embedded(cpu_backend(path), read, [0, *range(70)], torch.zeros(1, read.shape[1]))
    torch.testing.assert_close(rows[1:], read.dequantize(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", blocks.FORMATS)
def test_a_file_s_matrix_takes_what_its_layout_says_and_at_most_1_3_times_its_bytes(name):
    backend, weight = cpu_backend(runnable_paths()[0]), from_random_bytes(name, 32)
    codes = Matrix.from_address(backend.head(weight).address).codes
    bits = codes.cell_bits / 8 + codes.factor_bytes / 32
    assert bits == backend.layout(weight.format).bits
    assert bits <= 1.3 * 8 * TYPES[name].block_bytes / TYPES[name].block_size
