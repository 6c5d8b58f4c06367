"""The gated delta rule in its recurrent form: a convolution, the recurrence, and a gated norm.

One build of each kernel serves every step, and the state is float32 in registers as in memory. So
the places at which a sequence is cut into steps change no bit, unless long ones go in chunks.

A slot holds each head's matrix as `[value, key]`, and then the convolution's last inputs. Those are
read by the first kernel alone and written by the last, since one row may overwrite what another
reads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import ROW, SEQUENCE, inverse_rms, pointer_in
from tokenmill.backends.cuda.kernels.delta_chunks import recur_in_chunks
from tokenmill.backends.cuda.kernels.delta_shape import shape_of
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import GatedDeltaSpec

_VALUES_AT_ONCE = 16
"""A head's matrix is shared among programs by value, so that one sequence fills the card."""


def gated_delta(
    device: Device,
    spec: GatedDeltaSpec,
    longest_recurrent: int,
    state_cell: Tensor,
    x: Tensor,
    step: Step,
) -> Tensor:
    """The tensors of `spec` are on the device, and its convolution lies there tap by tap.

    A sequence with more than `longest_recurrent` rows in the step may go in chunks.
    """
    shape, num_rows, f32 = shape_of(spec), len(x), torch.float32
    mixed = device.empty(num_rows, shape.channels, dtype=f32)
    gates = device.empty(num_rows, shape.value_heads, 2, dtype=f32)
    histories = device.empty(len(step.sequences), max(1, shape.history), shape.channels, dtype=f32)
    results = device.empty(num_rows, shape.values, dtype=f32)
    out = device.empty(num_rows, shape.values)
    tables = (state_cell, step.rows, step.sequences)
    by_row = (num_rows, shape.key_heads)
    weights = (spec.convolution, spec.decay_rates, spec.time_bias)
    device.launch(_convolve, by_row, mixed, gates, histories, x, *weights, *tables, SHAPE=shape)
    block = min(_VALUES_AT_ONCE, triton.next_power_of_2(shape.value_dim))
    grid = (-(-shape.value_dim // block), shape.value_heads, len(step.sequences))
    may_chunk = num_rows > longest_recurrent
    tile = device.choose(
        "delta rule",
        num_rows,
        lambda each: each.method == "recurrent" or (may_chunk and shape.key_dim <= each.depth),
    )
    tensors, most_rows = (results, mixed, gates, *tables), num_rows
    if tile.method == "chunked":
        most_rows = longest_recurrent
        recur_in_chunks(device, tile, shape, most_rows + 1, *tensors)
    device.launch(_recur, grid, *tensors, most_rows, SHAPE=shape, BLOCK_VALUES=block)
    device.launch(
        _normalize_and_gate,
        by_row,
        *(out, results, histories, x, spec.norm.weight, *tables),
        EPS=float(spec.norm.eps),
        SHAPE=shape,
    )
    return out


@triton.jit
def _channels_of(
    key_head: tl.tensor, SHAPE: tl.constexpr, PART: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A key head's channels of q, of k or of its group's v, and which of them there are."""
    SIZE: tl.constexpr = SHAPE.key_dim if PART < 2 else SHAPE.group * SHAPE.value_dim
    nths = tl.arange(0, triton.next_power_of_2(SIZE))
    return PART * SHAPE.keys + key_head * SIZE + nths, nths < SIZE


@triton.jit
def _input(
    row: tl.tensor,
    history: tl.tensor,
    num_earlier: tl.tensor,
    inside: tl.tensor,
    has_history: tl.tensor,
    BACK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """The input of `BACK` rows ago, from this step if it reaches that far, or else from history."""
    is_here = num_earlier >= BACK
    here = tl.load(row - BACK * SHAPE.width, inside & is_here, 0.0).to(tl.float32)
    nth = SHAPE.history + num_earlier - BACK
    before = tl.load(history + nth * SHAPE.channels, inside & has_history & ~is_here, 0.0)
    return tl.where(is_here, here, before)


@triton.jit
def _convolve(
    mixed: tl.tensor,
    gates: tl.tensor,
    histories: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    decay_rates: tl.tensor,
    time_bias: tl.tensor,
    state_cell: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """A program takes one key head of one row. A first row also copies its history aside."""
    HISTORY: tl.constexpr = SHAPE.history
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence = tl.load(rows + row * ROW.words + ROW.sequence)
    if sequence < 0:
        return
    record = sequences + sequence * SEQUENCE.words
    num_earlier = tl.program_id(0) - tl.load(record + SEQUENCE.first_row)
    slot = tl.load(record + SEQUENCE.state_read)
    history = pointer_in(state_cell, mixed) + slot.to(tl.int64) * SHAPE.slot_size + SHAPE.history_at
    x += row * SHAPE.width
    for part in tl.static_range(3):
        channels, inside = _channels_of(key_head, SHAPE, part)
        own, past = x + channels, history + channels
        total = tl.load(own, inside, 0.0).to(tl.float32)
        total *= tl.load(taps + HISTORY * SHAPE.channels + channels, inside, 0.0)
        for nth in tl.static_range(HISTORY):
            earlier = _input(own, past, num_earlier, inside, slot >= 0, HISTORY - nth, SHAPE)
            total += earlier * tl.load(taps + nth * SHAPE.channels + channels, inside, 0.0)
            aside = histories + (sequence * HISTORY + nth) * SHAPE.channels
            tl.store(aside + channels, earlier, inside & (num_earlier == 0))
        total *= tl.sigmoid(total)
        if part < 2:
            total *= tl.rsqrt(tl.sum(total * total) + 1e-6)
        if part == 0:
            total *= SHAPE.key_dim**-0.5
        tl.store(mixed + row * SHAPE.channels + channels, total, inside)

    members = tl.arange(0, triton.next_power_of_2(SHAPE.group))
    heads, wanted = key_head * SHAPE.group + members, members < SHAPE.group
    b = x + SHAPE.channels + SHAPE.values + heads
    time = tl.load(b + SHAPE.value_heads, wanted, 0.0).to(tl.float32)
    time += tl.load(time_bias + heads, wanted, 0.0)
    softplus = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
    cells = gates + 2 * (row * SHAPE.value_heads + heads)
    tl.store(cells, tl.load(decay_rates + heads, wanted, 0.0) * softplus, wanted)
    tl.store(cells + 1, tl.sigmoid(tl.load(b, wanted, 0.0).to(tl.float32)), wanted)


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
        update = (value - tl.sum(matrix * key, axis=1, keep_dims=True)) * tl.load(gate + 1)
        matrix += update * key
        result = tl.sum(matrix * query, axis=1, keep_dims=True)
        tl.store(results + row * SHAPE.values + values, result, is_value)
        tl.store(cells + write.to(tl.int64) * SHAPE.slot_size, matrix, inside & (write >= 0))


@triton.jit
def _normalize_and_gate(
    out: tl.tensor,
    results: tl.tensor,
    histories: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    state_cell: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    EPS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """A program takes one key head of one row, and saves its last inputs if the row has a slot."""
    HISTORY: tl.constexpr = SHAPE.history
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence = tl.load(rows + row * ROW.words + ROW.sequence)
    if sequence < 0:
        return
    x += row * SHAPE.width
    members = tl.arange(0, triton.next_power_of_2(SHAPE.group))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(SHAPE.value_dim))[None, :]
    wanted = (members < SHAPE.group) & (dims < SHAPE.value_dim)
    values = (key_head * SHAPE.group + members) * SHAPE.value_dim + dims
    result = tl.load(results + row * SHAPE.values + values, wanted, 0.0)
    result *= inverse_rms(result, SHAPE.value_dim, EPS)
    result *= tl.load(gain + dims, dims < SHAPE.value_dim, 0.0)
    z = tl.load(x + SHAPE.channels + values, wanted, 0.0).to(tl.float32)
    tl.store(out + row * SHAPE.values + values, result * z * tl.sigmoid(z), wanted)

    slot = tl.load(rows + row * ROW.words + ROW.state_write)
    if slot < 0:
        return
    first_row = tl.load(sequences + sequence * SEQUENCE.words + SEQUENCE.first_row)
    num_earlier = tl.program_id(0) - first_row
    saved = pointer_in(state_cell, results) + slot.to(tl.int64) * SHAPE.slot_size + SHAPE.history_at
    aside = histories + sequence * HISTORY * SHAPE.channels
    for part in tl.static_range(3):
        channels, inside = _channels_of(key_head, SHAPE, part)
        for back in tl.static_range(HISTORY):
            kept = _input(x + channels, aside + channels, num_earlier, inside, True, back, SHAPE)
            tl.store(saved + (HISTORY - 1 - back) * SHAPE.channels + channels, kept, inside)
