"""Rounds activations to FP8, for checkpoints that ask for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import SPARE_SCALES

_LARGEST = tl.constexpr(448.0)


def round_to_fp8(device: Device, x: Tensor, group: int | None = None) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each `group` columns of a row, or for all of them."""
    num_rows, width = x.shape
    block = max(triton.next_power_of_2(width), group or 0)
    codes = device.empty(num_rows, width, dtype=torch.float8_e4m3fn)
    num_groups = -(-width // (group or block))
    scales = device.empty(num_rows + SPARE_SCALES, num_groups, dtype=torch.float32)[:num_rows]
    device.launch(
        _round_to_fp8,
        (num_rows,),
        *(codes, scales, x),
        WIDTH=width,
        GROUP=group or block,
        BLOCK=block,
        num_warps=min(16, max(1, block // 512)),
    )
    return codes, scales


@triton.jit
def _round_to_fp8(
    codes: tl.tensor,
    scales: tl.tensor,
    source: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    NUM_GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK // GROUP)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(source + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    least = tl.maximum(tl.max(tl.abs(x), axis=1, keep_dims=True) / _LARGEST, 1e-30)
    # Up to a power of two, which costs a float nothing, and keeps what is FP8 already as it is.
    scale = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(x.dtype, bitcast=True)
    tl.store(scales + row * NUM_GROUPS + groups, scale, groups < NUM_GROUPS)
    tl.store(codes + row * WIDTH + columns, (x / scale).to(tl.float8e4nv), columns < WIDTH)
