"""Routing, grouping and the grouped product, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.probe import Probe, assert_close, batch_of, exact, on_reference
from tests.support.expert_adapters import with_adapters
from tests.support.quantized import random_quantized
from tests.support.routers import SIZES, published_router
from tokenmill.backends.cuda.kernels.experts import route
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import ClampedSwiglu, Expert, ExpertsSpec
from tokenmill.backends.step import NO_SLOT
from tokenmill.weights.weight import Weight

HIDDEN, INNER = 64, 48


def matrix(kind, outputs, inputs, seed):
    if kind in ("float", "int8"):
        return Weight(exact(outputs, inputs, seed=seed, spread=inputs**-0.5), kind)
    # A shard, so that shuffled groups are padded in another way in each expert.
    return random_quantized(kind, outputs, 4 * inputs, seed).columns(range(inputs))


def layer_of(count, top_k, kinds=("float",) * 3, activation="silu", has_biases=False, **more):
    def expert(seed):
        shapes = [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
        weights = [kind and matrix(kind, *shapes[n], 3 * seed + n) for n, kind in enumerate(kinds)]
        biases = [exact(shape[0], seed=3 * seed + n) for n, shape in enumerate(shapes)]
        return Expert(*weights, *(biases if has_biases else ()))

    router = more.pop("router", exact(count, HIDDEN, seed=9, spread=HIDDEN**-0.5))

    def build(backend):
        spec = ExpertsSpec(router, top_k, activation, **more)
        experts = backend.experts(spec, map(expert, range(count)))
        return lambda x, step: experts(x, backend.add(x, None, -1.0), step)

    return build


CASES = {
    "floats, over all experts": (90, layer_of(5, 3, renormalize=False)),
    "gpt-oss": (
        80,
        layer_of(4, 2, ["MXFP4"] * 3, ClampedSwiglu(1.702, 0.7), True, router_bias=exact(4) / 3),
    ),
    "mixed formats": (
        90,
        layer_of(3, 2, ["Q4_K", "Q6_K", "int8"], "gelu_tanh", expert_scales=exact(3) + 2),
    ),
    "a dynamic GGUF file": (90, layer_of(3, 2, ["IQ1_S", "Q1_0", "IQ2_XS"])),
    "shuffled columns": (90, layer_of(4, 2, ["GPTQ-desc_act"] * 3)),
    "DeepSeek V3, with a router in float32": (
        90,
        layer_of(
            9,
            4,
            router=exact(9, HIDDEN, seed=9) / 7,
            scoring="sigmoid",
            selection_bias=exact(9) / 5,
            num_groups=3,
            top_groups=2,
        ),
    ),
    "DeepSeek V2": (90, layer_of(6, 3, renormalize=False, num_groups=3, top_groups=2)),
    "no gate": (80, layer_of(3, 2, [None, "Q4_K", "float"], "relu2", scoring="sigmoid")),
    "ties in float16": (75, layer_of(4, 2, router=torch.zeros(4, HIDDEN))),
}


@pytest.mark.parametrize("name", CASES)
def test_experts_match_the_reference(new_backend, name):
    (capability, build), x = CASES[name], exact(19, HIDDEN)
    probe = Probe(new_backend(capability), build, (HIDDEN, HIDDEN), [len(x)])
    (outputs,) = probe.feed([x], [{0: (0, len(x))}])
    assert_close(outputs, on_reference(build, (HIDDEN, HIDDEN), [x])[0], 0.015)


@pytest.mark.parametrize("name", SIZES)
def test_routing_at_published_sizes_is_that_of_transformers(new_backend, name):
    (spec, weights_of), x, device = published_router(name, 64), exact(3, 64), new_backend()._device

    def routed(logits, bias):
        bias, scales = map(device.upload_if_given, (bias, spec.expert_scales))
        tags = device.upload(torch.ones(len(logits), 3), torch.int32)
        own = replace(spec, selection_bias=bias, expert_scales=scales)
        logits = device.upload(logits)
        device.synchronize()
        with device.active():
            results = route(device, own, logits, tags)
            device.record_event()()
        return [each.cpu() for each in results]

    chosen, weights = routed(x @ spec.router.T, spec.selection_bias)
    expected = weights_of(x)
    torch.testing.assert_close(expected.mul(0).scatter(1, chosen.long(), weights), expected)
    tied, _ = routed(expected[:1] * 0, None)
    assert tied.tolist() == [list(range(spec.top_k))]


def test_a_step_of_several_adapters(new_backend):
    """The router is in float32, so that it has two terms."""
    shapes = [("Q4_K", INNER, HIDDEN), ("Q4_K", INNER, HIDDEN), ("float", HIDDEN, INNER)]
    experts = [Expert(*(matrix(*e, 3 * i + n) for n, e in enumerate(shapes))) for i in range(3)]
    spec, x = ExpertsSpec(torch.eye(3, HIDDEN) / 3, 2, "silu"), exact(24, HIDDEN)
    x[:, :3] = exact(24, 3).argsort()

    def runner(backend):
        def build(backend):
            layer = with_adapters(backend, backend.experts(spec, experts), experts, spec.router)
            return lambda x, step: layer(x, x, step)

        probe = Probe(backend, build, (HIDDEN, HIDDEN), [20] * 4)

        def run(x, counts, slots=None, scales=None):
            given = (
                {"adapter_slots": np.int32(slots), "adapter_scales": np.float32(scales)}
                if slots
                else {}
            )
            spans = {nth: (0, count) for nth, count in enumerate(counts)}
            return probe.run(batch_of(spans, probe.page_table, embeddings=[(0, x)], **given))

        return run

    run, sequences = runner(new_backend(batch_invariant=True)), ([18, 2, 1, 3], [0, NO_SLOT, 2, 1])
    mixed = run(x, *sequences, [1, 1, 1, -2])
    assert_close(mixed, runner(ReferenceBackend())(x, *sequences, [1, 1, 1, -2]), 0.02)
    assert torch.equal(run(x[18:21], [3]), mixed[18:21])
    assert torch.equal(run(x[23:], [1], [1], [-2]), mixed[23:])


def test_a_row_has_the_same_bits_alone_and_beside_one_that_is_not_finite(new_backend):
    x = exact(45, HIDDEN)
    x[3] = torch.nan
    probe = Probe(new_backend(batch_invariant=True), layer_of(4, 2), (HIDDEN, HIDDEN), [len(x)])
    (together,) = probe.feed([x], [{0: (0, len(x))}])
    assert together.isnan().any(dim=1).tolist() == [row == 3 for row in range(len(x))]
    (alone,) = probe.feed([x], [{0: (40, 41)}])
    assert torch.equal(alone, together[40:41])
