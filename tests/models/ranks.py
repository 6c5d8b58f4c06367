"""Runs a split model with threads standing in for processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from tests.support.scoring import one_sequence_batch, open_for_one
from tests.support.tiny_models import random_tokens
from tokenmill.backends.step import SamplingMetadata, SamplingParams

TOKEN_IDS = random_tokens(41)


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


def on_ranks(num_ranks, run):
    """Calls `run(peers)` as each rank, and gives the first one's result."""
    parts, barrier = [None] * num_ranks, threading.Barrier(num_ranks)
    with ThreadPoolExecutor(num_ranks) as pool:
        first, *_ = pool.map(run, [ThreadPeers(rank, parts, barrier) for rank in range(num_ranks)])
    return first


def scores_of(model, hidden=slice(0), **extras):
    """One rank's logprobs of `TOKEN_IDS` after the first. The model gets no ids for `hidden`."""
    open_for_one(model, len(TOKEN_IDS))
    batch = one_sequence_batch(TOKEN_IDS, 0, 40, range(40), **extras)
    batch.token_ids[hidden] = -1
    own = replace(batch, token_ids=batch.token_ids - model.vocabulary.start)
    samples = [SamplingMetadata(SamplingParams(), forced=id_, num_top=0) for id_ in TOKEN_IDS[1:]]
    return [token.logprob for token in model.launch(own, samples)()]
