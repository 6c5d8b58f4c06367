"""Tensor parallelism, on real gloo ranks."""

import ipaddress
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.models.checkpoints import FLOAT32_ROUNDING, edit_tensors, load
from tests.support.scoring import one_sequence_batch, oracle_score, score
from tests.support.server import is_alive
from tests.support.tiny_models import (
    load_oracle,
    oracle_logprobs,
    random_tokens,
    save_tiny_model,
)
from tokenmill.backends.step import SamplingMetadata, SamplingParams
from tokenmill.errors import DeviceLostError, SetupError


def own_ranks():
    children = filter(is_alive, psutil.Process().children())
    ranks = [child for child in children if "tokenmill.models.parallel.rank" in child.cmdline()]
    return sorted(ranks, key=lambda rank: (rank.create_time(), rank.pid))


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Gemma 3 has one KV head, a tied table of odd length, and norms after the sums."""
    folder = save_tiny_model(tmp_path_factory.mktemp("gemma3"), "gemma3")
    # The ranks must outlive the thread that starts them.
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(load, folder, tensor_parallel=2).result()
    model.open_cache(8)
    yield model, load_oracle(folder), own_ranks()
    model.close()


def assert_scores_match(model, oracle):
    ids = random_tokens(75)
    assert (score(model, ids) - oracle_score(oracle, ids)).abs().max() < FLOAT32_ROUNDING


def test_fewer_kv_heads_than_ranks(split):
    model, oracle, _ = split
    assert "2 ranks with gloo" in model.info.description
    assert_scores_match(model, oracle)


def test_given_embeddings_count_once_and_a_step_may_want_no_logits(split):
    model, oracle, _ = split
    ids = random_tokens(40)
    given = oracle.get_input_embeddings()(torch.tensor(ids[5:30])).detach()
    placeholders = ids[:5] + [300] * 25 + ids[30:]
    batch = one_sequence_batch(placeholders, 0, 35, [], embeddings=[(5, given)])
    assert model.launch(batch, [])() == []
    (token,) = model.launch(
        one_sequence_batch(ids, 35, 40, [4]), [SamplingMetadata(SamplingParams(), num_top=0)]
    )()
    best = oracle_logprobs(oracle, ids)[-1].max(dim=0)
    assert token.id == best.indices
    assert token.logprob == pytest.approx(float(best.values), abs=FLOAT32_ROUNDING)


def test_a_step_that_fails_on_every_rank_is_only_a_failed_step(split):
    model, oracle, _ = split
    past_the_pool = one_sequence_batch(random_tokens(400), 0, 4, [3])
    with pytest.raises(RuntimeError, match="IndexError"):
        model.launch(past_the_pool, [SamplingMetadata(SamplingParams())])
    assert_scores_match(model, oracle)


def test_ranks_listen_on_loopback_only(split):
    *_, ranks = split
    listeners = [
        connection
        for rank in ranks
        for connection in rank.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listeners) >= len(ranks)
    assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in listeners)


def test_three_ranks_and_then_one_dies_while_the_others_wait_for_it(tmp_path):
    """GPT-2 has biases and learned positions, which must count once, and a stacked projection."""
    others = own_ranks()
    model = load(save_tiny_model(tmp_path, "gpt2", n_head=6), tensor_parallel=3)
    try:
        ranks = [rank for rank in own_ranks() if rank not in others]
        model.open_cache(8)
        assert_scores_match(model, load_oracle(tmp_path))
        ranks[1].suspend()
        with ThreadPoolExecutor(1) as pool:
            step = pool.submit(score, model, random_tokens(20))
            with pytest.raises(TimeoutError):
                step.result(0.2)
            ranks[1].kill()
            with pytest.raises(DeviceLostError, match="rank 1 was killed by signal 9"):
                step.result(10)
        with pytest.raises(DeviceLostError, match="rank 1"):
            model.check_alive()
        assert not any(rank.is_running() for rank in ranks)
    finally:
        model.close()


def test_a_rank_that_fails_alone_does_not_leave_the_others_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.models.parallel.processes._STRAGGLER_SECONDS", 0.2)
    others = own_ranks()
    model = load(save_tiny_model(tmp_path), tensor_parallel=2)
    try:
        model.open_cache(1)
        # Only the first rank is sent embeddings, so only it trips over their width.
        batch = one_sequence_batch(random_tokens(4), 0, 4, [], embeddings=[(0, torch.ones(2, 5))])
        with pytest.raises(DeviceLostError, match="out of step"):
            model.launch(batch, [])
        assert own_ranks() == others
    finally:
        model.close()


def test_a_ranks_set_up_error_reaches_the_operator_and_no_rank_stays(tmp_path):
    others = own_ranks()
    save_tiny_model(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "up_" not in k})
    with pytest.raises(SetupError, match=r"^The checkpoint has no tensor \S+up_proj"):
        load(tmp_path, tensor_parallel=2)
    assert own_ranks() == others
