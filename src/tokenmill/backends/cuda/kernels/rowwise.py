"""Kernels in which a program works on one row alone, so that no row can affect another."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import inverse_rms, soft_cap
from tokenmill.backends.specs import Activation, ClampedSwiglu, NormWeights

_BLOCK = tl.constexpr(1024)


def _grid(num_rows: int, width: int) -> tuple[int, int]:
    return num_rows, triton.cdiv(width, _BLOCK.value)


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}


@triton.jit
def _place(WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    return tl.program_id(0).to(tl.int64), columns, columns < WIDTH


def add_and_normalize(
    device: Device, weights: NormWeights, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sum is kept in float32: over many layers it outgrows float16 and blurs in bfloat16."""
    num_rows, width = x.shape
    out = device.empty(num_rows, width)
    total = x if residual is None else device.empty(num_rows, width, dtype=torch.float32)
    device.launch(
        _add_and_normalize,
        (num_rows,),
        *(out, total, x, residual, weights.weight, weights.bias),
        EPS=float(weights.eps),
        CENTERED=weights.centered,
        **_whole_row(width),
    )
    return out, total


@triton.jit
def _add_and_normalize(
    out: tl.tensor,
    total: tl.tensor,
    source: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0.0)
    x = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    if residual is not None:
        x += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
        tl.store(total + offsets, x, inside)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x = x * inverse_rms(x, WIDTH, EPS) * gain
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    tl.store(out + offsets, x, inside)


def add(device: Device, x: Tensor, y: Tensor | None, scale: float) -> Tensor:
    """A sum with the float32 residual is float32 too."""
    dtype = x.dtype if y is None else torch.promote_types(x.dtype, y.dtype)
    out = device.empty(*x.shape, dtype=dtype)
    device.launch(_add, _grid(*x.shape), out, x, y, float(scale), WIDTH=x.shape[1])
    return out


def downcast(device: Device, x: Tensor) -> Tensor:
    """Rounds `x` to the card's 16 bits, for a product."""
    if x.dtype == device.card.dtype:
        return x
    out = device.empty(*x.shape)
    device.launch(_add, _grid(*x.shape), out, x, None, 1.0, WIDTH=x.shape[1])
    return out


