"""An encoder's attention and the stages around it, on every path."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from tokenmill.backends.cpu import encoder
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import AttentionSpec, NormWeights, Rotary
from tokenmill.backends.step import packed_batch
from tokenmill.weights.weight import Weight

LENGTHS = (1, 400, 2, 64, 17, 129)
STARTS = np.cumsum([0, *LENGTHS])


def spec_of(head_dim, num_kv_heads=2, pairs=0, is_bidirectional=True, **others):
    angles = torch.outer(torch.arange(400.0), 0.7 ** torch.arange(pairs))
    rotary = Rotary(angles.cos(), angles.sin()) if pairs else None
    shape = 2, num_kv_heads, head_dim, head_dim**-0.5, rotary
    return AttentionSpec(*shape, is_bidirectional=is_bidirectional, **others)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


NORM = NormWeights(torch.linspace(0.5, 2, 128), 1e-6)
SPECS = {
    "bert": spec_of(32),
    "siglip": spec_of(72),
    "mpnet": spec_of(64, distance_bias=noise(2, 801)),
    "window": spec_of(26, pairs=13, window=70),
    "qwen3": spec_of(128, 1, 64, False, query_norm=NORM, key_norm=NORM),
    "causal window": spec_of(48, 1, 20, False, window=9),
}


def compiled(backend, spec, table):
    embed, attend = backend.embedding(Weight(table)), backend.packed_attention(spec)
    return backend.compile_encoder(
        lambda step: backend.logit_rows(attend(embed(step), step), step), len(table)
    )


def batch_of(*sequences):
    ids = [np.arange(STARTS[each], STARTS[each + 1], dtype=np.int32) for each in sequences]
    places = [each - each[0] for each in ids]
    return packed_batch(ids, places, places)


def table_for(spec):
    return noise(STARTS[-1], (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim) * 1.5


def check(path, spec, table):
    everything = batch_of(*range(len(LENGTHS)))
    expected = compiled(ReferenceBackend(), spec, table)(everything, lambda: None)
    with closing(CpuBackend(BackendOptions(threads=2), path)) as backend:
        encode = compiled(backend, spec, table)
        together = encode(everything, lambda: None)
        alone = [encode(batch_of(each), lambda: None) for each in range(len(LENGTHS))]
    assert together.tobytes() == np.concatenate(alone).tobytes()
    errors = np.linalg.norm(together - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 2e-3


@pytest.mark.parametrize("name", SPECS)
def test_it_agrees_with_the_reference_and_no_sequence_changes_another(path, name):
    check(path, SPECS[name], table_for(SPECS[name]))


def test_a_sequence_of_several_blocks_and_tasks(path):
    spec, rows = SPECS["bert"], [np.arange(2100, dtype=np.int32)]
    table, batch = noise(2100, 192), packed_batch(rows, rows, rows)
    expected, found = compiled(ReferenceBackend(), spec, table)(batch, lambda: None), set()
    for threads in (1, 3):
        with closing(CpuBackend(BackendOptions(threads=threads), path)) as backend:
            actual = compiled(backend, spec, table)(batch, lambda: None)
        found.add(actual.tobytes())
    assert len(found) == 1
    assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


def test_equal_keys_with_the_largest_values_overflow_no_sum(path):
    spec = SPECS["bert"]
    check(path, spec, torch.full_like(table_for(spec), 3.0))


def test_a_sink_with_a_small_value_costs_the_other_keys_no_precision(path):
    spec = replace(SPECS["bert"], scale=1.0)
    queries, keys, values = (table := table_for(spec)).view(-1, 3, 2, 32).unbind(1)
    queries[:], keys[:] = queries / 8, keys / 8
    queries[:, :, 0], keys[STARTS[:-1], :, 0] = 3, 3
    values[STARTS[:-1]] /= 16
    check(path, spec, table)


def test_gelu_is_the_exact_one(path):
    table, weight = torch.linspace(-9, 9, 640)[:, None], Weight(torch.ones(1, 1))
    rows = [np.arange(640, dtype=np.int32)]
    with closing(CpuBackend(BackendOptions(), path)) as backend:
        embed, gelu = backend.embedding(Weight(table)), backend.linear(weight, None, "gelu")
        encode = backend.compile_encoder(lambda s: gelu(backend.logit_rows(embed(s), s)), 640)
        actual = encode(packed_batch(rows, rows, rows), lambda: None)
    assert np.abs(actual - torch.nn.functional.gelu(table).numpy()).max() < 1e-5


def test_a_step_may_run_in_the_pause_of_another_or_end_there(path, monkeypatch):
    monkeypatch.setattr(encoder, "_SLICE_SECONDS", 0)
    spec, inner = SPECS["bert"], []
    with closing(CpuBackend(BackendOptions(threads=2), path)) as backend:
        encode = compiled(backend, spec, table_for(spec))
        long, short = (encode(batch_of(each), lambda: None).tobytes() for each in (1, 3))
        for _ in range(3):
            with pytest.raises(ZeroDivisionError):
                encode(batch_of(1), lambda: 1 / 0)
        paused = encode(batch_of(1), lambda: inner.append(encode(batch_of(3), lambda: None)))
    assert paused.tobytes() == long
    assert len(inner) > 3
    assert {each.tobytes() for each in inner} == {short}
