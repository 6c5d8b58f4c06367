"""Tiny models on the `cpu` back end give the same bits with a draft model as without."""

import pytest

from tests.models.checkpoints import load
from tests.support.drafting import answers
from tests.support.tiny_models import VOCAB_SIZE, random_tokens, save_tiny_model
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.request import Request

BIASED = SamplingParams(0.8, 0.95, repetition_penalty=1.1, logit_bias=((VOCAB_SIZE - 1, 2.0),))
REQUESTS = [
    Request(tuple(random_tokens(70)), 50, logprobs=2),
    Request(tuple(random_tokens(5, seed=1)), 50, sampling=BIASED, seed=3, logprobs=0),
]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_the_same_model_in_fewer_bits_is_mostly_right(tmp_path, family, caplog):
    folder = save_tiny_model(tmp_path, family)
    plain, _ = answers(REQUESTS, load(folder, "cpu"))
    drafted, stats = answers(REQUESTS, load(folder, "cpu"), load(folder, "cpu", quantize="int8"))
    assert drafted == plain
    assert 60 < stats.accepted_tokens < stats.drafted_tokens
    assert not caplog.records


@pytest.mark.parametrize("vocab_size", [200, 400])
def test_a_draft_model_may_have_fewer_or_more_ids(tmp_path, vocab_size, caplog):
    folder = save_tiny_model(tmp_path / "served")
    draft = load(save_tiny_model(tmp_path / "draft", vocab_size=vocab_size), "cpu")
    drafted, stats = answers(REQUESTS, load(folder, "cpu"), draft)
    assert drafted == answers(REQUESTS, load(folder, "cpu"))[0]
    assert stats.drafted_tokens > 100
    assert not caplog.records


def test_a_draft_model_through_transformers_may_have_fewer_ids(tmp_path, caplog):
    folder = save_tiny_model(tmp_path / "served")
    draft = load(save_tiny_model(tmp_path / "draft", "olmoe", vocab_size=200), "cpu")
    caplog.clear()
    requests = [Request((5, VOCAB_SIZE - 1, 7), 6)]
    drafted, stats = answers(requests, load(folder, "cpu"), draft)
    assert drafted == answers(requests, load(folder, "cpu"))[0]
    assert stats.drafted_tokens and not caplog.records
