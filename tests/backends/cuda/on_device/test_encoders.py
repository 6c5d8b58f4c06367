"""Embedders and rerankers, whole, and the start-up check of their attention."""

from contextlib import closing

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.slow import cases
from tests.support.tiny_encoders import (
    DECODERS,
    ENCODERS,
    random_texts,
    relative_errors,
    save_tiny_embedder,
)
from tokenmill.backends.cuda import encoder, trials
from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.layer_checks import LayerChecks, WrongResultError
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.specs import AttentionSpec
from tokenmill.models.options import ModelOptions
from tokenmill.models.pooling import loader


@pytest.mark.parametrize("name", cases([*ENCODERS, *DECODERS], "mpnet", "qwen3"))
def test_an_embedder_agrees_with_the_reference_and_has_the_same_bits_in_a_batch(
    new_backend, tmp_path, monkeypatch, name
):
    folder = save_tiny_embedder(tmp_path, name, ["mean", "lasttoken"])
    texts, options = random_texts(3, 70, 1), ModelOptions(BackendOptions("reference"))
    expected = loader.load_pooling_model(folder, options).run(texts, lambda: None)
    monkeypatch.setattr(
        loader, "open_backend", lambda given, _: new_backend(batch_invariant=given.batch_invariant)
    )
    with closing(loader.load_pooling_model(folder, options)) as model:
        assert model.info.backend == "cuda"
        together = model.run(texts, lambda: None)
        reordered = model.run(texts[:0:-1], lambda: None)
    assert relative_errors(together, expected).max() < 0.03
    assert np.array_equal(reordered, together[:0:-1])


def test_the_start_up_check_finds_a_wrong_attention(new_backend, monkeypatch):
    bias = torch.randn(2, 401, generator=torch.Generator().manual_seed(0))
    spec = AttentionSpec(2, 2, 16, 0.25, is_bidirectional=True, distance_bias=bias)
    layer = new_backend().packed_attention(spec)
    checks = LayerChecks(layer.device, sizes_for(layer.device.card), batch_invariant=True)
    checks.run(trials.of_packed_attention(layer), [])
    right = encoder.attend_packed
    monkeypatch.setattr(encoder, "attend_packed", lambda d, s, x, table: right(d, s, x * 2, table))
    with pytest.raises(WrongResultError):
        checks.run(trials.of_packed_attention(layer), [])
