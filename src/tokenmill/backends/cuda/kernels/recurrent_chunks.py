"""The gated delta rule and Mamba-2 for long prompts, a chunk of rows at a time, on tensor cores.

With `D[i, j]` the decay from row j to row i, and `S` the state before the chunk, the updates `U`
solve `(I + strength * tril(K K^T * D, -1)) U = strength * (V - decay * K S^T)`. That inverse needs
no state, so all chunks find theirs at once. Only products with the state are taken in turn.

The inverse for some consecutive rows of a chunk is a block of the chunk's own. So a snapshot may
fall anywhere: the rows up to it and those after it are two turns with the same matrices.

Mamba-2 has `U = strength * V`, and so no inverse.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.choices import Candidate
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import ROW, SEQUENCE, pointer_in
from tokenmill.backends.recurrent_shape import Shape

_ROWS_SEARCHED = tl.constexpr(1024)
_STEEPEST_DECAY = tl.constexpr(-40.0)
"""As good as any steeper, whose running sum would leave too few bits for the rows after it."""


def recur_in_chunks(
    device: Device, tile: Candidate, shape: Shape, least_rows: int, *tensors: Tensor
) -> None:
    """Fills the results of the sequences that have `least_rows`, which are at least 16."""
    results, *inputs = tensors
    num_rows, chunk = len(results), min(tile.rows, 1 << least_rows.bit_length() - 1)
    solved = device.empty(
        num_rows, shape.value_heads, 1 + shape.is_delta, chunk, dtype=torch.float32
    )
    settings = {
        "SHAPE": shape,
        "CHUNK": chunk,
        "BLOCK_KEYS": max(16, triton.next_power_of_2(shape.key_dim)),
        "num_warps": tile.num_warps,
    }
    grid = (shape.value_heads, -(-num_rows // chunk), 2)
    device.launch(_solve_chunks, grid, solved, *inputs, num_rows, least_rows, **settings)
    device.launch(
        _recur_in_chunks,
        (-(-shape.value_dim // tile.outputs), shape.value_heads, num_rows // least_rows),
        *(results, solved, *inputs, least_rows),
        BLOCK_VALUES=tile.outputs,
        num_stages=tile.num_stages,
        **settings,
    )


@triton.jit
def _owner_of(
    row: tl.tensor, rows: tl.tensor, sequences: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first row, the number of rows and the slot of a row's sequence. Padding has no rows."""
    sequence = tl.load(rows + row * ROW.words + ROW.sequence)
    record = sequences + tl.maximum(sequence, 0) * SEQUENCE.words
    num_rows = tl.where(sequence < 0, 0, tl.load(record + SEQUENCE.num_rows))
    return tl.load(record + SEQUENCE.first_row), num_rows, tl.load(record + SEQUENCE.state_read)


@triton.jit
def _read_chunk(
    mixed: tl.tensor,
    gates: tl.tensor,
    own: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Queries, keys, the log of the decay so far, and strengths. Only `live` rows count."""
    dims = tl.arange(0, BLOCK_KEYS)[None, :]
    cells = mixed + own[:, None] * SHAPE.channels + head // SHAPE.group * SHAPE.key_dim + dims
    inside = live[:, None] & (dims < SHAPE.key_dim)
    gates += 2 * (own * SHAPE.value_heads + head)
    decays = tl.load(gates, live, 0.0)
    decays = tl.cumsum(tl.where(decays < _STEEPEST_DECAY, _STEEPEST_DECAY, decays))
    queries, keys = tl.load(cells, inside, 0.0), tl.load(cells + SHAPE.keys, inside, 0.0)
    return queries, keys, decays, tl.load(gates + 1, live, 0.0)


@triton.jit
def _solved_for(
    solved: tl.tensor, row: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    return solved + (row * SHAPE.value_heads + head) * (2 * CHUNK if SHAPE.is_delta else CHUNK)


@triton.jit(do_not_specialize=["step_rows", "least_rows"])
def _solve_chunks(
    solved: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    state_cell: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    step_rows: tl.tensor,
    least_rows: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Gives each row its part of `tril(Q K^T * D)`, and of the inverse.

    Of the chunks that begin in `CHUNK` rows of the step, there is at most one for the sequence at
    each end of those rows.
    """
    head, window, is_second = tl.program_id(0), tl.program_id(1) * CHUNK, tl.program_id(2)
    at_end = tl.minimum(window + is_second * (CHUNK - 1), step_rows - 1)
    first_row, num_rows, _ = _owner_of(at_end, rows, sequences)
    if (num_rows < least_rows) | ((first_row > window).to(tl.int32) != is_second):
        return
    nths = tl.arange(0, CHUNK)
    own = first_row + (window - first_row + CHUNK - 1) // CHUNK * CHUNK + nths
    live = own < first_row + num_rows
    queries, keys, decays, strengths = _read_chunk(mixed, gates, own, live, head, SHAPE, BLOCK_KEYS)
    later, earlier = nths[:, None], nths[None, :]
    between = tl.exp(decays[:, None] - decays[None, :])
    scores = tl.where(earlier <= later, tl.dot(queries, tl.trans(keys)) * between, 0.0)
    cells = _solved_for(solved, own[:, None], head, SHAPE, CHUNK) + earlier
    tl.store(cells, scores, live[:, None])
    if SHAPE.is_delta:
        lower = tl.dot(keys, tl.trans(keys)) * between * strengths[:, None]
        # A row that is not finite spoils itself and later rows anyway. It must not spoil a
        # snapshot before it, which other requests may read.
        lower = tl.where((earlier < later) & (tl.abs(lower) < 2), lower, 0.0)
        # From the inverses of blocks on the diagonal to those of blocks twice as large.
        inverse = (earlier == later).to(tl.float32) - tl.where(earlier ^ later == 1, lower, 0.0)
        for level in tl.static_range(1, CHUNK.bit_length() - 1):
            corners = tl.where((earlier ^ later) >> level == 1, lower, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corners), inverse)
        tl.store(cells + CHUNK, inverse, live[:, None])


