"""Counts what the sampler loads for one row of a large vocabulary."""

from collections import Counter

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from tests.backends.cuda.support.simulated import interpreted_device
from tests.backends.cuda.support.slow import slow
from tokenmill.backends.cuda.kernels.sampling import sample_tokens
from tokenmill.backends.cuda.packing import pack_samples
from tokenmill.backends.cuda.records import METADATA, Step, words_in
from tokenmill.backends.sampler import sample
from tokenmill.backends.step import RESULT, SamplingMetadata, SamplingParams, unpack_tokens

pytestmark = slow

VOCAB_SIZE = 151936
DEFAULT = SamplingMetadata(SamplingParams(0.7, top_p=0.95), 0.4)
EVERYTHING = SamplingMetadata(
    SamplingParams(1.0, 0.9, 50, 0.01, 0.5, 0.5, 1.2, logit_bias=((7, 3.0),)),
    0.4,
    history=np.arange(500, dtype=np.int32),
    banned=(1,),
    allowed=np.full(VOCAB_SIZE // 32, 0x77777777, np.int32),
    num_top=5,
)


def noise(spread):
    return torch.randn(1, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * spread


def peaked():
    """As a trained model's: a hundred tokens stand out."""
    logits = noise(2.0)
    logits[0, ::1500] += torch.linspace(5, 15, len(logits[0, ::1500]))
    return logits


def count_reads(monkeypatch, logits, metadata):
    """Gives the grids, and the loads in rows' worth.

    Of the row or a buffer as wide, "passes" are loads by blocks and "lookups" all others.
    "tables" are loads from anywhere else.
    """
    device, wide, loaded, grids = interpreted_device(), [logits], Counter(), []
    device.runtime.skips_set_up_kernels = False
    empty, launch = device.empty, device.launch
    load = interpreter.InterpreterBuilder.create_masked_load

    def noting_empty(*shape, dtype):
        tensor = empty(*shape, dtype=dtype)
        wide.extend([tensor] * (shape[-1] >= VOCAB_SIZE))
        return tensor

    def noting_launch(kernel, grid, *arguments, **settings):
        grids.append(grid)
        launch(kernel, grid, *arguments, **settings)

    def counting_load(self, pointers, mask, *rest):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if len(addresses):
            is_wide = any(0 <= int(addresses[0]) - each.data_ptr() < each.nbytes for each in wide)
            # Lanes that share a word of a bitmap fetch it once.
            count = len(addresses if is_wide else np.unique(addresses))
            kind = "passes" if pointers.data.ndim == 2 else "lookups"
            loaded[kind if is_wide else "tables"] += count
        return load(self, pointers, mask, *rest)

    device.empty, device.launch = noting_empty, noting_launch
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", counting_load)
    words = torch.zeros(1 << 14, dtype=torch.int32)
    results = torch.zeros(words_in(RESULT), dtype=torch.int32)
    pack_samples([metadata], words.numpy(), words_in(METADATA))
    with device.active():
        sample_tokens(device, logits, Step(*[words] * 6, {}, words, results, 0, False))
        device.synchronize()
    (token,) = unpack_tokens(results.numpy().view(RESULT), [metadata.num_top])
    assert token.id == sample(logits, [metadata])[0].id
    return grids, {kind: count / VOCAB_SIZE for kind, count in loaded.items()}


@pytest.mark.parametrize(
    ("logits", "metadata", "most"),
    [
        pytest.param(peaked(), SamplingMetadata(SamplingParams(), num_top=5), 1, id="greedy"),
        pytest.param(peaked(), DEFAULT, 2.05, id="default"),
        pytest.param(peaked(), EVERYTHING, 1.1, id="everything"),
        pytest.param(noise(1.0), DEFAULT, 3, id="flat"),
    ],
)
def test_a_row_takes_at_most_three_passes_of_many_programs(monkeypatch, logits, metadata, most):
    grids, reads = count_reads(monkeypatch, logits, metadata)
    assert 1 <= reads["passes"] <= most
    assert reads["lookups"] < 0.05 and reads["tables"] < 0.2
    assert [grid for grid in grids if grid != (1,)] == [(1, 38)] * 3
