"""Each packed type against the `gguf` package's dequantization."""

import gguf
import numpy as np
import pytest

from tests.support.gguf_files import dequantize
from tokenmill.weights.gguf.blocks import FORMATS, unpack
from tokenmill.weights.gguf.header import tensor_types
from tokenmill.weights.protocol import FLOATS

TYPES = {each.name: each for each in tensor_types().values() if each.name not in FLOATS}


@pytest.mark.parametrize("name", TYPES)
def test_any_bytes_unpack_to_the_same_values(name):
    _, block_size, block_bytes = TYPES[name]
    width, row_bytes = 768, 768 // block_size * block_bytes
    # More rows than are unpacked at once.
    rows = np.random.default_rng(0).integers(0, 256, (2**18 // row_bytes + 3, row_bytes), np.uint8)
    if name == "NVFP4":
        rows.reshape(-1, block_bytes)[:, :4] &= 127  # Its scales have no sign.
    with np.errstate(all="ignore"):
        expected = dequantize(rows, name)
    weight = unpack(rows, name, width)
    values = weight.dequantize().numpy()
    # Random scales are infinite or NaN now and then.
    is_number = np.isfinite(expected) & np.isfinite(values)
    assert is_number.mean() > 0.9
    assert np.array_equal(values[is_number], expected[is_number])
    assert int(weight.codes.max()) >> weight.format.bits - 1 == 1
    if not weight.format.codebook and name != "TQ1_0":
        assert FORMATS[name].bits_per_weight == 8 * block_bytes / block_size


def test_the_table_of_types_is_the_formats_own():
    for number, (name, *sizes) in tensor_types().items():
        if name != "Q2_0":
            kind = gguf.GGMLQuantizationType(number)
            assert (name, tuple(sizes)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])
