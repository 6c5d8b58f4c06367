"""Gated DeltaNet, a linear attention that keeps a state of a fixed size for each sequence."""

from tokenmill.backends.specs import GatedDeltaSpec
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.layers.recurrent import Recurrent, read_convolution
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import widen
from tokenmill.models.loading.sizes import Slice

_KEYS = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"


class GatedDelta(Recurrent):
    """`GatedDeltaSpec` has the equations. Value heads share key heads, as queries do in GQA."""

    def __init__(self, build: Builder) -> None:
        sizes = (build.config.size(f"linear_{key}") for key in _KEYS)
        num_heads, num_key_heads, key_dim, value_dim, kernel = sizes
        if num_heads % num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        heads, key_heads = build.split_heads(num_heads, num_key_heads)
        keys = num_key_heads * key_dim, widen(key_heads, key_dim)
        values, scalars = (num_heads * value_dim, widen(heads, value_dim)), (num_heads, heads)
        parts = keys, keys, values, values, scalars, scalars
        into = build.linear(self.projections(build, *parts))

        qkv = build.rows(["conv1d"], keys, keys, values)
        channels = [row for each in qkv for row in each.rows]
        taps, _ = read_convolution(build, "conv1d", (qkv[0].shape[0], kernel), channels)
        spec = GatedDeltaSpec(
            num_key_heads=len(key_heads),
            num_value_heads=len(heads),
            key_dim=key_dim,
            value_dim=value_dim,
            convolution=taps,
            decay_rates=-build.floats("A_log", num_heads)[list(heads)].float().exp(),
            time_bias=build.floats("dt_bias", num_heads)[list(heads)].float(),
            norm=RMS_NORM.weights(build, "norm", value_dim),
        )
        super().__init__(build, into, spec, build.linear(build.columns("out_proj", *values)))

    def projections(self, build: Builder, *parts: tuple[int, range]) -> list[Slice]:
        """Takes the size and own rows of q, k, v, z, b and a."""
        qkv = build.rows(["in_proj_qkv"], *parts[:3])
        return qkv + build.rows(["in_proj_z", "in_proj_b", "in_proj_a"], *parts[3:])
