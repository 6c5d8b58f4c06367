"""The causal convolution with which every recurrent layer begins, and its part of a state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import ROW, SEQUENCE, pointer_in
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.specs import RecurrentSpec, ScanSpec

_CHANNELS_AT_ONCE = 256


def convolve(
    device: Device, spec: RecurrentSpec, state_cell: Tensor, x: Tensor, step: Step
) -> tuple[Tensor, Tensor | None]:
    """Gives a short convolution's result. For a scan it gives q, k and v, and the gates: each
    head's log of the decay, and the strength of its update."""
    shape, f32 = shape_of(spec), torch.float32
    out = device.empty(len(x), shape.channels, dtype=f32 if shape.has_matrix else None)
    gates = rates = time_bias = None
    if isinstance(spec, ScanSpec):
        gates = device.empty(len(x), shape.value_heads, 2, dtype=f32)
        rates, time_bias = spec.decay_rates, spec.time_bias
    # The delta rule scales each q and k to a length, so a program must have a whole one.
    size = shape.key_dim if shape.is_delta else _CHANNELS_AT_ONCE
    num_blocks = -(-shape.channels // size)
    device.launch(
        _convolve,
        (len(x), num_blocks),
        *(out, gates, x, spec.convolution, spec.convolution_bias, rates, time_bias),
        *(state_cell, step.rows, step.sequences),
        SHAPE=shape,
        SIZE=size,
        HEADS=triton.next_power_of_2(-(-shape.value_heads // num_blocks)),
        num_warps=1 if size <= 128 else 2,
    )
    return out, gates


@triton.jit
def _window(
    x: tl.tensor,
    history: tl.tensor,
    nth: tl.tensor,
    inside: tl.tensor,
    has_history: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """`[tap, channel]`: the inputs of row `nth` of a sequence, from this step or from history."""
    places = nth + tl.arange(0, inside.shape[0])[:, None] - SHAPE.history
    cells, is_here = x + places * SHAPE.width, places >= 0
    here = tl.load(cells, inside & is_here, 0.0).to(tl.float32)
    if not SHAPE.has_matrix:
        here *= tl.load(cells + SHAPE.channels, inside & is_here, 0.0).to(tl.float32)
    earlier = history + (places + SHAPE.history) * SHAPE.channels
    return tl.where(is_here, here, tl.load(earlier, inside & has_history & ~is_here, 0.0))


@triton.jit
def _store_gates(
    gates: tl.tensor,
    x: tl.tensor,
    decay_rates: tl.tensor,
    time_bias: tl.tensor,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    a, wanted = x + SHAPE.width - SHAPE.value_heads + heads, heads < SHAPE.value_heads
    time = tl.load(a, wanted, 0.0).to(tl.float32) + tl.load(time_bias + heads, wanted, 0.0)
    # Most of Mamba-2's steps are so short that adding 1 would round their last digits away.
    small = tl.exp(-tl.abs(time))
    rest = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    strength = tl.maximum(time, 0.0) + rest
    tl.store(gates + 2 * heads, tl.load(decay_rates + heads, wanted, 0.0) * strength, wanted)
    if SHAPE.is_delta:
        strength = tl.sigmoid(tl.load(a - SHAPE.value_heads, wanted, 0.0).to(tl.float32))
    tl.store(gates + 2 * heads + 1, strength, wanted)


@triton.jit
def _convolve(
    out: tl.tensor,
    gates: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    decay_rates: tl.tensor,
    time_bias: tl.tensor,
    state_cell: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A program takes `SIZE` channels of one row. A sequence's last row may overwrite the history,
    so the program of its first row takes all rows that read it, and saves the last row's inputs."""
    HISTORY: tl.constexpr = SHAPE.history
    block, sequence = tl.program_id(1), tl.load(rows + tl.program_id(0) * ROW.words + ROW.sequence)
    if sequence < 0:
        return
    record = sequences + sequence * SEQUENCE.words
    first_row, num_rows = tl.load(record + SEQUENCE.first_row), tl.load(record + SEQUENCE.num_rows)
    own, read = tl.program_id(0) - first_row, tl.load(record + SEQUENCE.state_read)
    if (own > 0) & (own < HISTORY):
        return
    dims = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    nths = tl.arange(0, triton.next_power_of_2(HISTORY + 1))[:, None]
    channels = block * SIZE + dims
    wanted = (dims < SIZE) & (channels < SHAPE.channels)
    inside = wanted & (nths <= HISTORY)
    weights = tl.load(taps + nths * SHAPE.channels + channels, inside, 0.0)
    inputs = x + first_row.to(tl.int64) * SHAPE.width + channels
    states = pointer_in(state_cell, taps) + SHAPE.history_at + channels
    history = states + read.to(tl.int64) * SHAPE.slot_size
    saved, is_saved = states + (nths - 1) * SHAPE.channels, inside & (nths > 0)

    for nth in range(own, tl.minimum(tl.maximum(own + 1, HISTORY), num_rows)):
        row = (first_row + nth).to(tl.int64)
        window = _window(inputs, history, nth, inside, read >= 0, SHAPE)
        total = tl.sum(window * weights, axis=0, keep_dims=True)
        if bias is not None:
            total += tl.load(bias + channels, wanted, 0.0)
        if SHAPE.has_matrix:
            total *= tl.sigmoid(total)
            at = gates + 2 * row * SHAPE.value_heads
            _store_gates(at, x + row * SHAPE.width, decay_rates, time_bias, SHAPE, HEADS)
        else:
            c = x + row * SHAPE.width + 2 * SHAPE.channels + channels
            total *= tl.load(c, wanted, 0.0).to(tl.float32)
        if SHAPE.is_delta:
            scale = tl.rsqrt(tl.sum(total * total) + 1e-6)
            scale = tl.where(block < SHAPE.key_heads, scale * SHAPE.key_dim**-0.5, scale)
            total *= tl.where(block < 2 * SHAPE.key_heads, scale, 1.0)
        tl.store(out + row * SHAPE.channels + channels, total, wanted)
        slot = tl.load(rows + row * ROW.words + ROW.state_write)
        is_snapshot = (slot >= 0) & (nth < num_rows - 1)
        tl.store(saved + slot.to(tl.int64) * SHAPE.slot_size, window, is_saved & is_snapshot)

    if own == 0:
        last = _window(inputs, history, num_rows - 1, inside, read >= 0, SHAPE)
        write = tl.load(rows + (first_row + num_rows - 1) * ROW.words + ROW.state_write)
        # Every thread has its part before any overwrites the slot.
        tl.debug_barrier()
        tl.store(saved + write.to(tl.int64) * SHAPE.slot_size, last, is_saved & (write >= 0))
