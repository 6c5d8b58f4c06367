"""Every family's slices add up to the whole, with threads standing in for processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.models.checkpoints import FLOAT32_ROUNDING
from tests.support.scoring import one_sequence_batch, oracle_score
from tests.support.tiny_models import TUNED, load_oracle, random_tokens, save_tiny_model
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.step import SamplingMetadata, SamplingParams
from tokenmill.models.architecture import read_architecture
from tokenmill.models.options import ModelOptions
from tokenmill.models.shard import weights_of
from tokenmill.models.tuned import TunedModel, load_tuned
from tokenmill.weights.checkpoint import Checkpoint, read_config
from tokenmill.weights.weight import Weight


class ThreadPeers:
    def __init__(self, rank, parts, barrier):
        self.rank, self.size = rank, len(parts)
        self._parts, self._barrier = parts, barrier

    def wait_for_all(self):
        self._barrier.wait(30)

    def add_up(self, part):
        return sum(self._gather(part))

    def join(self, part, width):
        return torch.cat(self._gather(part), dim=1)

    def _gather(self, part):
        self._parts[self.rank] = part
        self.wait_for_all()
        parts = list(self._parts)
        self.wait_for_all()
        return parts


@pytest.mark.parametrize("num_ranks", [2, 4])
@pytest.mark.parametrize("name", TUNED)
def test_a_split_family_matches_transformers(name, num_ranks, tmp_path):
    assert_split_matches(save_tiny_model(tmp_path, name), num_ranks)


@pytest.mark.parametrize("num_ranks", [2, 4, 7, 9])
def test_heads_that_do_not_divide_evenly(num_ranks, tmp_path):
    """SmolLM2-135M's heads."""
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "hidden_size": 72}
    assert_split_matches(save_tiny_model(tmp_path, **heads), num_ranks)


def assert_split_matches(folder, num_ranks):
    architecture = read_architecture(read_config(folder))
    ids, parts, barrier = random_tokens(41), [None] * num_ranks, threading.Barrier(num_ranks)
    batch = one_sequence_batch(ids, 0, 40, range(40))
    samples = [SamplingMetadata(SamplingParams(), forced=id_, num_top=0) for id_ in ids[1:]]

    def run(rank):
        peers = ThreadPeers(rank, parts, barrier)
        checkpoint = Checkpoint(folder)
        model = load_tuned(architecture, checkpoint, ReferenceBackend(), ModelOptions(), peers)
        model.open_cache(3)
        own_ids = batch.token_ids - model.decoder.shard.vocabulary.start
        return [
            token.logprob for token in model.launch(replace(batch, token_ids=own_ids), samples)()
        ]

    with ThreadPoolExecutor(num_ranks) as pool:
        first, *_ = pool.map(run, range(num_ranks))
    expected = oracle_score(load_oracle(folder), ids).tolist()
    assert first == pytest.approx(expected, abs=FLOAT32_ROUNDING)


class CountingBackend(ReferenceBackend):
    num_weights = 0
    num_kv_heads = 0

    def linear(self, weight, *rest, **options):
        self.num_weights += weight.shape.numel()
        return super().linear(weight, *rest, **options)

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
    assert backend.num_kv_heads == architecture.num_kv_heads // 4


@pytest.mark.parametrize("rank", range(3))
def test_the_memory_check_counts_what_a_rank_of_an_uneven_split_holds(rank):
    architecture, backend = read_architecture(TUNED["llama2"]), CountingBackend()
    peers = ThreadPeers(rank, [None] * 3, None)
    TunedModel(architecture, lambda name, shape: Weight(torch.zeros(shape)), backend, peers=peers)
    assert backend.num_weights == weights_of(architecture, rank, 3)
