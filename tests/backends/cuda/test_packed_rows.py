"""Packing loses nothing, and takes the memory that set-up counts on."""

import pytest
import torch

from tests.support.quantized import FORMATS, random_quantized
from tokenmill.backends.cuda import packed


def packed_rows(weight):
    aligned, layout, order = packed.lay_out(weight)
    rows = torch.empty(weight.shape[0], layout.row_bytes, dtype=torch.uint8)
    packed.pack(aligned, layout, rows)
    return rows, layout, order


@pytest.mark.parametrize("kind", FORMATS)
def test_rows_unpack_to_the_dequantized_weights_and_have_the_stated_size(kind):
    whole = random_quantized(kind, 3, 4096)
    for weight in (whole.columns(range(200, 523)), whole):
        rows, layout, order = packed_rows(weight)
        assert torch.equal(packed.unpack(rows, layout, order, weight.shape[1]), weight.dequantize())
    # A factor for the whole row, and the padding of a row, are not counted.
    assert 0 <= rows.shape[1] - packed.bits_per_weight(whole.format) * 4096 / 8 <= 32
