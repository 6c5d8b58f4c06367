"""Looks tokens up in a table of any format."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.common import RESULT, ROW
from tokenmill.backends.cuda.kernels.dequantize import dequantize
from tokenmill.backends.cuda.kernels.products import rows_of
from tokenmill.backends.cuda.records import NONE, Step

_BLOCK = tl.constexpr(1024)


def embed(
    device: Device,
    step: Step,
    table: DeviceWeight,
    table_columns: Tensor | None,
    vocab_size: int,
    scale: float,
    positions: Tensor | None,
    given_part: int | None,
) -> Tensor:
    out = device.empty(len(step.rows), table.depth)
    device.launch(
        _embed,
        (len(out), triton.cdiv(table.layout.depth if table.layout else table.depth, _BLOCK.value)),
        *(out, step.rows, step.words, step.results),
        *(table.values, table.scales, table_columns, table.orders, positions),
        NONE if given_part is None else given_part,
        LAYOUT=table.layout,
        VOCAB_SIZE=vocab_size,
        SCALE=float(scale),
        WIDTH=table.depth,
    )
    return out


@triton.jit
def token_of(record: tl.tensor, results: tl.tensor) -> tl.tensor:
    token_id = tl.load(record + ROW.token_id)
    carried = tl.load(record + ROW.carried)
    if carried >= 0:
        token_id += tl.load(results + carried * RESULT.words + RESULT.token_id)
    return token_id


@triton.jit(do_not_specialize=["given_part"])
def _embed(
    out: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    results: tl.tensor,
    table: tl.tensor,
    table_scales: tl.tensor,
    table_columns: tl.tensor,
    order: tl.tensor,
    positions: tl.tensor,
    given_part: tl.tensor,
    LAYOUT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, first_column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK
    columns = first_column + tl.arange(0, _BLOCK)
    if order is not None:
        columns = tl.load(order + columns, columns < LAYOUT.depth, -1)
        columns = tl.where(columns < 0, WIDTH, columns)
    inside = columns < WIDTH
    record = rows + row * ROW.words
    token_id = token_of(record, results)
    embedding_at = tl.load(record + ROW.embedding_at)
    if (embedding_at >= 0) & (given_part >= 0):
        given = (words + embedding_at).to(tl.pointer_type(out.dtype.element_ty))
        x = tl.load(given + given_part * WIDTH + columns, inside, 0.0).to(tl.float32)
    else:
        known = (token_id >= 0) & (token_id < VOCAB_SIZE)
        token_id = tl.where(known, token_id, 0)
        source = rows_of(table, token_id, WIDTH, LAYOUT)
        if LAYOUT is None:
            x = tl.load(source + columns, inside, 0.0).to(tl.float32)
        else:
            x = dequantize(source + tl.arange(0, 1), first_column, LAYOUT, _BLOCK, tl.float32)
            x = tl.reshape(x, [_BLOCK])
        if table_scales is not None:
            x *= tl.load(table_scales + token_id)
            x *= tl.load(table_columns + WIDTH + columns, inside, 0.0)
            x += tl.load(table_columns + columns, inside, 0.0)
        x = tl.where(known, x * SCALE, 0.0)
    if positions is not None:
        position = tl.load(record + ROW.position).to(tl.int64)
        x += tl.load(positions + position * WIDTH + columns, inside, 0.0)
    tl.store(out + row * WIDTH + columns, x, inside)
