"""Layers with a state for each sequence. kernels/recurrent.c has the layout of a state."""

from typing import Any

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.pools import Pool
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Tape, Value
from tokenmill.backends.protocol import Attention
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.specs import Mamba2Spec, RecurrentSpec, ScanSpec

_MAX_STRIP = 4 * abi.MAX_LANES


def pack_recurrent(runtime: Runtime, spec: RecurrentSpec, states: Pool) -> Attention:
    shape = shape_of(spec)
    layer = abi.Recurrent(
        num_key_heads=shape.key_heads,
        num_value_heads=shape.value_heads,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        num_channels=shape.channels,
        num_taps=shape.history + 1,
        value_width=abi.round_up(shape.value_dim, _MAX_STRIP),
        convolution=runtime.keep_floats(spec.convolution.T),
        convolution_bias=runtime.keep_floats(spec.convolution_bias),
    )
    if isinstance(spec, ScanSpec):
        layer.decay_rates = runtime.keep_floats(spec.decay_rates)
        layer.time_bias = runtime.keep_floats(spec.time_bias)
        layer.norm = runtime.keep_norm(spec.norm)
    if isinstance(spec, Mamba2Spec):
        layer.skips = runtime.keep_floats(spec.skips)
    address = runtime.keep(layer)
    history = shape.history * abi.round_up(shape.channels, abi.ROW_ALIGN)
    matrices = shape.value_heads * shape.key_dim * layer.value_width
    states.add(abi.Recurrent.from_address(address).pool, 4 * (history + matrices))

    def recur(x: Any, tape: Tape) -> Any:
        x.check_width(shape.width)
        return tape.record(Kind.RECUR, address, x, Value(tape, shape.values))

    return recur
