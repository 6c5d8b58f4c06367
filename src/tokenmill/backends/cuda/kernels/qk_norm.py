"""RMS norms over all queries and over all keys, in two passes with a sum over ranks between."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.protocol import Linear
from tokenmill.backends.specs import QkNormSpec

_BLOCK = tl.constexpr(1024)


def qk_norm(device: Device, spec: QkNormSpec, add_up: Linear, x: Tensor) -> Tensor:
    num_rows, width = x.shape
    terms, out = device.empty(num_rows, 2, dtype=torch.float32), device.empty(num_rows, width)
    sizes = {"KEYS": spec.num_queries, "VALUES": len(spec.weight), "WIDTH": width}
    device.launch(_sum_squares, (num_rows,), terms, x, *spec.shares, **sizes)
    grid = num_rows, triton.cdiv(width, _BLOCK.value)
    device.launch(_rescale, grid, out, x, add_up(terms), spec.weight, EPS=spec.eps, **sizes)
    return out


@triton.jit
def _sum_squares(
    terms: tl.tensor,
    source: tl.tensor,
    query_share: tl.tensor,
    key_share: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(VALUES))
    x = tl.load(source + row * WIDTH + columns, columns < VALUES, 0.0).to(tl.float32)
    tl.store(terms + 2 * row, tl.sum(tl.where(columns < KEYS, x * x, 0.0)) * query_share)
    tl.store(terms + 2 * row + 1, tl.sum(tl.where(columns < KEYS, 0.0, x * x)) * key_share)


@triton.jit
def _rescale(
    out: tl.tensor,
    source: tl.tensor,
    means: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    x = tl.load(source + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    mean = tl.where(columns < KEYS, tl.load(means + 2 * row), tl.load(means + 2 * row + 1))
    scaled = x * tl.rsqrt(mean + EPS) * tl.load(weight + columns, columns < VALUES, 0.0)
    tl.store(out + row * WIDTH + columns, tl.where(columns < VALUES, scaled, x), columns < WIDTH)
