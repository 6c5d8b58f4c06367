"""Slicing, joining and aligning a quantized weight changes none of its values."""

import pytest
import torch

from tests.support.quantized import FORMATS, random_quantized
from tokenmill.weights.alignment import PADDING, align
from tokenmill.weights.weight import Weight, join_runs


@pytest.mark.parametrize("kind", FORMATS)
def test_slices_and_joins_keep_the_values(kind):
    weight = random_quantized(kind, 6, 600)
    whole = weight.dequantize()
    assert 0.3 < whole.norm(dim=1).mean() < 3
    picked = torch.tensor([4, 0, 5])
    assert weight.rows(picked).dequantize().equal(whole[picked])
    parts = [weight.rows(range(first, 6, 2)).columns(range(290, 555)) for first in (0, 1)]
    (joined,) = join_runs(parts)
    assert joined.dequantize().equal(torch.cat([whole[::2], whole[1::2]])[:, 290:555])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("superblock", [None, 256])
def test_aligned_blocks_lie_inside_groups(kind, superblock):
    weight = random_quantized(kind, 3, 600).columns(range(75, 590))
    aligned, order = align(weight, 32, superblock)
    is_real = order != PADDING
    assert sorted(order[is_real].tolist()) == list(range(515))
    assert aligned.dequantize()[:, is_real].equal(weight.dequantize()[:, order[is_real]])
    formats = (*weight.format.scales, *weight.format.mins)
    for factor, stated in zip((*aligned.scales, *aligned.mins), formats, strict=True):
        size = superblock if superblock and stated.group_size in (None, 256) else 32
        by_block = factor.values.float()[:, factor.groups[::size]].repeat_interleave(size, dim=1)
        assert by_block.equal(factor.values.float()[:, factor.groups])


def test_an_aligned_weight_is_left_alone():
    weight = random_quantized("Q4_K", 2, 512)
    assert align(weight, 32, 256) == (weight, None)


def test_only_neighbours_of_one_format_and_grouping_are_joined():
    kinds = ["Q4_K", "Q4_K", "Q6_K", "GPTQ-desc_act", "GPTQ-desc_act"]
    parts = [random_quantized(kind, 2, 256, seed) for seed, kind in enumerate(kinds)]
    runs = join_runs([*parts, Weight(torch.ones(1, 256)), Weight(torch.ones(2, 256))])
    assert [run.shape[0] for run in runs] == [4, 2, 2, 2, 3]
