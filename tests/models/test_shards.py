"""Every family's slices add up to the whole, with threads standing in for processes."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.models.checkpoints import FLOAT32_ROUNDING
from tests.models.ranks import TOKEN_IDS, ThreadPeers, on_ranks, scores_of
from tests.support.probes import randn
from tests.support.scoring import oracle_score
from tests.support.tiny_models import TUNED, load_oracle, save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import NO_SLOT
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.loading.shard import Shard
from tokenmill.models.options import ModelOptions
from tokenmill.models.tuned import TunedModel, load_tuned
from tokenmill.weights.weight import Adapter, LoraWeights, Weight


@pytest.mark.parametrize("num_ranks", [2, 4])
@pytest.mark.parametrize("name", TUNED)
def test_a_split_family_matches_transformers(name, num_ranks, tmp_path):
    assert_split_matches(save_tiny_model(tmp_path, name), num_ranks)


@pytest.mark.parametrize("num_ranks", [2, 4, 7, 9])
def test_heads_that_do_not_divide_evenly(num_ranks, tmp_path):
    """SmolLM2-135M's heads."""
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "hidden_size": 72}
    assert_split_matches(save_tiny_model(tmp_path, **heads), num_ranks)


def test_experts_are_split_between_quantized_groups(tmp_path):
    folder = save_tiny_model(tmp_path, "mixtral", intermediate_size=96)
    assert [len(Shard(rank, 2).span(96, block=32)) for rank in range(2)] == [32, 64]
    assert_split_matches(folder, 2)


def test_ranks_split_an_adapter_on_every_matrix_of_minimax(tmp_path):
    """Its norm across heads follows the adapted queries and keys."""
    architecture = read_architecture(read_config(save_tiny_model(tmp_path, "minimax_m2")))
    modules = {
        name: LoraWeights(randn(3, size, seed=nth) / size**0.5, randn(out, 3, seed=nth) / 4, 1.0)
        for nth, (name, (out, size)) in enumerate(architecture.sizes.adapter_shapes.items())
        if name.startswith("layers.")
    }

    def run(peers, slot=0):
        options = ModelOptions(BackendOptions(max_loras=1))
        model = load_tuned(
            architecture, open_checkpoint(tmp_path), ReferenceBackend(), options, peers
        )
        model.load_adapter(0, model.prepare_adapter(Adapter(b"a", modules)))
        return scores_of(model, adapter_slots=np.int32([slot]), adapter_scales=np.float32([1]))

    whole = on_ranks(1, run)
    assert on_ranks(3, run) == pytest.approx(whole, abs=FLOAT32_ROUNDING)
    assert on_ranks(1, partial(run, slot=NO_SLOT)) != pytest.approx(whole, abs=0.1)


def assert_split_matches(folder, num_ranks):
    architecture = read_architecture(read_config(folder))

    def run(peers):
        checkpoint, backend = open_checkpoint(folder), ReferenceBackend()
        return scores_of(load_tuned(architecture, checkpoint, backend, ModelOptions(), peers))

    expected = oracle_score(load_oracle(folder), TOKEN_IDS).tolist()
    assert on_ranks(num_ranks, run) == pytest.approx(expected, abs=FLOAT32_ROUNDING)


class CountingBackend(ReferenceBackend):
    num_weights = 0
    num_kv_heads = 0

    def linear(self, weight, *rest, **options):
        self.num_weights += weight.shape.numel()
        return super().linear(weight, *rest, **options)

    def gated_linear(self, gate, up, activation):
        self.num_weights += gate.shape.numel() + up.shape.numel()
        return super().gated_linear(gate, up, activation)

    def head(self, weight, soft_cap=None):
        self.num_weights += weight.shape.numel()
        return super().head(weight, soft_cap)

    def attention(self, spec):
        self.num_kv_heads = spec.num_kv_heads
        return super().attention(spec)


@pytest.mark.parametrize("rank", range(4))
def test_a_rank_holds_its_shard_of_the_weights_and_the_cache(rank):
    architecture, backend = read_architecture(TUNED["llama2"]), CountingBackend()
    peers = ThreadPeers(rank, [None] * 4, None)
    TunedModel(architecture, lambda name, shape: Weight(torch.zeros(shape)), backend, peers=peers)
    assert backend.num_weights == pytest.approx(architecture.num_weights / 4, rel=0.02)
    assert backend.num_kv_heads == TUNED["llama2"]["num_key_value_heads"] // 4


@pytest.mark.parametrize("rank", range(3))
def test_the_memory_check_counts_what_a_rank_of_an_uneven_split_holds(rank):
    architecture, backend = read_architecture(TUNED["llama2"]), CountingBackend()
    peers = ThreadPeers(rank, [None] * 3, None)
    TunedModel(architecture, lambda name, shape: Weight(torch.zeros(shape)), backend, peers=peers)
    assert backend.num_weights == architecture.sizes_on(Shard(rank, 3)).num_weights
