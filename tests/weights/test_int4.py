"""Quantizing at load, against llama.cpp's Q4_0."""

import gguf
import pytest
import torch

from tests.support.probes import randn
from tokenmill.weights import int4
from tokenmill.weights.int4 import int4_format, quantize_int4


def error(ours, right):
    return ((ours - right).norm() / right.norm()).item()


@pytest.mark.parametrize("size", [1e-4, 0.02, 30.0])
@pytest.mark.parametrize("tails", [1, 3])
def test_it_is_closer_to_the_floats_than_q4_0(size, tails):
    values, kind = randn(64, 512) ** tails * size, gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))
    ours = quantize_int4(values, is_table=False)
    assert error(ours.dequantize(), values) < 0.96 * error(theirs, values)


@pytest.mark.parametrize("is_table", [False, True])
def test_zero_and_a_groups_largest_weight_are_kept(is_table):
    values = randn(200, 32)
    values[:, 7] = 0
    rows, largest = quantize_int4(values, is_table).dequantize(), values.abs().argmax(1, True)
    assert not rows[:, 7].any()
    torch.testing.assert_close(
        rows.gather(1, largest), values.gather(1, largest), rtol=5e-4, atol=0
    )


@pytest.mark.parametrize("width", [1, 33, 576])
@pytest.mark.parametrize(("is_table", "tolerance"), [(False, 0.09), (True, 0.025)])
def test_any_shape_and_stride_and_the_input_is_left_alone(width, is_table, tolerance):
    values = randn(width, 40).T
    before = values.clone()
    weight = quantize_int4(values, is_table)
    assert (weight.shape, weight.format) == (values.shape, int4_format(is_table))
    assert weight.codes.max() < 1 << weight.format.bits
    assert error(weight.dequantize(), values) < tolerance
    assert torch.equal(values, before)


def test_a_row_does_not_depend_on_the_others(monkeypatch):
    values = randn(9, 300).bfloat16()
    whole = quantize_int4(values, False).dequantize()
    monkeypatch.setattr(int4, "_WEIGHTS_AT_ONCE", 600)
    assert torch.equal(quantize_int4(values, False).dequantize(), whole)


def test_rows_of_zeros_of_one_sign_and_not_finite():
    values = torch.tensor([0.0, 2.0, -2.0, 1.0])[:, None].repeat(1, 64)
    values[3, 5] = torch.nan
    rows = quantize_int4(values, False).dequantize()
    torch.testing.assert_close(rows[:3], values[:3], rtol=0.02, atol=1e-6)
    assert rows[3].isnan().any()
