"""Set-up never mixes the host's tensors with the card's, which only a card would refuse."""

from dataclasses import replace

import pytest
import torch
from torch import Tensor

from tests.backends.cuda.support.cards import CARDS, TOY_SIZES
from tests.backends.cuda.support.placement import CARD, Placement
from tests.backends.cuda.support.probe import exact
from tests.backends.cuda.support.simulated import SimulatedDevice
from tests.support.quantized import random_quantized
from tokenmill.backends.cuda import device as device_module
from tokenmill.backends.cuda import layer_checks, packed
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.specs import (
    AttentionSpec,
    Expert,
    ExpertsSpec,
    GatedDeltaSpec,
    LoraSpec,
    NormWeights,
    Rotary,
)
from tokenmill.weights.weight import Weight


class _Device(SimulatedDevice):
    """Runs no kernel, and takes only the card's tensors for one."""

    def __init__(self, placement):
        super().__init__(CARDS[90])
        self.where, self._placement = CARD, placement

    def empty(self, *shape, dtype=None):
        return super().empty(*shape, dtype=dtype).zero_()

    def launch(self, *arguments, **settings):
        self.num_launches += 1
        tensors = (each for each in arguments if isinstance(each, Tensor))
        assert all(map(self._placement.is_on_card, tensors)), "a kernel gets a tensor of the host"

    matmul = scaled_matmul = launch


def load_and_check():
    """One layer of each kind."""
    fp8, norm, ones = random_quantized("FP8-channel", 16, 64), exact(16), torch.ones(2)
    fp8, norm = (
        replace(fp8, format=replace(fp8.format, has_fp8_activations=True)),
        NormWeights(norm, 1),
    )
    shards = [random_quantized("GPTQ-desc_act", 64, 256, n).columns(range(64)) for n in range(3)]
    turns = Rotary(*exact(2, 128, 8), torch.arange(8, dtype=torch.int32) % 3)
    with Placement() as placement:
        device, made = _Device(placement), []
        backend = CudaBackend(device, BackendOptions(), TOY_SIZES, made.append)
        backend.embedding(backend.head(Weight(exact(40, 16), "int8")), positions=exact(64, 16))
        backend.embedding(random_quantized("IQ4_XS", 40, 256))
        backend.lora(backend.linear([fp8, shards[0]], exact(80)), LoraSpec((16, 64), 2, 4))
        backend.linear(fp8)
        spec = ExpertsSpec(exact(2, 64), 1, "silu", ones, expert_scales=ones)
        backend.experts(spec, [Expert(*shards, *exact(3, 64)), Expert(*shards[::-1])])
        backend.attention(AttentionSpec(2, 1, 16, 0.2, turns, 5, None, norm, norm, sinks=ones))
        backend.recurrent(GatedDeltaSpec(1, 2, 16, 16, exact(64, 4), -ones, ones, norm))
        backend.norm(norm)
        for trial in made:
            layer_checks.LayerChecks(device, TOY_SIZES, False).run(trial, [(4, 4), (48, 16)])
    return device.num_launches


@pytest.fixture(autouse=True)
def unjudged(monkeypatch):
    monkeypatch.setattr(device_module, "cuda", device_module.cuda)
    monkeypatch.setattr(layer_checks, "_TOLERANCE", torch.inf)
    monkeypatch.setattr(layer_checks, "_assert_same_token", lambda *tokens: None)


def leave_integers_behind(device, x, dtype=torch.float32):
    return x if dtype == torch.int32 else SimulatedDevice.upload(device, x, dtype)


def test_loading_and_checking_keep_each_tensor_where_it_is_used():
    assert load_and_check() > 50


@pytest.mark.parametrize(
    ("owner", "name", "planted", "message"),
    [
        (_Device, "upload", leave_integers_behind, "a kernel gets a tensor of the host"),
        (packed, "_level_table", lambda _: torch.ones(256, device=CARD) + exact(256), "mixes"),
        (Tensor, "cpu", lambda self: self, "numpy cannot read the card"),
    ],
    ids=["an argument", "an operand", "a result"],
)
def test_a_tensor_in_the_wrong_place_is_caught(monkeypatch, owner, name, planted, message):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(AssertionError, match=message):
        load_and_check()
