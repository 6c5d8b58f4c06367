"""The gated delta rule and its state slots, against the reference."""

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.probe import Probe, assert_close, batch_of, exact, on_reference
from tokenmill.backends.protocol import GatedDeltaSpec, NormWeights
from tokenmill.backends.step import NO_SLOT


@pytest.mark.parametrize("heads", [(1, 2, 128, 32), (2, 6, 12, 10)], ids=["real", "odd"])
def test_steps_snapshots_and_shared_slots_change_no_bit(new_backend, heads):
    key_heads, value_heads, key_dim, value_dim = heads
    values = value_heads * value_dim
    channels = 2 * key_heads * key_dim + values
    vectors = -exact(value_heads).abs() / 4, exact(value_heads, seed=1)
    norm = NormWeights(1 + exact(value_dim, spread=0.3), 1e-6)
    spec = GatedDeltaSpec(*heads, exact(channels, 4, spread=0.5), *vectors, norm)
    widths = (channels + values + 2 * value_heads, values)
    x = exact(7, widths[0])

    def build(backend):
        return backend.gated_delta(spec)

    probe = Probe(new_backend(), build, widths, [len(x)] * 3, num_states=4)

    def run(spans, reads, writes):
        given = [(0, torch.cat([x[slice(*span)] for span in spans.values()]))]
        slots = {"state_reads": np.int32(reads), "state_writes": np.int32(writes)}
        return probe.run(batch_of(spans, probe.page_table, embeddings=given, **slots))

    whole = run({0: (0, 7)}, [NO_SLOT], [NO_SLOT, 3, *[NO_SLOT] * 5])
    assert_close(whole, on_reference(build, widths, [x])[0])
    # Two read the snapshot, and a third starts afresh in a slot that holds NaN.
    crowd = run({0: (2, 3), 1: (0, 1), 2: (2, 4)}, [3, NO_SLOT, 3], [0, 1, NO_SLOT, 2])
    assert torch.equal(crowd, whole[[2, 0, 2, 3]])
    # In place, after a snapshot that still needs the slot's old inputs.
    assert torch.equal(run({2: (4, 6), 1: (1, 2)}, [2, 1], [3, 2, 1]), whole[[4, 5, 1]])
    assert torch.equal(run({2: (6, 7), 0: (5, 6)}, [2, 3], [2, 3]), whole[[6, 5]])
