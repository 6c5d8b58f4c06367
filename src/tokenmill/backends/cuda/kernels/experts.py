"""A mixture of experts: routing, the products of each expert with its own rows, and their sum.

A choice is one of a row's `top_k` experts, and has the number `row * top_k + rank`. No product is
split along its depth, and a row's results are added by rank, so its neighbours change no bit.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.common import TAG
from tokenmill.backends.cuda.kernels.grouping import find_tile, load_members, max_tiles
from tokenmill.backends.cuda.kernels.products import (
    add_product,
    can_multiply,
    inputs_for,
    restore,
    rows_of,
    settings_of,
)
from tokenmill.backends.cuda.records import Groups
from tokenmill.backends.specs import ExpertsSpec

_BLOCK = tl.constexpr(1024)
_LOWEST = tl.constexpr(-1e38)
"""Two of these still add up to a finite number."""


def route(device: Device, spec: ExpertsSpec, logits: Tensor, tags: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights. Padding gets none, and so makes none be read.

    A row of `logits` may hold several terms of them, side by side.
    """
    choices = device.empty(len(logits), spec.top_k, dtype=torch.int32)
    weights = device.empty(len(logits), spec.top_k, dtype=torch.float32)
    num_experts = len(spec.router)
    num_groups = spec.num_groups if spec.top_groups < spec.num_groups else 1
    device.launch(
        _route,
        (len(logits),),
        *(choices, weights, logits, spec.router_bias, spec.selection_bias, spec.expert_scales),
        tags,
        NUM_TERMS=logits.shape[1] // num_experts,
        NUM_GROUPS=num_groups,
        GROUP_SIZE=num_experts // num_groups,
        TOP_GROUPS=spec.top_groups,
        TOP_K=spec.top_k,
        SCORING=spec.scoring,
        RENORMALIZE=spec.renormalize,
        num_warps=1,
    )
    return choices, weights


@triton.jit
def _route(
    choices: tl.tensor,
    weights: tl.tensor,
    all_logits: tl.tensor,
    bias: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    tags: tl.tensor,
    NUM_TERMS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    row = tl.program_id(0)
    groups = tl.arange(0, triton.next_power_of_2(NUM_GROUPS))[:, None]
    places = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
    inside = (groups < NUM_GROUPS) & (places < GROUP_SIZE)
    experts = tl.where(inside, groups * GROUP_SIZE + places, NUM_EXPERTS)
    logits, terms = tl.full(experts.shape, 0.0, tl.float32), all_logits + experts
    for term in tl.static_range(NUM_TERMS):
        logits += tl.load(terms + (row * NUM_TERMS + term) * NUM_EXPERTS, inside, 0.0)
    if bias is not None:
        logits += tl.load(bias + experts, inside, 0.0)
    masses = tl.sigmoid(logits) if SCORING == "sigmoid" else logits
    left = masses
    if selection_bias is not None:
        left += tl.load(selection_bias + experts, inside, 0.0)
    # A row that is not finite still gets distinct experts, and NaN for weights.
    left = tl.where(inside, tl.where(left > _LOWEST, left, _LOWEST), -float("inf"))
    if SCORING == "softmax":
        masses = tl.where(inside, tl.exp(logits - tl.max(left)), 0.0)
        masses /= tl.sum(masses)
    if NUM_GROUPS > 1:
        left = _keep_top_groups(left, groups, places, TOP_GROUPS, SCORING == "sigmoid")
    chosen, shares = tl.full(ranks.shape, 0, tl.int32), tl.full(ranks.shape, 0.0, tl.float32)
    for rank in range(TOP_K):
        expert = tl.min(tl.where(left == tl.max(left), experts, NUM_EXPERTS))
        chosen = tl.where(ranks == rank, expert, chosen)
        shares = tl.where(ranks == rank, tl.sum(tl.where(experts == expert, masses, 0.0)), shares)
        left = tl.where(experts == expert, -float("inf"), left)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen)
    is_real = tl.load(tags + row * TAG.words + TAG.is_real) != 0
    tl.store(choices + row * TOP_K + ranks, tl.where(is_real, chosen, -1), ranks < TOP_K)
    tl.store(weights + row * TOP_K + ranks, shares, ranks < TOP_K)


