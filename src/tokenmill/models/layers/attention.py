"""Grouped-query attention over the paged cache, and which layers have a window."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import AttentionSpec, NormWeights
from tokenmill.models.config import Config, FamilyConfig, UnsupportedError, positive
from tokenmill.models.layers.norm import NormKind
from tokenmill.models.layers.rotary import Rope
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import widen
from tokenmill.models.loading.sizes import LayerCache, Slice
from tokenmill.models.protocol import KVCacheSpec

FULL, SLIDING = "full_attention", "sliding_attention"


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


def read_heads(config: FamilyConfig, overrides: Config | None = None) -> Heads:
    """`overrides` are one layer's own values."""
    num_heads, own = config.size("num_attention_heads"), overrides or {}
    sizes = {
        "num_key_value_heads": config.size("num_key_value_heads", num_heads),
        "head_dim": config.size("head_dim", config.size("hidden_size") // num_heads),
    }
    if unread := own.keys() - sizes.keys():
        raise UnsupportedError(f"its per_layer_config sets {', '.join(sorted(unread))}")
    num_kv_heads, head_dim = (positive(key, own.get(key, size)) for key, size in sizes.items())
    if num_heads % num_kv_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    return Heads(num_heads, num_kv_heads, head_dim)


def read_layer_types(
    config: FamilyConfig, is_full: Callable[[int], bool], other: str = SLIDING
) -> list[str]:
    """`is_full` is the family's rule for a config that lists none. The rest are of type `other`."""
    count = config.size("num_hidden_layers")
    has_window = config["sliding_window"] is not None and config.get("use_sliding_window", True)
    other = FULL if other == SLIDING and not has_window else other
    implied = [other if other == FULL or not is_full(index) else FULL for index in range(count)]
    listed: list[str] = config.written.get("layer_types") or implied
    is_unread = listed != implied and "layer_types" not in config.defaults
    if is_unread or set(listed) - {FULL, other} or not set(listed) & {FULL, SLIDING}:
        raise UnsupportedError(f"its layer_types hold {', '.join(sorted(set(listed)))}")
    if len(listed) != count:
        raise ValueError(f"layer_types lists {len(listed)} of {count} layers")
    return listed


def ends_period(index: int, period: int | None) -> bool:
    return bool(period and (index + 1) % period == 0)


class Attention:
    """A rank holds whole heads. A family changes the class's values or its methods."""

    qkv_names: ClassVar[Sequence[str]] = ("q_proj", "k_proj", "v_proj")
    """One name means that the three are stacked."""
    out_name: ClassVar[str] = "o_proj"
    head_norm: ClassVar[NormKind | None] = None
    """The norm of each query and key, before they turn."""
    always_qkv_bias: ClassVar[bool] = False
    always_out_bias: ClassVar[bool] = False
    never_out_bias: ClassVar[bool] = False
    can_drop_rows = True

    def __init__(
        self,
        build: Builder,
        layer_type: str,
        rope: Rope | None,
        *,
        scale: float | None = None,
        heads: Heads | None = None,
        shared: "Attention | None" = None,
    ) -> None:
        """With `shared`, the layer makes no keys and values, and reads that layer's."""
        config = build.config
        self.heads = num_heads, num_kv_heads, head_dim = heads or read_heads(config)
        self.own_heads, self.own_kv_heads = build.split_heads(num_heads, num_kv_heads)
        self.window = config.size("sliding_window") if layer_type == SLIDING else None
        self.scale = head_dim**-0.5 if scale is None else scale
        self.rope, self.has_keys = rope, shared is None
        self.has_qkv_bias = self.always_qkv_bias or bool(config["attention_bias"])

        queries = num_heads * head_dim, widen(self.own_heads, head_dim)
        keys = num_kv_heads * head_dim, widen(self.own_kv_heads, head_dim)
        self.project(build, build.rows(self.qkv_names, queries, keys, keys))
        spec, backend = self.spec(build), build.backend
        make = backend.attention if build.keeps_cache else backend.packed_attention
        self.attend: Callable[[Tensor, Step], Tensor] = (
            backend.attention(spec, shared.attend) if shared else make(spec)
        )
        has_bias = self.always_out_bias or (config["attention_bias"] and not self.never_out_bias)
        out = build.columns(self.out_name, *queries)
        self.out = build.linear(out, bool(has_bias) and build.shard.is_first)
        self._state_sizes(build)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """From `[rows, hidden_size]` to `[rows, own heads * head_dim]`, which `out` takes."""
        return self.attend(self.qkv(x, step), step)

    def project(self, build: Builder, qkv: list[Slice]) -> None:
        """Makes the layer that gives queries, keys and values side by side."""
        if self.rope and (order := self.rope.head_order(self.heads.head_dim)):
            qkv = [*(_reordered(each, order) for each in qkv[:2]), qkv[2]]
        self.qkv = build.linear(qkv if self.has_keys else qkv[:1], self.has_qkv_bias)

    def spec(self, build: Builder) -> AttentionSpec:
        rope = self.rope
        return AttentionSpec(
            num_heads=len(self.own_heads),
            num_kv_heads=len(self.own_kv_heads),
            head_dim=self.heads.head_dim,
            scale=self.scale,
            rotary=build.by_position(Rope.tables, rope) if rope else None,
            window=self.window,
            soft_cap=build.config["attn_logit_softcapping"],
            query_norm=self._head_norm(build, "q_norm"),
            key_norm=self._head_norm(build, "k_norm") if self.has_keys else None,
            skips_first=build.is_draft_head,
            kv_cache_dtype=build.kv_cache_dtype,
            query_scales=build.by_position(Rope.query_scales, rope) if rope else None,
        )

    def _head_norm(self, build: Builder, module: str) -> NormWeights | None:
        if self.head_norm is None:
            return None
        stored = self.head_norm.weights(build, module, self.heads.head_dim)
        order = self.rope and self.rope.head_order(self.heads.head_dim)
        return replace(stored, weight=stored.weight[order]) if order else stored

    def _state_sizes(self, build: Builder) -> None:
        sizes, head_dim = build.sizes, self.heads.head_dim
        vectors = 2 * len(self.own_kv_heads) * self.has_keys
        spec = KVCacheSpec.SLIDING_WINDOW if self.window else KVCacheSpec.FULL_ATTENTION
        cost = 2 * len(self.own_heads) * head_dim
        sizes.caches.append(
            LayerCache(spec, vectors * head_dim, vectors, self.window, attention_cost=cost)
        )
        if rope := self.rope:
            sizes.reaches.append(rope.reach)
            sizes.short_context = sizes.short_context or rope.short_context


class EncoderAttention(Attention):
    def spec(self, build: Builder) -> AttentionSpec:
        return replace(super().spec(build), is_bidirectional=True)


def _reordered(part: Slice, order: Sequence[int]) -> Slice:
    starts = range(0, len(part.rows), len(order))
    return replace(part, rows=[part.rows[start + each] for start in starts for each in order])
