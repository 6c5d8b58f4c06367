"""Tensor parallelism that runs ahead: two real ranks, each with a simulated card, over gloo."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.slow import slow
from tests.models.checkpoints import load
from tests.support.scoring import one_sequence_batch
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.step import SamplingMetadata, SamplingParams
from tokenmill.errors import DeviceLostError
from tokenmill.models.parallel import processes

pytestmark = slow

PROMPT = one_sequence_batch([5, 6], 0, 2, [1])
UNIFORMS = (0.1, 0.9, 0.2, 0.8)
"""At a high temperature these pick from the two ranks' halves of the vocabulary in turn."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)
    with pytest.MonkeyPatch.context() as patch:
        # Ranks are started as the module `rank` of this package.
        patch.setattr(processes, "__package__", "tests.backends.cuda.support")
        model = load(folder, "cuda", tensor_parallel=2)
    model.open_cache(2)
    yield model
    model.close()


def decode(index, token_id=0, **extras):
    return one_sequence_batch([token_id] * 8, index + 1, index + 2, [0], **extras)


def samples(index, previous=()):
    history = np.int32([token.id for token in previous])
    sampling = SamplingParams(50.0, presence_penalty=100.0)
    return [SamplingMetadata(sampling, UNIFORMS[index], history, num_top=1)]


@pytest.fixture(scope="module")
def one_at_a_time(model):
    results = [model.launch(PROMPT, samples(0))()]
    for index in (1, 2, 3):
        results.append(
            model.launch(decode(index, results[-1][0].id), samples(index, results[-1]))()
        )
    halves = [2 * token.id // model.info.vocab_size for (token,) in results]
    assert halves == [0, 1, 0, 1]
    return results


def test_steps_that_run_ahead_give_the_same_tokens(model, one_at_a_time):
    assert model.info.limits.async_scheduling

    def deferred(index):
        return samples(index, pending[-1]())

    pending = [model.launch(PROMPT, samples(0))]
    pending.append(model.launch(decode(1, carried=[(0, 0)]), samples(1, one_at_a_time[0])))
    pending[0]()
    for index in (2, 3):
        pending.append(model.launch(decode(index, carried=[(0, 0)]), partial(deferred, index)))
    assert [each() for each in pending] == one_at_a_time


def test_a_failure_of_the_callers_function_or_of_every_rank_costs_one_step(model, one_at_a_time):
    first, following = model.launch(PROMPT, samples(0)), decode(1, carried=[(0, 0)])
    with pytest.raises(ZeroDivisionError):
        model.launch(following, lambda: 1 / 0)
    too_long = SamplingMetadata(SamplingParams(), history=np.zeros(1 << 20, np.int32))
    with pytest.raises(MemoryError):
        model.launch(following, [too_long])()
    assert [first(), model.launch(following, samples(1, first()))()] == one_at_a_time[:2]


def test_a_rank_that_replays_a_graph_alone_is_noticed_at_once(model, one_at_a_time):
    """Comes last, since it ends the ranks."""
    first = model.launch(PROMPT, samples(0))
    # Only the first rank is sent embeddings, so only it finds no room for them.
    model.launch(decode(1, embeddings=[(0, torch.ones(1, 1 << 21))]), samples(1))
    with pytest.raises(DeviceLostError, match="out of step"):
        first()
