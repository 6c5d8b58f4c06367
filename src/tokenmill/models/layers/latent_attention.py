"""Multi-head latent attention, over a cache of the latents themselves."""

from functools import cache

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import AttentionSpec, NormWeights
from tokenmill.models.config import UnsupportedError
from tokenmill.models.layers.rotary import Rope
from tokenmill.models.loading.builder import Builder, Projection
from tokenmill.models.loading.shard import widen
from tokenmill.models.loading.sizes import LayerCache, Slice
from tokenmill.models.protocol import KVCacheSpec
from tokenmill.weights.weight import AnyWeight, Weight

_EPS = 1e-6
"""Of the norms of both latents, whatever the config gives the others."""


class LatentAttention:
    """A head's key is `K @ latent` beside a turned part that all share, and its value `V @ latent`.

    Neither is ever made: queries are multiplied by K first, and results by V last. So all heads
    read one cached vector. A rank holds some of the heads, and the whole cache.
    """

    can_drop_rows = True

    def __init__(self, build: Builder, rope: Rope) -> None:
        config, backend = build.config, build.backend
        keys = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"
        num_heads, rank, key_dim, value_dim = map(config.size, keys)
        if rank not in (64, 128, 256, 512) or value_dim % 32:
            raise UnsupportedError(f"its kv_lora_rank is {rank} and its v_head_dim {value_dim}")
        own, turned = build.split(num_heads, "attention heads"), rope.num_dims

        def turned_first(module: str, count: int, heads: range, rest: int, width: int) -> Slice:
            rows = _turned_first(heads, rest, turned, bool(config["rope_interleave"]))
            return Slice(
                build.prefix + module, (count * (rest + turned), width), rows, range(width)
            )

        if config["q_lora_rank"] is None:
            queries = turned_first("q_proj", num_heads, own, key_dim, build.hidden_size)
            self._queries = build.linear([queries])
        else:
            queries = turned_first("q_b_proj", num_heads, own, key_dim, config.size("q_lora_rank"))
            self._queries = _through_latent(build, queries)
        key = turned_first("kv_a_proj_with_mqa", 1, range(1), rank, build.hidden_size)
        self._key = build.linear([key])
        to_latent, to_values = _per_head(build, num_heads, own, rank, key_dim, value_dim)
        self._to_latent = backend.per_head_linear(to_latent, turned, turned + rank)
        spec = AttentionSpec(
            num_heads=len(own),
            num_kv_heads=1,
            head_dim=turned + rank,
            scale=(key_dim + turned) ** -0.5 * rope.sharpening,
            rotary=build.by_position(Rope.tables, rope),
            value_norm=NormWeights(build.floats("kv_a_layernorm.weight", rank), _EPS),
            skips_first=build.is_draft_head,
            latent_dim=rank,
        )
        self.attend = backend.attention(spec)
        self._to_values = backend.per_head_linear(to_values)
        values = num_heads * value_dim, widen(own, value_dim)
        self.out = build.linear(build.columns("o_proj", *values))
        cost = len(own) * (spec.head_dim + rank)
        kept = LayerCache(KVCacheSpec.FULL_ATTENTION, spec.head_dim, attention_cost=cost)
        build.sizes.caches.append(kept)
        build.sizes.reaches.append(rope.reach)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """From `[rows, hidden_size]` to `[rows, own heads * v_head_dim]`, which `out` takes."""
        return self._to_values(self.attend(self.qkv(x, step), step), None)

    def qkv(self, x: Tensor, step: Step) -> Tensor:
        return self._to_latent(self._queries(x, step), self._key(x, step))


@cache
def _turned_first(heads: range, rest: int, turned: int, is_interleaved: bool) -> tuple[int, ...]:
    """Rows in the order of `Rotary`. As stored, those that turn end a head, maybe pair by pair."""
    last = sorted(range(turned), key=lambda each: is_interleaved and each % 2)
    order = [*(rest + each for each in last), *range(rest)]
    return tuple(head * len(order) + each for head in heads for each in order)


def _through_latent(build: Builder, queries: Slice) -> Projection:
    rank = queries.shape[1]
    down = build.linear(build.rows(["q_a_proj"], (rank, range(rank))))
    norm = build.backend.norm(NormWeights(build.floats("q_a_layernorm.weight", rank), _EPS))
    up = build.linear([queries])
    return lambda x, step: up(norm(down(x, step), None)[0], step)


def _per_head(
    build: Builder, num_heads: int, own: range, rank: int, key_dim: int, value_dim: int
) -> tuple[list[AnyWeight], list[AnyWeight]]:
    """Each own head's K, transposed, and its V. A GGUF file may store them so, and apart."""

    def read(module: str, height: int, width: int) -> list[AnyWeight]:
        shape = num_heads * height, width
        part = Slice(build.prefix + module, shape, widen(own, height), range(width), "floats")
        build.sizes.count(part)
        (whole,) = build.weights([part])
        return [whole.rows(range(nth * height, (nth + 1) * height)) for nth in range(len(own))]

    if build.config.written.get("splits_kv_b_proj"):
        return read("k_b_proj", rank, key_dim), read("v_b_proj", value_dim, rank)
    heads = read("kv_b_proj", key_dim + value_dim, rank)
    keys = (head.rows(range(key_dim)) for head in heads)
    # Quantized groups lie along the other axis.
    floats = (each if isinstance(each, Weight) else Weight(each.dequantize()) for each in keys)
    values = [head.rows(range(key_dim, key_dim + value_dim)) for head in heads]
    return [each.transposed() for each in floats], values
