"""Reorders and pads a quantized weight's columns, so that a kernel's blocks lie inside groups.

That makes GPTQ's `desc_act`, a width that the group size does not divide, and a shard that cuts a
group all one case.
"""

import torch
from torch import Tensor

from tokenmill.weights.quantized import QuantizedWeight

PADDING = -1


def align(
    weight: QuantizedWeight, block: int, superblock: int | None = None
) -> tuple[QuantizedWeight, Tensor | None]:
    """The aligned weight, and the int64 column of `weight` that each of its columns came from.

    Each `block` columns of the result lie in one group of every factor. Each `superblock` columns
    lie in one group of every factor whose groups are at least that large. The width is a multiple
    of both. The order is None if nothing had to move. Otherwise the activations must be gathered
    by it, with zero where it says `PADDING`: padding holds copies of real weights.
    """
    factors = (*weight.scales, *weight.mins)
    formats = (*weight.format.scales, *weight.format.mins)
    width = weight.shape[1]
    coarse = [
        factor.groups
        for factor, stated in zip(factors, formats, strict=True)
        if (stated.group_size or superblock or 0) >= (superblock or 0)
    ]
    fine_ids, coarse_ids = _cells([each.groups for each in factors], width), _cells(coarse, width)
    if _is_aligned(fine_ids, block) and _is_aligned(coarse_ids, superblock or block):
        return weight, None
    source = torch.argsort(coarse_ids * width + fine_ids, stable=True)
    is_real = torch.ones(width, dtype=torch.bool)
    for ids, size in ((fine_ids, block), (coarse_ids, superblock or block)):
        source, is_real = _pad_runs(source, is_real, ids[source], size)
    return weight.columns(source), source.where(is_real, PADDING)


def _cells(groups: list[Tensor], width: int) -> Tensor:
    """For each column a number below `width`, shared by those that share all their groups."""
    ids = torch.zeros(width, dtype=torch.int64)
    for each in groups:
        ids = torch.unique(ids * (int(each.max()) + 1) + each, return_inverse=True)[1]
    return ids


def _is_aligned(ids: Tensor, size: int) -> bool:
    return len(ids) % size == 0 and bool((ids.view(-1, size) == ids[::size, None]).all())


def _pad_runs(source: Tensor, is_real: Tensor, ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Repeats the last column of each run of equal ids, up to a multiple of `size`."""
    lengths = torch.unique_consecutive(ids, return_counts=True)[1]
    repeats = torch.ones_like(source)
    repeats[lengths.cumsum(0) - 1] += -lengths % size
    padded = torch.zeros(int(repeats.sum()), dtype=torch.bool)
    padded[repeats.cumsum(0) - repeats] = is_real
    return source.repeat_interleave(repeats), padded