@triton.jit
def _after_next_snapshot(rows: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    stop = end
    for first in range(start, end, _ROWS_SEARCHED):
        own = first + tl.arange(0, _ROWS_SEARCHED)
        slots = tl.load(rows + own * ROW.words + ROW.state_write, own < end, -1)
        stop = tl.minimum(stop, tl.min(tl.where(slots >= 0, own + 1, end)))
    return stop


@triton.jit(do_not_specialize=["least_rows"])
def _recur_in_chunks(
    results: tl.tensor,
    solved: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    state_cell: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    least_rows: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """A program holds some values of one head's matrix, for the long sequence that begins in
    `least_rows` rows of the step. That sequence has the last of them."""
    head, window = tl.program_id(1), tl.program_id(2) * least_rows
    first_row, num_rows, read = _owner_of(window + least_rows - 1, rows, sequences)
    if (num_rows < least_rows) | (first_row < window):
        return
    dims, nths = tl.arange(0, BLOCK_KEYS)[None, :], tl.arange(0, CHUNK)
    values = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[:, None]
    is_value = values < SHAPE.value_dim
    values += head * SHAPE.value_dim
    cells = pointer_in(state_cell, mixed) + values * SHAPE.key_dim + dims
    inside = is_value & (dims < SHAPE.key_dim)
    matrix = tl.load(cells + read.to(tl.int64) * SHAPE.slot_size, inside & (read >= 0), 0.0)
    # Every thread has its part before any overwrites the slot.
    tl.debug_barrier()
    start, end = first_row, first_row + num_rows
    while start < end:
        stop = _after_next_snapshot(rows, start, end)
        for first in range(start - (start - first_row) % CHUNK, stop, CHUNK):
            own = first + nths
            live = (own >= start) & (own < stop)
            queries, keys, decays, strengths = _read_chunk(
                mixed, gates, own, live, head, SHAPE, BLOCK_KEYS
            )
            # From here on, a row of the step is a column.
            wanted, decayed = is_value & live[None, :], tl.exp(decays)[None, :]
            given = tl.load(
                mixed + own[None, :] * SHAPE.channels + 2 * SHAPE.keys + values, wanted, 0.0
            )
            parts = _solved_for(solved, own[None, :], head, SHAPE, CHUNK) + nths[:, None]
            if SHAPE.is_delta:
                errors = (given - tl.dot(matrix, tl.trans(keys)) * decayed) * strengths[None, :]
                updates = tl.dot(errors, tl.load(parts + CHUNK, live[None, :], 0.0))
            else:
                updates = given * strengths[None, :]
            result = tl.dot(matrix, tl.trans(queries)) * decayed
            result = tl.dot(updates, tl.load(parts, live[None, :], 0.0), result)
            tl.store(results + own[None, :] * SHAPE.values + values, result, wanted)
            last = tl.min(decays)
            matrix = tl.dot(updates * tl.exp(last - decays)[None, :], keys, matrix * tl.exp(last))
        write = tl.load(rows + (stop - 1) * ROW.words + ROW.state_write)
        tl.store(cells + write.to(tl.int64) * SHAPE.slot_size, matrix, inside & (write >= 0))
        start = stop
