"""Attention layers, and the two pools of pages that they cache in."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import CacheType, Kind
from tokenmill.backends.cpu.paths import KernelPath
from tokenmill.backends.cpu.pools import Pool
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Tape, Value
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import PAGE_SIZE

_MIN_VALUE_WIDTH = 4 * abi.MAX_LANES
_INT8_SCALE_BYTES = 2 * 4


@dataclass(frozen=True, slots=True)
class PagedAttention:
    address: int
    num_inputs: int

    @property
    def fields(self) -> abi.Attention:
        return abi.Attention.from_address(self.address)

    def __call__(self, qkv: Any, tape: Tape) -> Any:
        result = Value(tape, self.fields.num_heads * self.fields.value_dim)
        return tape.record(Kind.ATTEND, self.address, self.fill_cache(qkv, tape), result)

    def fill_cache(self, qkv: Any, tape: Tape) -> Value:
        """Gives the queries."""
        layer = self.fields
        qkv.check_width(layer.num_heads * layer.head_dim if layer.shares_cache else self.num_inputs)
        queries = Value(tape, layer.num_heads * layer.key_width)
        return tape.record(Kind.CACHE, self.address, qkv, queries)


class AttentionLayers:
    def __init__(self, runtime: Runtime, path: KernelPath) -> None:
        self._runtime = runtime
        self._path = path
        self.pages, self.window_pages = Pool(), Pool()
        self._keep_table = cache(runtime.keep_floats)

    def add(self, spec: AttentionSpec, shared: PagedAttention | None) -> PagedAttention:
        runtime, rotary = self._runtime, spec.rotary
        cache_type = CacheType(shared.fields.cache_type) if shared else self._cache_type(spec)
        is_int8 = cache_type == CacheType.INT8
        key_width = abi.round_up(spec.head_dim, abi.MAX_LANES if is_int8 or spec.latent_dim else 2)
        value_width = max(abi.round_up(spec.value_dim, abi.MAX_LANES), _MIN_VALUE_WIDTH)
        numbers = key_width + (0 if spec.latent_dim else value_width)
        fields = abi.Attention(
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            window=spec.window or 0,
            num_rotary_pairs=rotary.cos.shape[1] if rotary else 0,
            cache_type=cache_type,
            value_dim=spec.value_dim,
            key_width=key_width,
            value_width=value_width,
            head_bytes=PAGE_SIZE * (numbers + _INT8_SCALE_BYTES if is_int8 else 2 * numbers),
            is_bidirectional=spec.is_bidirectional,
            shares_cache=shared is not None,
            skips_first=spec.skips_first,
            scale=spec.scale,
            soft_cap=spec.soft_cap or 0.0,
            cos=rotary and self._keep_table(rotary.cos),
            sin=rotary and self._keep_table(rotary.sin),
            query_scales=self._keep_table(spec.query_scales),
            sinks=runtime.keep_floats(spec.sinks),
            rotary_axes=rotary and runtime.keep_numbers(rotary.axes, torch.int32),
            query_norm=spec.query_norm and runtime.keep_norm(spec.query_norm),
            key_norm=spec.key_norm and runtime.keep_norm(spec.key_norm),
            value_norm=spec.value_norm and runtime.keep_norm(spec.value_norm),
        )
        layer = PagedAttention(runtime.keep(fields), spec.num_inputs)
        pool = self.window_pages if spec.window else self.pages
        if shared:
            if _cache_shape(fields) != _cache_shape(shared.fields):
                raise ValueError("Layers that share a cache must have the same heads and window.")
            pool.share(layer.fields.pool, shared.fields.pool)
        else:
            pool.add(layer.fields.pool, spec.num_kv_heads * fields.head_bytes)
        return layer

    def open(self, num_pages: int, num_window_pages: int) -> None:
        self._keep_table.cache_clear()
        self.pages.open(self._runtime, num_pages)
        self.window_pages.open(self._runtime, num_window_pages)

    def _cache_type(self, spec: AttentionSpec) -> CacheType:
        if spec.latent_dim:
            return CacheType.LATENT
        if spec.kv_cache_dtype == torch.int8:
            return CacheType.INT8
        is_bf16 = self._path.has_bf16 and spec.kv_cache_dtype == torch.bfloat16
        return CacheType.BF16 if is_bf16 else CacheType.FP16


def _cache_shape(layer: abi.Attention) -> tuple[int, int, int]:
    return layer.num_kv_heads, layer.head_dim, layer.window