@triton.jit
def _keep_top_groups(
    keys: tl.tensor,
    groups: tl.tensor,
    places: tl.tensor,
    TOP_GROUPS: tl.constexpr,
    ADDS_TWO: tl.constexpr,
) -> tl.tensor:
    left = tl.max(keys, axis=1, keep_dims=True)
    if ADDS_TWO:
        first = tl.min(tl.where(keys == left, places, keys.shape[1]), axis=1, keep_dims=True)
        left += tl.max(tl.where(places == first, -float("inf"), keys), axis=1, keep_dims=True)
    is_kept = groups < 0
    for _ in range(TOP_GROUPS):
        group = tl.min(tl.where(left == tl.max(left), groups, keys.shape[0]))
        is_kept |= groups == group
        left = tl.where(is_kept, -float("inf"), left)
    return tl.where(is_kept, keys, -float("inf"))


def grouped_matmul(
    device: Device,
    out: Tensor,
    x: Tensor,
    choices_per_input: int,
    weight: DeviceWeight,
    groups: Groups,
    batch_invariant: bool,
) -> None:
    """Each choice's row of `out` is its row of `x` times its expert's matrix, plus the bias."""
    num_experts, num_rows = groups.members.shape
    # Few experts have more rows than this, and those read their weights a second time.
    mean = groups.num_choices / num_experts
    tile = device.choose(
        f"experts {weight.kind}",
        min(num_rows, math.ceil(mean + 2 * mean**0.5)),
        lambda each: can_multiply(device.card, each, weight, batch_invariant),
    )
    device.launch(
        _grouped_matmul,
        (-(-weight.width // tile.outputs), max_tiles(groups, tile.rows)),
        *(out, *inputs_for(device, tile, x), weight.values, weight.scales, weight.bias),
        *(groups.counts, groups.members),
        *(out.stride(0), num_rows, weight.width, x.shape[1], choices_per_input),
        NUM_EXPERTS=num_experts,
        **settings_of(tile, weight),
    )


@triton.jit(do_not_specialize=["num_rows", "choices_per_input"])
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    stride: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    choices_per_input: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    METHOD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    expert, first = find_tile(tl.program_id(1), counts, NUM_EXPERTS, BLOCK_ROWS)
    if expert >= NUM_EXPERTS:
        return
    choices, live = load_members(expert, first, counts, members, num_rows, BLOCK_ROWS)
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    stacked = expert * width + tl.minimum(outputs, width - 1)
    weight_rows = rows_of(weight, stacked, depth, LAYOUT)
    rows = choices // choices_per_input
    total = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    for done in range(0, depth, BLOCK_DEPTH):
        total = add_product(
            total, x, x_scales, rows, live, depth, weight_rows, done, LAYOUT, METHOD, BLOCK_DEPTH
        )
    total = restore(total, LAYOUT, METHOD)
    if scales is not None:
        total *= tl.load(scales + stacked)[None, :]
    if bias is not None:
        total += tl.load(bias + stacked).to(tl.float32)[None, :]
    cells = out + choices.to(tl.int64) * stride + outputs[None, :]
    tl.store(cells, total, live & (outputs < width)[None, :])


def weighted_sum(device: Device, results: Tensor, weights: Tensor) -> Tensor:
    (num_rows, top_k), width = weights.shape, results.shape[1]
    out = device.empty(num_rows, width)
    grid = (num_rows, triton.cdiv(width, _BLOCK.value))
    device.launch(_weighted_sum, grid, out, results, weights, TOP_K=top_k, WIDTH=width)
    return out


@triton.jit
def _weighted_sum(
    out: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.full([_BLOCK], 0.0, tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = row * TOP_K + rank
        result = tl.load(results + choice * WIDTH + columns, columns < WIDTH, 0.0)
        total += result.to(tl.float32) * tl.load(weights + choice)
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)
