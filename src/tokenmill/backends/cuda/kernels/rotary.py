"""One kernel between the projection and attention: head norms, rotation, and the cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.common import (
    PAGE_SIZE,
    ROW,
    as_floats,
    cache_in,
    inverse_rms,
    page_start,
    pointer_in,
)
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.specs import AttentionSpec


def rotate_and_cache(
    device: Device,
    spec: AttentionSpec,
    cache_cell: Tensor,
    qkv: Tensor,
    step: Step,
    is_writer: bool,
) -> Tensor:
    """Gives the queries. The tensors of `spec` are on the device."""
    if spec.latent_dim:
        norm, rotary = spec.value_norm, spec.rotary
        assert norm and rotary
        device.launch(
            _cache_latent,
            (len(qkv),),
            *(cache_cell, qkv, step.rows, rotary.cos, rotary.sin, norm.weight),
            EPS=float(norm.eps),
            **latent_shape(spec),
        )
        return qkv  # Attention turns the few numbers of a query that need it, which saves a copy.
    queries = device.empty(len(qkv), spec.num_heads * spec.head_dim)
    group = spec.num_heads // spec.num_kv_heads
    block_group, block_dim = map(triton.next_power_of_2, (group, spec.head_dim))
    rotary, norms = spec.rotary, (spec.query_norm, spec.key_norm, spec.value_norm)
    query_eps, key_eps, value_eps = (float(norm.eps) if norm else 0.0 for norm in norms)
    device.launch(
        _rotate_and_cache,
        (len(qkv), spec.num_kv_heads),
        *(queries, cache_cell, qkv, step.rows),
        *((rotary.cos, rotary.sin, rotary.axes) if rotary else (None, None, None)),
        *(norm.weight if norm else None for norm in norms),
        spec.query_scales,
        QUERY_EPS=query_eps,
        KEY_EPS=key_eps,
        VALUE_EPS=value_eps,
        IS_WRITER=is_writer,
        IS_INT8=spec.kv_cache_dtype == torch.int8,
        HAS_WINDOW=bool(spec.window),
        PAIRS=rotary.cos.shape[1] if rotary else 0,
        NUM_KV_HEADS=spec.num_kv_heads,
        GROUP=group,
        HEAD_DIM=spec.head_dim,
        BLOCK_GROUP=block_group,
        BLOCK_DIM=block_dim,
        num_warps=min(8, max(1, block_group * block_dim // 512)),
    )
    return queries


def latent_shape(spec: AttentionSpec) -> dict[str, int]:
    turned = spec.head_dim - spec.latent_dim
    return {
        "NUM_HEADS": spec.num_heads,
        "LATENT": spec.latent_dim,
        "PAIRS": turned // 2,
        "BLOCK_TURNED": max(16, triton.next_power_of_2(turned)),
    }


@triton.jit
def _cache_latent(
    cache_cell: tl.tensor,
    qk: tl.tensor,
    rows: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    EPS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_TURNED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(rows + row * ROW.words + ROW.slot).to(tl.int64)
    if slot < 0:
        return
    position = tl.load(rows + row * ROW.words + ROW.position)
    key = qk + (row * (NUM_HEADS + 1) + NUM_HEADS) * (2 * PAIRS + LATENT)
    cached = pointer_in(cache_cell, qk) + slot * (2 * PAIRS + LATENT)
    few, dims = tl.arange(0, BLOCK_TURNED)[None, :], tl.arange(0, LATENT)[None, :]
    is_turned = few < 2 * PAIRS
    tl.store(cached + few, turn(key, position, is_turned, cos, sin, PAIRS, BLOCK_TURNED), is_turned)
    latent = prepare_heads(key + 2 * PAIRS, dims, dims < LATENT, 1.0, 0.0, gain, EPS, 0, LATENT)
    tl.store(cached + 2 * PAIRS + dims, latent)


@triton.jit
def turn(
    heads: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The first `2 * PAIRS` numbers of each head, and then zeros."""
    dims = tl.arange(0, BLOCK)[None, :]
    angles, wanted = positions * PAIRS + dims % PAIRS, wanted & (dims < 2 * PAIRS)
    cos, sin = tl.load(cos_table + angles, wanted, 0.0), tl.load(sin_table + angles, wanted, 0.0)
    return prepare_heads(heads, dims, wanted, cos, sin, None, 0.0, PAIRS, 2 * PAIRS)


