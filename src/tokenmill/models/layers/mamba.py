"""Mamba-2, a state space layer that keeps a state of a fixed size for each sequence."""

from typing import Any

import torch
from torch import Tensor

from tokenmill.backends.specs import Mamba2Spec, NormWeights
from tokenmill.models.config import FamilyConfig, UnsupportedError
from tokenmill.models.layers.recurrent import Recurrent, read_convolution
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import widen

MAMBA_DEFAULTS: dict[str, Any] = {"use_conv_bias": True, "time_step_limit": None}
_SIZES = "mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel"


class Mamba2(Recurrent):
    """`Mamba2Spec` has the equations. The heads of a group share B and C, and a norm."""

    def __init__(self, build: Builder) -> None:
        config = build.config
        num_heads, num_groups, key_dim, value_dim, kernel = map(config.size, _SIZES)
        if num_heads % num_groups:
            raise ValueError(f"{num_heads} Mamba heads cannot form {num_groups} groups")
        _refuse_limits(config)
        # The norm needs a whole group. So ranks that share one each run all of it, and the norm's
        # weight drops the heads of the others.
        counted, groups = build.split_heads(num_heads, num_groups)
        heads = widen(groups, num_heads // num_groups)
        is_counted = torch.tensor([head in counted for head in heads])

        def by_head(name: str, size: int = 1) -> Tensor:
            return build.floats(name, num_heads * size).view(num_heads, size)[list(heads)].float()

        keys = num_groups * key_dim, widen(groups, key_dim)
        values = num_heads * value_dim, widen(heads, value_dim)
        z, v, k, q, a = build.rows(["in_proj"], values, values, keys, keys, (num_heads, heads))
        into = build.linear([q, k, v, z, a])
        channels = [row - values[0] for each in (q, k, v) for row in each.rows]
        shape = values[0] + 2 * keys[0], kernel
        taps, bias = read_convolution(build, "conv1d", shape, channels, config["use_conv_bias"])
        gains = by_head("norm.weight", value_dim) * is_counted[:, None]
        spec = Mamba2Spec(
            num_key_heads=len(groups),
            num_value_heads=len(heads),
            key_dim=key_dim,
            value_dim=value_dim,
            convolution=taps,
            convolution_bias=bias,
            decay_rates=-by_head("A_log")[:, 0].exp(),
            time_bias=by_head("dt_bias")[:, 0],
            skips=by_head("D")[:, 0],
            norm=NormWeights(gains.flatten(), float(config["rms_norm_eps"])),
        )
        super().__init__(build, into, spec, build.linear(build.columns("out_proj", *values)))


def _refuse_limits(config: FamilyConfig) -> None:
    """transformers clamps the time step in prompts alone, and vLLM never does."""
    # transformers 5 saves infinity as `{"__float__": "Infinity"}`.
    limits = config["time_step_limit"] or (0, "inf")
    least, most = (float(e["__float__"] if isinstance(e, dict) else e) for e in limits)
    if least > 0 or most < 1e30:
        raise UnsupportedError("its config sets time_step_limit")
