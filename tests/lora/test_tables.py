"""A table that peft saved after a resize may have been trained too, and nothing says so."""

import pytest
import torch

from tokenmill.lora.tables import changed_rows
from tokenmill.weights.int4 import quantize_int4
from tokenmill.weights.weight import Weight

TABLE = torch.randn(4000, 64, generator=torch.Generator().manual_seed(0))
BASES = {
    "float16": Weight(TABLE.half()),
    "float32": Weight(TABLE),
    "int4": quantize_int4(TABLE, is_table=False),
}


def changed(table, base, skipped=()):
    return changed_rows(table, BASES[base], skipped, 8, lambda: None)


@pytest.mark.parametrize("base", BASES)
def test_rounding_is_no_change_and_new_tokens_are_found(base):
    table = TABLE.bfloat16()
    assert changed(table, base) == ()
    table[[5, -2, -1]] = 0
    assert changed(table, base, skipped=(5,)) == (3998, 3999)


@pytest.mark.parametrize("base", BASES)
def test_a_head_that_moved_by_far_less_than_a_step_of_int4(base):
    assert changed(TABLE + 0.012, base) is None


def test_floats_show_a_small_change_and_a_quantized_base_may_hide_one():
    table = TABLE.clone()
    table[5] += 0.003
    table[9] = 0
    assert (changed(table, "float16"), changed(table, "int4")) == ((5, 9), None)