@triton.jit
def _rotate_and_cache(
    queries: tl.tensor,
    cache_cell: tl.tensor,
    qkv: tl.tensor,
    rows: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    axes: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    value_gain: tl.tensor,
    query_scales: tl.tensor,
    QUERY_EPS: tl.constexpr,
    KEY_EPS: tl.constexpr,
    VALUE_EPS: tl.constexpr,
    IS_WRITER: tl.constexpr,
    IS_INT8: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    PAIRS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program takes one row's key and value for one head, and the queries that share them."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    record = rows + row * ROW.words
    slot = tl.load(record + (ROW.window_slot if HAS_WINDOW else ROW.slot))
    position = tl.load(record + ROW.position).to(tl.int64)
    cache = cache_in(cache_cell, queries, IS_INT8)
    if slot < 0:
        return
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = dims < HEAD_DIM
    cos, sin = 1.0, 0.0
    if PAIRS > 0:
        angles = position * PAIRS + dims % PAIRS
        if axes is not None:
            angles += tl.load(record + ROW.rotary_shifts + tl.load(axes + dims % PAIRS)) * PAIRS
        cos = tl.load(cos_table + angles, dims < 2 * PAIRS, 1.0)
        sin = tl.load(sin_table + angles, dims < 2 * PAIRS, 0.0)

    members = tl.arange(0, BLOCK_GROUP)[:, None]
    wanted = (members < GROUP) & inside
    heads = (kv_head * GROUP + members) * HEAD_DIM
    first_query = qkv + row * ((GROUP + (2 if IS_WRITER else 0)) * NUM_KV_HEADS * HEAD_DIM)
    query = prepare_heads(
        first_query + heads, dims, wanted, cos, sin, query_gain, QUERY_EPS, PAIRS, HEAD_DIM
    )
    if query_scales is not None:
        query *= tl.load(query_scales + position)
    if IS_WRITER:
        first_key = first_query + (GROUP * NUM_KV_HEADS + kv_head) * HEAD_DIM
        first_value = first_key + NUM_KV_HEADS * HEAD_DIM
        key = prepare_heads(first_key, dims, inside, cos, sin, key_gain, KEY_EPS, PAIRS, HEAD_DIM)
        value = prepare_heads(
            first_value, dims, inside, cos, sin, value_gain, VALUE_EPS, 0, HEAD_DIM
        )
        page = cache + page_start(slot // PAGE_SIZE, kv_head, NUM_KV_HEADS, HEAD_DIM, IS_INT8)
        _keep(page, slot % PAGE_SIZE, key, dims, HEAD_DIM, IS_INT8)
        _keep(page, PAGE_SIZE + slot % PAGE_SIZE, value, dims, HEAD_DIM, IS_INT8)
    tl.store(queries + row * (GROUP * NUM_KV_HEADS * HEAD_DIM) + heads + dims, query, wanted)


@triton.jit
def _keep(
    page: tl.tensor,
    nth: tl.tensor,
    x: tl.tensor,
    dims: tl.tensor,
    HEAD_DIM: tl.constexpr,
    IS_INT8: tl.constexpr,
) -> None:
    if IS_INT8:
        # Unlike a maximum, a sum passes a NaN on.
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / 127 + tl.sum(x * 0)
        tl.store(as_floats(page + 2 * PAGE_SIZE * HEAD_DIM) + nth, scale)
        x = (x / scale + 128.5).to(tl.uint8)
    tl.store(page + nth * HEAD_DIM + dims, x, dims < HEAD_DIM)


@triton.jit
def prepare_heads(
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
