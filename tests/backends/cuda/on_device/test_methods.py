"""The products that are quicker than our plain tile, each on the formats that it takes."""

from dataclasses import replace

import pytest
import torch

from tests.backends.cuda.support.cards import IS_SIMULATED
from tests.backends.cuda.support.probe import (
    Probe,
    assert_close,
    exact,
    multiplier,
    on_reference,
    prefer,
)
from tests.backends.cuda.support.slow import cases, slow_case
from tests.support.quantized import FORMATS, random_quantized
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import Expert, ExpertsSpec
from tokenmill.weights.quantized import Factor, FactorFormat
from tokenmill.weights.weight import Weight

PAIRS = "pairs 8x64x512 2 3"
PAIRED = ["W4A16", "GPTQ", "AWQ", "Q4_0", "W4A16-channel", "MXFP4", "FP8-channel", "FP8-block"]


def with_scales(weight, dtype):
    """Rounded to bfloat16, which `pairs` would do, and then held in `dtype`."""
    (scale,), stated = weight.scales, weight.format
    scales = (Factor(scale.values.bfloat16().to(dtype), scale.groups),)
    formats = (FactorFormat(dtype, stated.scales[0].group_size),)
    mins, min_formats = weight.mins and (weight.mins[0], *scales), stated.mins[:1]
    stated = replace(stated, scales=formats, mins=min_formats and min_formats + formats)
    return replace(weight, format=stated, scales=scales, mins=mins)


def asking_for_fp8(weight):
    return replace(weight, format=replace(weight.format, has_fp8_activations=True))


def on_a_card_with(new_backend, capability):
    backend = new_backend(capability)
    if backend._device.card.capability < capability:
        pytest.skip(f"needs sm_{capability}")
    return backend


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((each, FORMATS[each].scales[0].dtype) for each in PAIRED), ("FP8-channel", torch.bfloat16)],
    ids=str,
)
def test_pairs_widen_every_code_to_its_value_rounded_once(new_backend, kind, dtype):
    """One column in each place of a word, in several groups and splits, and in the tail."""
    backend, depth = on_a_card_with(new_backend, 80), 1024 + 96
    weight = with_scales(random_quantized(kind, 64, depth), dtype)
    columns = torch.arange(8) * 153 + 48
    every_code = torch.arange(512).view(64, 8) // 2 % (1 << weight.format.bits)
    weight.codes[:, columns] = every_code.where(every_code & 127 != 127, 0).byte()
    chosen, multiply = prefer(backend, "linear *", PAIRS), multiplier(backend, [weight])
    rounded = weight.dequantize().bfloat16().float()
    assert torch.equal(multiply(torch.eye(depth)[columns]), rounded[:, columns].T)
    x = exact(3, depth)
    assert_close(multiply(x), x @ rounded.T, 1e-4)
    assert chosen == [PAIRS] * 2


@pytest.mark.parametrize("kind", cases(FORMATS, "AWQ", "GPTQ-desc_act", "NVFP4", "FP8-block"))
def test_few_rows_of_any_format_and_shard_are_near_the_dequantized_product(new_backend, kind):
    weight = random_quantized(kind, 48, 1024).rows(range(5, 42)).columns(range(128, 707))
    x = exact(9, weight.shape[1])
    assert_close(multiplier(new_backend(), [weight])(x), x @ weight.dequantize().T, 0.005)


@pytest.mark.parametrize(
    ("capability", "kinds", "width"),
    [(75, ["Q4_K", "GPTQ-desc_act", "int8"], 24), slow_case(90, ["FP8-block"], 8200)],
)
def test_prompts_go_through_scratch_memory_and_cublas(new_backend, capability, kinds, width):
    """Parts of several formats share one result, and a wide one is widened in shares."""
    depth = 300 if len(kinds) > 1 else 128
    weights = [
        Weight(exact(width, depth, spread=0.06), kind)
        if kind == "int8"
        else random_quantized(kind, width, depth)
        for kind in kinds
    ]
    backend, bias, x = new_backend(capability), exact(width * len(kinds)), exact(600, depth)
    x = x[:17] if IS_SIMULATED and capability == 75 else x
    chosen = prefer(backend, "")
    actual = multiplier(backend, weights, bias, dtype=backend._device.card.dtype)(x)
    assert_close(actual, ReferenceBackend().linear(weights, bias)(x), 0.005)
    assert chosen == ["cublas"] * len(kinds)


@pytest.mark.parametrize(
    ("capability", "kind", "method"),
    [(90, "FP8-channel", "scaled_mm"), (89, "FP8-channel", "fp8"), (90, "FP8-block", "fp8")],
)
def test_fp8_activations_lose_only_their_rounding(new_backend, capability, kind, method):
    backend, depth = on_a_card_with(new_backend, capability), 320
    weight, bias = asking_for_fp8(random_quantized(kind, 48, depth)), exact(48, spread=0.01)
    chosen, x = prefer(backend, ""), exact(33, depth)
    multiply = multiplier(backend, [weight], bias, dtype=torch.bfloat16)
    # Rows of any size, one of zeros, and one that must harm no other.
    sizes = 2.0 ** torch.arange(-8, 25)[:, None]
    x[:16] = x[:16].to(torch.float8_e4m3fn).float()
    x[5], x[6, 7] = 0, torch.inf
    actual, expected = multiply(x * sizes), x * sizes @ weight.dequantize().T + bias
    assert actual.isfinite().any(dim=1).tolist() == [row != 6 for row in range(len(x))]
    lossless = [row for row in range(16) if row != 6]
    assert_close(actual[lossless], expected[lossless], 0.005)
    assert_close(actual[16:], expected[16:], 0.04)
    assert chosen[0].split()[0] == method or not IS_SIMULATED


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # The rows of padding.
def test_experts_round_their_activations_to_fp8_too(new_backend):
    backend, x = on_a_card_with(new_backend, 89), exact(5, 256).to(torch.float8_e4m3fn).float()

    def expert(seed):
        shapes = enumerate([(160, 256), (160, 256), (256, 160)], 3 * seed)
        return Expert(*(asking_for_fp8(random_quantized("FP8-block", *s, n)) for n, s in shapes))

    def build(backend):
        experts = backend.experts(ExpertsSpec(exact(3, 256) / 16, 2, "silu"), map(expert, range(3)))
        return lambda x, step: experts(x, x, step)

    chosen = prefer(backend, "experts *", "fp8 64x64x128 4 3")
    (outputs,) = Probe(backend, build, (256, 256), [len(x)]).feed([x], [{0: (0, len(x))}])
    assert_close(outputs, on_reference(build, (256, 256), [x])[0], 0.04)
    assert set(chosen) == {"cublas", "fp8 64x64x128 4 3"}


@pytest.mark.parametrize(("asks", "batch_invariant"), [(False, False), (True, True)])
def test_activations_keep_their_bits_unless_asked_and_allowed(new_backend, asks, batch_invariant):
    weight, x = random_quantized("FP8-channel", 48, 128), exact(33, 128)
    weights = [asking_for_fp8(weight) if asks else weight]
    multiply = multiplier(new_backend(), weights, None, batch_invariant, torch.bfloat16)
    assert_close(multiply(x), x @ weight.dequantize().T, 0.005)
