"""Attention within the sequences of one step, with no cache.

Tiles of queries and of keys start at their sequence's start, so no other sequence changes a bit.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import LOG2_E, SEQUENCE
from tokenmill.backends.cuda.kernels.rotary import prepare_heads
from tokenmill.backends.cuda.kernels.softmax import nothing_seen
from tokenmill.backends.specs import AttentionSpec

_TILE = tl.constexpr(64)
_MAX_SEQUENCES = tl.constexpr(256)
_UNLIMITED = 1 << 30


def attend_packed(device: Device, spec: AttentionSpec, qkv: Tensor, sequences: Tensor) -> Tensor:
    """`sequences` is a table of `SEQUENCE`, in which padding has no rows."""
    assert len(sequences) <= _MAX_SEQUENCES.value
    num_tiles = len(qkv) // _TILE.value + len(sequences)
    block_dim = max(16, triton.next_power_of_2(spec.head_dim))
    shape = {
        "NUM_HEADS": spec.num_heads,
        "NUM_KV_HEADS": spec.num_kv_heads,
        "HEAD_DIM": spec.head_dim,
        "BLOCK_DIM": block_dim,
        "num_warps": 8 if block_dim > 64 else 4,
    }
    turned, rotary, norms = qkv, spec.rotary, (spec.query_norm, spec.key_norm)
    if rotary or any(norms):
        turned = device.empty(*qkv.shape)
        device.launch(
            _turn,
            (num_tiles, spec.num_heads + spec.num_kv_heads),
            *(turned, qkv, sequences, len(sequences), rotary and rotary.cos, rotary and rotary.sin),
            *(norm and norm.weight for norm in norms),
            QUERY_EPS=float(spec.query_norm.eps if spec.query_norm else 0),
            KEY_EPS=float(spec.key_norm.eps if spec.key_norm else 0),
            PAIRS=rotary.cos.shape[1] if rotary else 0,
            **shape,
        )
    out, bias = device.empty(len(qkv), spec.num_heads * spec.head_dim), spec.distance_bias
    reach = spec.window - 1 if spec.window else _UNLIMITED
    device.launch(
        _attend_packed,
        (num_tiles, spec.num_heads),
        *(out, turned, qkv, sequences, len(sequences), bias),
        BEFORE=reach,
        AFTER=reach if spec.is_bidirectional else 0,
        MAX_DISTANCE=0 if bias is None else bias.shape[1] // 2,
        SCALE=float(spec.scale),
        num_stages=2,
        **shape,
    )
    return out


@triton.jit
def _own_tile(
    sequences: tl.tensor, num_sequences: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence's first row and length, and the tile's start within it, which may be past it.

    Sequence `s` has the programs from `first_row // tile + s` on, which are always enough.
    """
    nths = tl.arange(0, _MAX_SEQUENCES)
    records = sequences + nths * SEQUENCE.words
    lengths = tl.load(records + SEQUENCE.num_rows, nths < num_sequences, 0)
    firsts = tl.load(records + SEQUENCE.first_row, lengths > 0, 0) // _TILE + nths
    nth = tl.max(tl.where((lengths > 0) & (firsts <= tl.program_id(0)), nths, 0))
    first_row = tl.load(sequences + nth * SEQUENCE.words + SEQUENCE.first_row)
    length = tl.load(sequences + nth * SEQUENCE.words + SEQUENCE.num_rows)
    return first_row.to(tl.int64), length, (tl.program_id(0) - first_row // _TILE - nth) * _TILE


@triton.jit(do_not_specialize=["num_sequences"], do_not_specialize_on_alignment=["sequences"])
def _turn(
    out: tl.tensor,
    qkv: tl.tensor,
    sequences: tl.tensor,
    num_sequences: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    QUERY_EPS: tl.constexpr,
    KEY_EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program normalizes and rotates one head of a tile's queries or keys."""
    first_row, length, start = _own_tile(sequences, num_sequences)
    if start >= length:
        return
    head, dims = tl.program_id(1), tl.arange(0, BLOCK_DIM)[None, :]
    places = start + tl.arange(0, _TILE)[:, None]
    wanted = (places < length) & (dims < HEAD_DIM)
    heads = ((first_row + places) * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_DIM
    cos, sin = 1.0, 0.0
    if PAIRS > 0:
        angles, turns = places * PAIRS + dims % PAIRS, wanted & (dims < 2 * PAIRS)
        cos, sin = tl.load(cos_table + angles, turns, 1.0), tl.load(sin_table + angles, turns, 0.0)
    source = qkv + heads
    if head < NUM_HEADS:
        x = prepare_heads(source, dims, wanted, cos, sin, query_gain, QUERY_EPS, PAIRS, HEAD_DIM)
    else:
        x = prepare_heads(source, dims, wanted, cos, sin, key_gain, KEY_EPS, PAIRS, HEAD_DIM)
    tl.store(out + heads + dims, x, wanted)


@triton.jit(do_not_specialize=["num_sequences"], do_not_specialize_on_alignment=["sequences"])
def _attend_packed(
    out: tl.tensor,
    turned: tl.tensor,
    qkv: tl.tensor,
    sequences: tl.tensor,
    num_sequences: tl.tensor,
    bias: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    SCALE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program takes one head of a tile of queries. Values are read from `qkv`."""
    STRIDE: tl.constexpr = (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM
    first_row, length, start = _own_tile(sequences, num_sequences)
    if start >= length:
        return
    head, dims = tl.program_id(1), tl.arange(0, BLOCK_DIM)[None, :]
    places = start + tl.arange(0, _TILE)[:, None]
    wanted = (places < length) & (dims < HEAD_DIM)
    query = tl.load(turned + (first_row + places) * STRIDE + head * HEAD_DIM + dims, wanted, 0.0)
    key_column = (NUM_HEADS + head // (NUM_HEADS // NUM_KV_HEADS)) * HEAD_DIM

    peak, mass, total = nothing_seen(_TILE, BLOCK_DIM)
    first_key = tl.maximum(start - BEFORE, 0) // _TILE * _TILE
    for first in range(first_key, tl.minimum(start + _TILE + AFTER, length), _TILE):
        seen = first + tl.arange(0, _TILE)
        readable = (seen[:, None] < length) & (dims < HEAD_DIM)
        cells = (first_row + seen[:, None]) * STRIDE + key_column + dims
        scores = tl.dot(query, tl.trans(tl.load(turned + cells, readable, 0.0))) * SCALE
        distances = places - seen[None, :]
        is_seen = (seen[None, :] < length) & (distances <= BEFORE) & (distances >= -AFTER)
        if bias is not None:
            middle = bias + head * (2 * MAX_DISTANCE + 1) + MAX_DISTANCE
            scores += tl.load(middle + distances, is_seen & (places < length), 0.0)
        scores = tl.where(is_seen, scores * LOG2_E, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(qkv + cells + NUM_KV_HEADS * HEAD_DIM, readable, 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * kept[:, None])
        peak, mass = new_peak, mass * kept + tl.sum(weights, axis=1)
    cells = ((first_row + places) * NUM_HEADS + head) * HEAD_DIM + dims
    tl.store(out + cells, total / mass[:, None], wanted)
