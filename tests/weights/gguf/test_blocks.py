"""Each packed type against the `gguf` package's dequantization."""

import gguf
import numpy as np
import pytest

from tokenmill.weights.gguf.blocks import FORMATS, unpack
from tokenmill.weights.gguf.header import tensor_types

LISTED = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"


@pytest.mark.parametrize("name", LISTED.split())
def test_any_bytes_unpack_to_the_same_values_in_the_same_bits(name):
    kind = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    width, row_bytes = 768, 768 // block_size * block_bytes
    # More rows than are unpacked at once.
    rows = np.random.default_rng(0).integers(0, 256, (2**18 // row_bytes + 3, row_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows, kind)
    weight = unpack(rows, name, width)
    values = weight.dequantize().numpy()
    # Random scales are infinite or NaN now and then.
    is_number = np.isfinite(expected) & np.isfinite(values)
    assert is_number.mean() > 0.9
    assert np.array_equal(values[is_number], expected[is_number])
    assert int(weight.codes.max()) == 2**weight.format.bits - 1
    assert FORMATS[name].bits_per_weight == 8 * block_bytes / block_size


def test_the_table_of_types_is_the_formats_own():
    for number, (name, *sizes) in tensor_types().items():
        kind = gguf.GGMLQuantizationType(number)
        assert (name, tuple(sizes)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])
        assert gguf.dequantize(np.zeros((1, sizes[1]), np.uint8), kind).shape == (1, sizes[0])
