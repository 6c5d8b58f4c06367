# mypy: disable-error-code="import-untyped, untyped-decorator"
"""One kernel between the projection and attention: head norms, rotation, and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import (
    PAGE_SIZE,
    ROW,
    inverse_rms,
    page_start,
    pointer_in,
)
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import AttentionSpec


def rotate_and_cache(
    device: Device, spec: AttentionSpec, cache_cell: Tensor, qkv: Tensor, step: Step
) -> Tensor:
    """Gives the queries. The tensors of `spec` are on the device."""
    queries = device.empty(len(qkv), spec.num_heads * spec.head_dim)
    group = spec.num_heads // spec.num_kv_heads
    block_group, block_dim = map(triton.next_power_of_2, (group, spec.head_dim))
    rotary, query_norm, key_norm = spec.rotary, spec.query_norm, spec.key_norm
    device.launch(
        _rotate_and_cache,
        (len(qkv), spec.num_kv_heads),
        *(queries, cache_cell, qkv, step.rows),
        *((rotary.cos, rotary.sin) if rotary else (None, None)),
        *(norm.weight if norm else None for norm in (query_norm, key_norm)),
        QUERY_EPS=float(query_norm.eps) if query_norm else 0.0,
        KEY_EPS=float(key_norm.eps) if key_norm else 0.0,
        PAIRS=rotary.cos.shape[1] if rotary else 0,
        NUM_KV_HEADS=spec.num_kv_heads,
        GROUP=group,
        HEAD_DIM=spec.head_dim,
        BLOCK_GROUP=block_group,
        BLOCK_DIM=block_dim,
        num_warps=min(8, max(1, block_group * block_dim // 512)),
    )
    return queries


@triton.jit
def _rotate_and_cache(
    queries: tl.tensor,
    cache_cell: tl.tensor,
    qkv: tl.tensor,
    rows: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    QUERY_EPS: tl.constexpr,
    KEY_EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program takes one row's key and value for one head, and the queries that share them."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(rows + row * ROW.words + ROW.slot)
    position = tl.load(rows + row * ROW.words + ROW.position).to(tl.int64)
    cache = pointer_in(cache_cell, queries)
    if slot < 0:
        return
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = dims < HEAD_DIM
    cos, sin = 1.0, 0.0
    if PAIRS > 0:
        angles = position * PAIRS + dims % PAIRS
        cos = tl.load(cos_table + angles, dims < 2 * PAIRS, 1.0)
        sin = tl.load(sin_table + angles, dims < 2 * PAIRS, 0.0)

    members = tl.arange(0, BLOCK_GROUP)[:, None]
    wanted = (members < GROUP) & inside
    heads = (kv_head * GROUP + members) * HEAD_DIM
    first_query = qkv + row * ((GROUP + 2) * NUM_KV_HEADS * HEAD_DIM)
    first_key = first_query + (GROUP * NUM_KV_HEADS + kv_head) * HEAD_DIM
    query = _prepare(
        first_query + heads, dims, wanted, cos, sin, query_gain, QUERY_EPS, PAIRS, HEAD_DIM
    )
    key = _prepare(first_key, dims, inside, cos, sin, key_gain, KEY_EPS, PAIRS, HEAD_DIM)
    value = tl.load(first_key + NUM_KV_HEADS * HEAD_DIM + dims, inside)

    tl.store(queries + row * (GROUP * NUM_KV_HEADS * HEAD_DIM) + heads + dims, query, wanted)
    page = cache + page_start(slot // PAGE_SIZE, kv_head, NUM_KV_HEADS, HEAD_DIM)
    cached_key = page + slot % PAGE_SIZE * HEAD_DIM + dims
    tl.store(cached_key, key, inside)
    tl.store(cached_key + PAGE_SIZE * HEAD_DIM, value, inside)


@triton.jit
def _prepare(
    heads: tl.tensor,
    dims: tl.tensor,
    wanted: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + dims, wanted, 0.0).to(tl.float32)
    if gain is not None:
        shrink = inverse_rms(x, HEAD_DIM, EPS)
        x = x * shrink * tl.load(gain + dims, dims < HEAD_DIM, 0.0)
    if PAIRS > 0:
        rotated = dims < 2 * PAIRS
        partners = (dims + PAIRS) % (2 * PAIRS)
        partner = tl.load(heads + partners, wanted & rotated, 0.0).to(tl.float32)
        if gain is not None:
            partner = partner * shrink * tl.load(gain + partners, rotated, 0.0)
        x = x * cos + tl.where(dims < PAIRS, -partner, partner) * sin
    return x
