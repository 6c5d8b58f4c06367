"""Gated DeltaNet, a linear attention that keeps a state of a fixed size for each sequence."""

import torch
from torch import Tensor

from tokenmill.backends.protocol import GatedDeltaSpec, Step
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import widen
from tokenmill.models.loading.sizes import LayerCache, Slice
from tokenmill.models.protocol import KVCacheSpec

LINEAR = "linear_attention"
_KEYS = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"


class GatedDelta:
    """`GatedDeltaSpec` has the equations. Value heads share key heads, as queries do in GQA."""

    can_drop_rows = False

    def __init__(self, build: Builder) -> None:
        sizes = (build.config.size(f"linear_{key}") for key in _KEYS)
        num_heads, num_key_heads, key_dim, value_dim, kernel = sizes
        if num_heads % num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        heads, key_heads = build.split_heads(num_heads, num_key_heads)
        keys = num_key_heads * key_dim, widen(key_heads, key_dim)
        values, scalars = (num_heads * value_dim, widen(heads, value_dim)), (num_heads, heads)
        parts = keys, keys, values, values, scalars, scalars
        self._into = build.linear(self.projections(build, *parts))

        qkv = build.rows(["conv1d"], keys, keys, values)
        stored = build.floats("conv1d.weight", qkv[0].shape[0], 1, kernel)[:, 0]
        taps = torch.cat([stored.narrow(0, each.rows[0], len(each.rows)) for each in qkv])
        spec = GatedDeltaSpec(
            num_key_heads=len(key_heads),
            num_value_heads=len(heads),
            key_dim=key_dim,
            value_dim=value_dim,
            convolution=taps.float(),
            decay_rates=-build.floats("A_log", num_heads)[list(heads)].float().exp(),
            time_bias=build.floats("dt_bias", num_heads)[list(heads)].float(),
            norm=RMS_NORM.weights(build, "norm", value_dim),
        )
        self._recur = build.backend.recurrent(spec)
        self.out = build.linear(build.columns("out_proj", *values))
        state = len(heads) * key_dim * value_dim + len(taps) * (kernel - 1)
        build.sizes.caches.append(LayerCache(KVCacheSpec.RECURRENT, state_numbers=state))

    def projections(self, build: Builder, *parts: tuple[int, range]) -> list[Slice]:
        """Takes the size and own rows of q, k, v, z, b and a."""
        qkv = build.rows(["in_proj_qkv"], *parts[:3])
        return qkv + build.rows(["in_proj_z", "in_proj_b", "in_proj_a"], *parts[3:])

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """From `[rows, hidden_size]` to `[rows, own heads * value_dim]`, which `out` takes."""
        return self._recur(self._into(x, step), step)
