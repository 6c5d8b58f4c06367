# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Kernels in which a program works on one row alone, so that no row can affect another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import RESULT, ROW, inverse_rms, soft_cap
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import Activation, NormWeights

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


def embed(
    device: Device,
    step: Step,
    table: Tensor,
    table_scales: Tensor | None,
    table_columns: Tensor | None,
    vocab_size: int,
    scale: float,
    positions: Tensor | None,
) -> Tensor:
    out = device.empty(len(step.rows), table.shape[1])
    device.launch(
        _embed,
        _grid(*out.shape),
        *(out, step.rows, step.words, step.results, table, table_scales, table_columns, positions),
        VOCAB_SIZE=vocab_size,
        SCALE=float(scale),
        WIDTH=table.shape[1],
    )
    return out


@triton.jit
def _embed(
    out: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    results: tl.tensor,
    table: tl.tensor,
    table_scales: tl.tensor,
    table_columns: tl.tensor,
    positions: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns, inside = _place(WIDTH)
    record = rows + row * ROW.words
    token_id = tl.load(record + ROW.token_id)
    carried = tl.load(record + ROW.carried)
    if carried >= 0:
        token_id += tl.load(results + carried * RESULT.words + RESULT.token_id)
    embedding_at = tl.load(record + ROW.embedding_at)
    if embedding_at >= 0:
        given = (words + embedding_at).to(tl.pointer_type(out.dtype.element_ty))
        x = tl.load(given + columns, inside, 0.0).to(tl.float32)
    else:
        known = (token_id >= 0) & (token_id < VOCAB_SIZE)
        x = tl.load(table + token_id.to(tl.int64) * WIDTH + columns, inside & known, 0.0)
        x = x.to(tl.float32)
        if table_scales is not None:
            x *= tl.load(table_scales + token_id, known, 0.0)
            x *= tl.load(table_columns + WIDTH + columns, inside, 0.0)
            x += tl.load(table_columns + columns, inside & known, 0.0)
        x *= SCALE
    if positions is not None:
        position = tl.load(record + ROW.position).to(tl.int64)
        x += tl.load(positions + position * WIDTH + columns, inside, 0.0)
    tl.store(out + row * WIDTH + columns, x, inside)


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


def activate(device: Device, x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """When `gated`, each row holds the gate and then what it multiplies."""
    out = device.empty(len(x), x.shape[1] // (2 if gated else 1))
    device.launch(
        _activate, _grid(*out.shape), out, x, ACTIVATION=activation, GATED=gated, WIDTH=out.shape[1]
    )
    return out


@triton.jit
def _activate(
    out: tl.tensor,
    source: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns, inside = _place(WIDTH)
    gate = source + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(gate, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if GATED:
        x *= tl.load(gate + WIDTH, inside, 0.0).to(tl.float32)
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
