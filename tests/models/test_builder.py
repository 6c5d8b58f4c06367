"""Quantized weights and adapters reach the right rows and columns, in whole models and shards."""

from zlib import crc32

import numpy as np
import pytest

from tests.models.checkpoints import FLOAT32_ROUNDING
from tests.models.ranks import on_ranks, scores_of
from tests.support.probes import randn
from tests.support.quantized import random_quantized
from tests.support.tiny_models import TUNED
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.models.architecture import read_architecture
from tokenmill.models.tuned import TunedModel
from tokenmill.weights.weight import Adapter, LoraWeights, Weight

LAYOUTS = ["llama", "phi3", "gpt_oss", "qwen3_5_moe", "gemma4_moe", "gemma4_small", "deepseek_v3"]
"""Between them, every way in which stored projections are cut and fused."""
KINDS = ["Q4_K", "Q6_K", "GPTQ-desc_act", "AWQ", "NVFP4"]


def random_floats(name, shape):
    noise = randn(*shape, seed=crc32(name.encode()))
    return noise * shape[-1] ** -0.5 if len(shape) > 1 else 1 + noise / 5


def run(name, read, num_ranks=1, adapter=None):
    architecture = read_architecture(TUNED[name])
    options = BackendOptions(max_loras=2 if adapter else 0)

    def rank(peers):
        model = TunedModel(architecture, read, ReferenceBackend(), None, peers, options)
        if not adapter:
            return scores_of(model)
        model.load_adapter(1, model.prepare_adapter(adapter(model.info.adapter_shapes)))
        slots, scales = np.array([1], np.int32), np.array([0.5], np.float32)
        return scores_of(model, adapter_slots=slots, adapter_scales=scales)

    return on_ranks(num_ranks, rank)


@pytest.mark.parametrize("name", LAYOUTS)
def test_mixed_formats_give_what_their_dequantized_weights_do(name):
    def quantized(tensor, shape):
        if len(shape) != 2:
            return Weight(random_floats(tensor, shape))
        # Every projection has a format of its own, which its experts share.
        kind = KINDS[crc32(tensor.split(".")[-2].encode()) % len(KINDS)]
        return random_quantized(kind, *shape, seed=crc32(tensor.encode()))

    expected = run(name, lambda tensor, shape: Weight(quantized(tensor, shape).dequantize()))
    for num_ranks in (1, 3):
        assert run(name, quantized, num_ranks) == pytest.approx(expected, abs=FLOAT32_ROUNDING)


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_adapter_gives_what_merging_it_does(name):
    modules = {}

    def adapter(shapes):
        for module, (out, in_) in shapes.items():
            if "." in module and (not module.endswith("up_proj") or "gate" in module):
                a, b = random_floats(module + "a", (3, in_)), random_floats(module + "b", (out, 3))
                modules[module] = LoraWeights(a, b, scale=0.6)
        return Adapter(b"", modules)

    def plain(tensor, shape):
        return Weight(random_floats(tensor, shape))

    def merged(tensor, shape):
        own = modules.get(tensor.removesuffix(".weight"))
        return Weight(random_floats(tensor, shape) + (0.3 * own.b @ own.a if own else 0))

    adapted = [run(name, plain, num_ranks, adapter) for num_ranks in (1, 3)]
    expected = run(name, merged)
    assert expected != pytest.approx(run(name, plain), abs=0.1)
    assert adapted == [pytest.approx(expected, abs=FLOAT32_ROUNDING)] * 2
