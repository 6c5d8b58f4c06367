"""The gated delta rule and Mamba-2 in their recurrent form: a convolution, a scan, a gated norm.

One build of each kernel serves every step, and the state is float32 in registers as in memory. So
the places at which a sequence is cut into steps change no bit, unless long ones go in chunks.

A slot holds each head's matrix as `[value, key]`, and then the convolution's last inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import ROW, SEQUENCE, inverse_rms, pointer_in
from tokenmill.backends.cuda.kernels.convolution import convolve
from tokenmill.backends.cuda.kernels.recurrent_chunks import recur_in_chunks
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.specs import Mamba2Spec, RecurrentSpec, ShortConvSpec

_VALUES_AT_ONCE = 16
"""A head's matrix is shared among programs by value, so that one sequence fills the card."""


def recur(
    device: Device,
    spec: RecurrentSpec,
    longest_recurrent: int,
    state_cell: Tensor,
    x: Tensor,
    step: Step,
) -> Tensor:
    """The tensors of `spec` are on the device, and its convolution lies there tap by tap.

    A sequence with more than `longest_recurrent` rows in the step may go in chunks.
    """
    mixed, gates = convolve(device, spec, state_cell, x, step)
    if isinstance(spec, ShortConvSpec):
        return mixed
    assert gates is not None
    shape, num_rows = shape_of(spec), len(x)
    results = device.empty(num_rows, shape.values, dtype=torch.float32)
    out = device.empty(num_rows, shape.values)
    tables = (state_cell, step.rows, step.sequences)
    block = min(_VALUES_AT_ONCE, triton.next_power_of_2(shape.value_dim))
    grid = (-(-shape.value_dim // block), shape.value_heads, len(step.sequences))
    may_chunk = num_rows > longest_recurrent
    tile = device.choose(
        "scan",
        num_rows,
        lambda each: each.method == "recurrent" or (may_chunk and shape.key_dim <= each.depth),
    )
    tensors, most_rows = (results, mixed, gates, *tables), num_rows
    if tile.method == "chunked":
        most_rows = longest_recurrent
        recur_in_chunks(device, tile, shape, most_rows + 1, *tensors)
    device.launch(_recur, grid, *tensors, most_rows, SHAPE=shape, BLOCK_VALUES=block)
    skips = spec.skips if isinstance(spec, Mamba2Spec) else None
    group_size = triton.next_power_of_2(shape.group) * triton.next_power_of_2(shape.value_dim)
    device.launch(
        _normalize_and_gate,
        (num_rows, shape.key_heads),
        *(out, results, mixed, x, spec.norm.weight, skips, step.rows),
        EPS=float(spec.norm.eps),
        SHAPE=shape,
        num_warps=min(16, max(4, group_size // 512)),
    )
    return out


@triton.jit(do_not_specialize=["most_rows"])
def _recur(
    results: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    state_cell: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    most_rows: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """A program holds some values of one head's matrix, and takes a sequence's rows in turn."""
    head, record = tl.program_id(1), sequences + tl.program_id(2) * SEQUENCE.words
    num_rows = tl.load(record + SEQUENCE.num_rows)
    if (num_rows == 0) | (num_rows > most_rows):
        return
    first_row, read = tl.load(record + SEQUENCE.first_row), tl.load(record + SEQUENCE.state_read)
    dims = tl.arange(0, triton.next_power_of_2(SHAPE.key_dim))[None, :]
    nths = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[:, None]
    is_key, is_value = dims < SHAPE.key_dim, nths < SHAPE.value_dim
    values, keys = head * SHAPE.value_dim + nths, head // SHAPE.group * SHAPE.key_dim + dims
    cells = pointer_in(state_cell, mixed) + values * SHAPE.key_dim + dims
    inside = is_key & is_value
    matrix = tl.load(cells + read.to(tl.int64) * SHAPE.slot_size, inside & (read >= 0), 0.0)
    # Every thread has its part before any overwrites the slot.
    tl.debug_barrier()
    for row in tl.range(first_row, first_row + num_rows, num_stages=3):
        inputs, gate = mixed + row * SHAPE.channels, gates + 2 * (row * SHAPE.value_heads + head)
        query = tl.load(inputs + keys, is_key, 0.0)
        key = tl.load(inputs + SHAPE.keys + keys, is_key, 0.0)
        value = tl.load(inputs + 2 * SHAPE.keys + values, is_value, 0.0)
        write = tl.load(rows + row * ROW.words + ROW.state_write)
        matrix *= tl.exp(tl.load(gate))
        if SHAPE.is_delta:
            value -= tl.sum(matrix * key, axis=1, keep_dims=True)
        matrix += value * tl.load(gate + 1) * key
        result = tl.sum(matrix * query, axis=1, keep_dims=True)
        tl.store(results + row * SHAPE.values + values, result, is_value)
        tl.store(cells + write.to(tl.int64) * SHAPE.slot_size, matrix, inside & (write >= 0))


@triton.jit
def _normalize_and_gate(
    out: tl.tensor,
    results: tl.tensor,
    mixed: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    skips: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """A program takes the values of one key head of one row."""
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(rows + row * ROW.words + ROW.sequence) < 0:
        return
    members = tl.arange(0, triton.next_power_of_2(SHAPE.group))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(SHAPE.value_dim))[None, :]
    heads, is_member = key_head * SHAPE.group + members, members < SHAPE.group
    values, wanted = heads * SHAPE.value_dim + dims, is_member & (dims < SHAPE.value_dim)
    result = tl.load(results + row * SHAPE.values + values, wanted, 0.0)
    z = tl.load(x + row * SHAPE.width + SHAPE.channels + values, wanted, 0.0).to(tl.float32)
    if SHAPE.is_delta:
        result *= inverse_rms(result, SHAPE.value_dim, EPS)
        result *= tl.load(gain + dims, dims < SHAPE.value_dim, 0.0) * z * tl.sigmoid(z)
    else:
        v = tl.load(mixed + row * SHAPE.channels + 2 * SHAPE.keys + values, wanted, 0.0)
        result = (result + tl.load(skips + heads, is_member, 0.0) * v) * z * tl.sigmoid(z)
        result *= tl.rsqrt(tl.sum(result * result) / (SHAPE.group * SHAPE.value_dim) + EPS)
        result *= tl.load(gain + values, wanted, 0.0)
    tl.store(out + row * SHAPE.values + values, result, wanted)
