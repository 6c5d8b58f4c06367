"""One turn of a matrix product's loop, by each method, for linear layers and for experts.

- `tile` takes any weights, and widens them as their format defines.
- `pairs` is for few rows. Its weights are the left operand, and never leave the registers.
- `fp8` rounds the activations to FP8, and multiplies the codes as they are.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.card import Card
from tokenmill.backends.cuda.choices import Candidate
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.dequantize import dequantize, load_factor
from tokenmill.backends.cuda.kernels.fp8 import round_to_fp8
from tokenmill.backends.cuda.kernels.pairs import HEADROOM, has_pairs, in_order_of_use, widen_pairs


def can_multiply(card: Card, tile: Candidate, weight: DeviceWeight, batch_invariant: bool) -> bool:
    """With `batch_invariant`, all candidates that pass give the same bits."""
    layout = weight.layout
    if tile.method == "tile":
        has_usual_splits = tile.depth <= 256 and tile.num_warps >= 4
        has_usual_instruction = card.has_warpgroups == card.uses_warpgroups(tile.rows, 4)
        return not batch_invariant or (has_usual_splits and has_usual_instruction)
    if batch_invariant or not layout:
        return False
    if tile.method == "fp8":
        return card.capability >= 89 and weight.takes_fp8 and layout.group >= tile.depth
    # A left operand that goes from registers into a pipelined `wgmma` has given wrong sums
    # (triton-lang/triton#9433).
    is_risky = card.uses_warpgroups(tile.outputs, tile.num_warps)
    return tile.method == "pairs" and has_pairs(layout, tile.depth) and not is_risky


def inputs_for(device: Device, tile: Candidate, x: Tensor) -> tuple[Tensor, Tensor | None]:
    return round_to_fp8(device, x, tile.depth) if tile.method == "fp8" else (x, None)


def settings_of(tile: Candidate, weight: DeviceWeight) -> dict[str, Any]:
    return {
        "LAYOUT": weight.layout,
        "METHOD": tile.method,
        "BLOCK_ROWS": tile.rows,
        "BLOCK_OUTPUTS": tile.outputs,
        "BLOCK_DEPTH": tile.depth,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
        "enable_fp_fusion": False,
    }


@triton.jit
def rows_of(
    weight: tl.tensor, indices: tl.tensor, depth: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    return weight + indices.to(tl.int64) * (depth if LAYOUT is None else LAYOUT.row_bytes)


@triton.jit
def add_product(
    total: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    depth: tl.tensor,
    weight_rows: tl.tensor,
    first_column: tl.tensor,
    LAYOUT: tl.constexpr,
    METHOD: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:
    """`x` and its scales are from `inputs_for`. `rows` is a column, of which the `live` count."""
    nths = tl.arange(0, BLOCK_DEPTH)
    inside = nths < depth - first_column
    cells = x + rows.to(tl.int64) * depth + nths[None, :]
    left = tl.load(cells + first_column, live & inside[None, :], 0.0)
    if METHOD == "pairs":
        weights = widen_pairs(weight_rows, first_column, LAYOUT, BLOCK_DEPTH)
        total = tl.trans(
            tl.dot(in_order_of_use(weights), tl.trans(in_order_of_use(left)), tl.trans(total))
        )
    elif METHOD == "fp8":
        codes = weight_rows.to(x.dtype)[None, :] + nths[:, None]
        product = tl.dot(left, tl.load(codes + first_column, inside[:, None], 0.0))
        nth = rows * ((depth + BLOCK_DEPTH - 1) // BLOCK_DEPTH) + first_column // BLOCK_DEPTH
        group = tl.full([1, 1], 0, tl.int32)
        scale = load_factor(
            weight_rows[None, :], first_column, group, LAYOUT, False, BLOCK_DEPTH, 0
        )
        total = tl.fma(product * tl.load(x_scales + nth, live, 0.0), scale, total)
    else:
        if LAYOUT is None:
            cells = weight_rows[None, :] + nths[:, None]
            right = tl.load(cells + first_column, inside[:, None], 0.0)
        else:
            right = tl.trans(dequantize(weight_rows, first_column, LAYOUT, BLOCK_DEPTH, left.dtype))
        total = tl.dot(left, right.to(left.dtype), total)
    return total


@triton.jit
def restore(total: tl.tensor, LAYOUT: tl.constexpr, METHOD: tl.constexpr) -> tl.tensor:
    """What a sum of `add_product` stands for."""
    if METHOD == "pairs" and LAYOUT.levels != "integer":
        total *= 2.0**HEADROOM
    return total
