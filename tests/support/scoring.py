"""Drives a `Model` without the engine, and holds its logprobs against transformers'."""

import numpy as np
import torch

from tests.support.tiny_models import load_oracle, oracle_logprobs, random_tokens
from tokenmill.backends.step import NO_SLOT, Batch, SamplingMetadata, SamplingParams, pages_for
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.options import ModelOptions
from tokenmill.models.protocol import KVCacheSpec
from tokenmill.models.tuned import load_tuned


def one_sequence_batch(token_ids, start, stop, logit_rows, **extras):
    """Positions `start:stop` of a sequence whose pages run backwards through the pool."""
    pages = np.arange(pages_for(len(token_ids)), dtype=np.int32)[::-1]
    return Batch(
        token_ids=np.array(token_ids[start:stop], dtype=np.int32),
        positions=np.arange(start, stop, dtype=np.int32),
        row_starts=np.array([0, stop - start], dtype=np.int32),
        page_table=pages[None].copy(),
        logit_rows=np.array(logit_rows, dtype=np.int32),
        sequence_ids=[0],
        state_reads=np.array([0 if start else NO_SLOT], dtype=np.int32),
        state_writes=np.array([NO_SLOT] * (stop - start - 1) + [0], dtype=np.int32),
        **extras,
    )


def open_for_one(model, num_tokens):
    """Opens the cache that `one_sequence_batch` uses."""
    states = {"num_states": 1} if KVCacheSpec.RECURRENT in model.info.kv_cache_specs else {}
    model.open_cache(pages_for(num_tokens), **states)


def score(model, token_ids, chunk=29, num_single=3):
    """The logprob of each token after the first, fed in chunks and at the end one at a time.

    The model's cache must be open, with room for the sequence.
    """
    limits = model.info.limits
    chunk = min(chunk, limits.max_tokens, limits.max_logit_rows)
    last = len(token_ids) - 1
    starts = [*range(0, last - num_single, chunk), *range(last - num_single, last)]
    logprobs = []
    for start, stop in zip(starts, [*starts[1:], last], strict=True):
        batch = one_sequence_batch(token_ids, start, stop, range(stop - start))
        samples = [
            SamplingMetadata(SamplingParams(), forced=id_, num_top=0)
            for id_ in token_ids[start + 1 : stop + 1]
        ]
        logprobs += [token.logprob for token in model.launch(batch, samples)()]
    model.forget(0)
    return torch.tensor(logprobs)


def oracle_score(oracle, token_ids):
    """What `score` should give."""
    following = torch.tensor(token_ids[1:])[:, None]
    return oracle_logprobs(oracle, token_ids[:-1]).gather(1, following)[:, 0]


def errors_against_transformers(model, folder, token_ids=None):
    """How far each of `model`'s logprobs is from transformers' in fp32. Opens and closes it."""
    token_ids = token_ids or random_tokens(75, vocab_size=model.info.vocab_size)
    try:
        open_for_one(model, len(token_ids))
        ours = score(model, token_ids)
    finally:
        model.close()
    return (ours - oracle_score(load_oracle(folder), token_ids)).abs()


def load_on(backend, folder):
    """A tuned family's checkpoint on a back end that the test made itself."""
    architecture = read_architecture(read_config(folder))
    return load_tuned(architecture, open_checkpoint(folder), backend, ModelOptions())
