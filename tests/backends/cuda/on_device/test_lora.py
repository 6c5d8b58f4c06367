"""Several adapters and none in one step, against the reference."""

import numpy as np
import pytest
import torch

from tests.backends.cuda.support.probe import Probe, assert_close, batch_of, exact
from tests.backends.cuda.support.slow import slow_case
from tests.support.quantized import random_quantized
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.specs import LoraFactors, LoraSpec
from tokenmill.backends.step import NO_SLOT

SPANS = {0: (0, 18), 1: (0, 2), 2: (0, 1), 3: (0, 3), 4: (0, 1)}
SLOTS, SCALES = [2, NO_SLOT, 0, 2, 1], [1.0, 1.0, -0.5, 2.0, 1.0]


class Adapted:
    def __init__(self, backend, depth, widths):
        self._depth, self._widths = depth, widths

        def build(backend):
            base = backend.linear(random_quantized("Q4_0", sum(widths), depth), None, "silu")
            self.layer = backend.lora(base, LoraSpec(widths, 3, 40))
            return self.layer

        self._probe = Probe(backend, build, (depth, sum(widths)), [20] * len(SPANS))
        self.x = exact(25, depth)

    def load(self, slot, ranks):
        def factors(rank, width):
            a = exact(rank, self._depth, seed=rank, spread=self._depth**-0.5)
            terms = exact(2, width, spread=0.5) if rank in (16, 33) else ()
            return LoraFactors(a, exact(width, rank, seed=slot, spread=rank**-0.5), *terms)

        parts = [rank and factors(rank, w) for rank, w in zip(ranks, self._widths, strict=True)]
        self.layer.load(slot, self.layer.prepare(parts))

    def run(self, slots=None, scales=SCALES, spans=SPANS, rows=slice(None)):
        adapters = (
            {"adapter_slots": np.int32(slots), "adapter_scales": np.float32(scales)}
            if slots
            else {}
        )
        given = [(0, self.x[rows])]
        return self._probe.run(
            batch_of(spans, self._probe.page_table, embeddings=given, **adapters)
        )


@pytest.mark.parametrize(("depth", "widths"), [(1056, (272, 16, 16)), slow_case(75, (21, 10, 3))])
def test_a_step_of_several_adapters(new_backend, depth, widths):
    """Slot 2 has held a larger rank, and slot 1 has been emptied."""
    ours = Adapted(new_backend(batch_invariant=True), depth, widths)
    plain = Adapted(ReferenceBackend(), depth, widths)
    for each in (ours, plain):
        for slot in range(3):
            each.load(slot, (40, 33, 17))
        each.load(2, (3, None, 16))
        each.layer.load(1, None)
    mixed, base = ours.run(SLOTS), ours.run()
    assert_close(mixed, plain.run(SLOTS))
    untouched, second_part = [18, 19, 24], slice(widths[0], sum(widths[:2]))
    assert torch.equal(mixed[untouched], base[untouched])
    assert torch.equal(mixed[:18, second_part], base[:18, second_part])
    assert torch.equal(ours.run([0], [-0.5], {2: (0, 1)}, slice(20, 21)), mixed[20:21])