@triton.jit
def _add(out: tl.tensor, x: tl.tensor, y: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, columns, inside = _place(WIDTH)
    offsets = row * WIDTH + columns
    total = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if y is not None:
        total += tl.load(y + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, total * scale, inside)


def gate(
    device: Device, x: Tensor, gates: Tensor, activation: Activation | Literal["sigmoid"]
) -> Tensor:
    out = device.empty(*x.shape)
    device.launch(
        _gate,
        _grid(*x.shape),
        *(out, x, gates),
        ACTIVATION=activation,
        NUM_GATES=gates.shape[1],
        WIDTH=x.shape[1],
    )
    return out


@triton.jit
def _gate(
    out: tl.tensor,
    source: tl.tensor,
    gates: tl.tensor,
    ACTIVATION: tl.constexpr,
    NUM_GATES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns, inside = _place(WIDTH)
    x = tl.load(source + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if NUM_GATES == 1:
        own = tl.load(gates + row)
    else:
        own = tl.load(gates + row * WIDTH + columns, inside, 0.0)
    tl.store(out + row * WIDTH + columns, x * _activation(own.to(tl.float32), ACTIVATION), inside)


def activate(
    device: Device, x: Tensor, activation: Activation | ClampedSwiglu, gated: bool
) -> Tensor:
    """When `gated`, each row holds the gate and then what it multiplies."""
    out = device.empty(len(x), x.shape[1] // (2 if gated else 1))
    clamped = activation if isinstance(activation, ClampedSwiglu) else None
    device.launch(
        _activate,
        _grid(*out.shape),
        *(out, x),
        ACTIVATION=None if clamped else activation,
        CLAMPED=clamped,
        GATED=gated,
        WIDTH=out.shape[1],
    )
    return out


@triton.jit
def _activate(
    out: tl.tensor,
    source: tl.tensor,
    ACTIVATION: tl.constexpr,
    CLAMPED: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns, inside = _place(WIDTH)
    first = source + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(first, inside, 0.0).to(tl.float32)
    up = tl.load(first + WIDTH, inside, 0.0).to(tl.float32) if GATED else 1.0
    if CLAMPED is None:
        x = _activation(x, ACTIVATION) * up
    else:
        # Comparisons, since a minimum would turn NaN into the limit.
        x = tl.where(x > CLAMPED.limit, CLAMPED.limit, x)
        up = tl.where(up > CLAMPED.limit, CLAMPED.limit, up)
        up = tl.where(up < -CLAMPED.limit, -CLAMPED.limit, up)
        x *= tl.sigmoid(CLAMPED.alpha * x) * (up + 1)
    tl.store(out + row * WIDTH + columns, x, inside)


@triton.jit
def _activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "relu2":
        x *= tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


def reorder(device: Device, x: Tensor, orders: Tensor, choices: Tensor | None = None) -> Tensor:
    """The columns of `x` in a packed matrix's order.

    With `choices`, a row for each, in its expert's order. Neighbours then share a row of `x`.
    """
    out = device.empty(len(x) if choices is None else choices.numel(), orders.shape[1])
    device.launch(
        _reorder,
        _grid(*out.shape),
        *(out, x, orders, choices),
        REPEATS=len(out) // len(x),
        SOURCE_WIDTH=x.shape[1],
        WIDTH=out.shape[1],
    )
    return out


@triton.jit
def _reorder(
    out: tl.tensor,
    source: tl.tensor,
    orders: tl.tensor,
    choices: tl.tensor,
    REPEATS: tl.constexpr,
    SOURCE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns, inside = _place(WIDTH)
    if choices is not None:
        orders += tl.maximum(tl.load(choices + row), 0) * WIDTH
    order = tl.load(orders + columns, inside, -1)
    x = tl.load(source + row // REPEATS * SOURCE_WIDTH + order, order >= 0, 0.0)
    tl.store(out + row * WIDTH + columns, x, inside)


def apply_columns(device: Device, x: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Gives `x * spreads` and `x @ means`, for the `[mean or spread, width]` of an int8 table."""
    num_rows, width = x.shape
    out, shifts = device.empty(num_rows, width), device.empty(num_rows, dtype=torch.float32)
    device.launch(_apply_columns, (num_rows,), out, shifts, x, columns, **_whole_row(width))
    return out, shifts


@triton.jit
def _apply_columns(
    out: tl.tensor,
    shifts: tl.tensor,
    source: tl.tensor,
    table_columns: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(source + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(shifts + row, tl.sum(x * tl.load(table_columns + columns, inside, 0.0)))
    spreads = tl.load(table_columns + WIDTH + columns, inside, 0.0)
    tl.store(out + row * WIDTH + columns, x * spreads, inside)


def cap_in_place(device: Device, x: Tensor, cap: float) -> None:
    device.launch(_cap_in_place, _grid(*x.shape), x, CAP=float(cap), WIDTH=x.shape[1])


@triton.jit
def _cap_in_place(x: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, columns, inside = _place(WIDTH)
    cells = x + row * WIDTH + columns
    tl.store(cells, soft_cap(tl.load(cells, inside, 0.0), CAP), inside)


def gather(device: Device, x: Tensor, rows: Tensor) -> Tensor:
    out = device.empty(len(rows), x.shape[1], dtype=x.dtype)
    device.launch(_gather, _grid(*out.shape), out, x, rows, WIDTH=x.shape[1])
    return out


@triton.jit
def _gather(out: tl.tensor, source: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, columns, inside = _place(WIDTH)
    x = tl.load(source + tl.load(rows + row).to(tl.int64) * WIDTH + columns, inside)
    tl.store(out + row * WIDTH + columns, x, inside)
