"""Recurrent layers and their state slots, against the reference."""

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.probe import (
    Probe,
    assert_close,
    batch_of,
    exact,
    on_reference,
    prefer,
)
from tests.backends.cuda.support.slow import cases
from tests.support.recurrent import random_spec
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.step import NO_SLOT


def layer_of(rule, *heads, decay=0.25):
    spec = random_spec(rule, *heads, decay=decay)
    shape = shape_of(spec)
    return (lambda backend: backend.recurrent(spec)), (shape.width, shape.values)


ODD = [(rule, 2, 6, 12, 10) for rule in ("delta", "mamba", "short")]
SHAPES = [*ODD, ("delta", 1, 2, 128, 32), ("mamba", 1, 3, 128, 32), ("short", 1, 1, 128, 32, 3)]
SHAPES += [("mamba", 1, 1, 16, 8, 2), ("short", 1, 1, 16, 8, 1)]
LONG = [(rule, 1, *rest) for rest in [(1, 12, 10), (2, 128, 48)] for rule in ("delta", "mamba")]


@pytest.mark.parametrize("heads", cases(SHAPES, *SHAPES[:4]), ids=str)
def test_steps_snapshots_and_shared_slots_change_no_bit(new_backend, heads):
    build, widths = layer_of(*heads)
    x = exact(7, widths[0])
    probe = Probe(new_backend(batch_invariant=True), build, widths, [len(x)] * 3, num_states=4)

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


@pytest.mark.parametrize("heads", cases(LONG, *LONG[:2]), ids=str)
def test_long_prompts_go_in_chunks_with_snapshots_anywhere(new_backend, heads):
    """A token that repeats, with hardly any decay, is the worst case for a chunk's inverse."""
    backend, (build, widths) = new_backend(), layer_of(*heads, decay=0.02)
    if backend._device.card.capability < 80:
        pytest.skip("needs sm_80")
    long, chosen = backend._sizes.longest_decode + 2, prefer(backend, "")
    x = exact(2 * long, widths[0])
    x[3:15] = x[3]
    x[3:15, -2 * heads[2] : -heads[2]] = 5
    expected = on_reference(build, widths, [x])[0]
    probe = Probe(backend, build, widths, [len(x)] * 3, num_states=4)
    spoiled = x.clone()
    spoiled[9] = torch.nan

    def run(spans, reads, writes, first=x):
        sources = [first, x, x]
        given = torch.cat([sources[each][slice(*span)] for each, span in spans.items()])
        slots = np.int32([writes.get(row, NO_SLOT) for row in range(len(given))])
        states = {"state_reads": np.int32(reads), "state_writes": slots}
        return probe.run(batch_of(spans, probe.page_table, embeddings=[(0, given)], **states))

    # After a short sequence, two long ones meet inside a chunk of the step.
    spans = {2: (0, 3), 0: (0, long), 1: (0, long)}
    writes = {3 + 7: 0, 3 + long + 15: 1, 3 + long + 16: 2, 2 + 2 * long: 3}
    short, broken, whole = run(spans, [NO_SLOT] * 3, writes, spoiled).split([3, long, long])
    assert any(each.startswith("chunked") for each in chosen)
    assert_close(
        torch.cat([short, broken[:8], whole]), expected[[0, 1, 2, *range(8), *range(long)]]
    )
    assert broken[9:].isnan().all()
    # From the snapshots, of which the first lies just before the row that is not finite.
    later = run({0: (8, 10), 1: (16, 17), 2: (17, 18)}, [0, 1, 2], {})
    assert_close(later, expected[[8, 9, 16, 17]])
    assert_close(run({1: (long, 2 * long - 1)}, [3], {long - 2: 3}), expected[long:-1])
    assert_close(run({1: (2 * long - 1, 2 * long)}, [3], {}), expected[-1:])
