"""Layers of the gated delta rule. kernels/delta.c has the layout of a state."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.pools import Pool
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Tape, Value
from tokenmill.backends.protocol import Attention, GatedDeltaSpec

_MAX_STRIP = 4 * abi.MAX_LANES


def pack_gated_delta(runtime: Runtime, spec: GatedDeltaSpec, states: Pool) -> Attention:
    heads, num_taps = spec.num_value_heads, spec.convolution.shape[1]
    key_width = abi.round_up(spec.key_dim, abi.MAX_LANES)
    value_width = abi.round_up(spec.value_dim, _MAX_STRIP)
    address = runtime.keep(
        abi.GatedDelta(
            num_key_heads=spec.num_key_heads,
            num_value_heads=heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            num_taps=num_taps,
            key_width=key_width,
            value_width=value_width,
            convolution=runtime.keep_floats(_taps_by_head(spec, key_width, value_width)),
            decay_rates=runtime.keep_floats(spec.decay_rates),
            time_bias=runtime.keep_floats(spec.time_bias),
            norm=runtime.keep_norm(spec.norm),
        )
    )
    head_floats = spec.key_dim * value_width + (num_taps - 1) * (2 * key_width + value_width)
    states.add(abi.GatedDelta.from_address(address).pool, 4 * heads * head_floats)
    num_outputs = heads * spec.value_dim
    num_inputs = len(spec.convolution) + num_outputs + 2 * heads

    def update(x: Any, tape: Tape) -> Any:
        x.check_width(num_inputs)
        return tape.record(Kind.DELTA, address, x, Value(tape, num_outputs))

    return update


def _taps_by_head(spec: GatedDeltaSpec, key_width: int, value_width: int) -> Tensor:
    def by_head(channels: Tensor, size: int, width: int) -> Tensor:
        taps = pad(channels.unflatten(0, (-1, size)).transpose(1, 2), (0, width - size))
        return taps.repeat_interleave(spec.num_value_heads // len(taps), dim=0)

    keys = spec.num_key_heads * spec.key_dim
    q, k, v = spec.convolution.split([keys, keys, spec.num_value_heads * spec.value_dim])
    parts = [by_head(each, spec.key_dim, key_width) for each in (q, k)]
    return torch.cat([*parts, by_head(v, spec.value_dim, value_width)], dim=2)
