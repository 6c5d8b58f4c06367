"""Linear layers: which layout a weight gets, and packing it. `Matrix` mirrors kernels/matrix.h."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.paths import KernelPath
from tokenmill.backends.cpu.quantized import Codes, pack_codes, quantized_layout, takes_floats
from tokenmill.backends.cpu.runtime import Runtime, require
from tokenmill.backends.cpu.tape import Tape, Value
from tokenmill.backends.protocol import Layout
from tokenmill.backends.specs import Activation, ClampedSwiglu
from tokenmill.weights.quantized import QuantizedFormat, QuantizedWeight
from tokenmill.weights.weight import AnyWeight, Weight, WeightFormat, can_join, measure_columns

Format = IntEnum("Format", ["BF16", "INT16", "INT8", "BYTES", "SHORTS", "FLOATS"], start=0)
_ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "gelu": 4, "relu2": 5}
_CLAMPED_SWIGLU = 3
_SOURCES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class Matrix(ctypes.Structure):
    _fields_ = abi.fields(
        (c_int32, "format num_inputs num_outputs is_gated activation"),
        (c_float, "soft_cap gate_alpha gate_limit"),
        (c_void_p, "bias means spreads panels scales"),
        (Codes, "codes"),
    )


@dataclass(frozen=True, slots=True)
class PackedLinear:
    address: int
    num_inputs: int
    num_outputs: int

    def __call__(self, x: Any) -> Any:
        x.check_width(self.num_inputs)
        tape, on_logit_rows = x.tape, x.is_on_logit_rows
        encoded = Value(tape, x.width, on_logit_rows, encoded_for=self.address)
        tape.record(Kind.ENCODE, self.address, x, encoded)
        result = Value(tape, self.num_outputs, on_logit_rows)
        return tape.record(Kind.MATMUL, self.address, encoded, result)


@dataclass(frozen=True, slots=True)
class TokenEmbedding:
    address: int
    width: int
    given_start: int

    def __call__(self, tape: Tape) -> Any:
        tape.given_width = max(tape.given_width, self.given_start + self.width)
        return tape.record(Kind.EMBED, self.address, None, Value(tape, self.width))


def layout(path: KernelPath, weight_format: WeightFormat) -> Layout:
    if isinstance(weight_format, QuantizedFormat):
        return quantized_layout(weight_format)
    if weight_format == "bf16" and path.has_bf16:
        return Layout("bf16", 16)
    return Layout("int8", 8) if weight_format == "int8" else Layout("int16", 16)


def can_gate(gate: AnyWeight, up: AnyWeight) -> bool:
    """Whether both can share the panels of one gated matrix."""
    return can_join(gate, up)


def pack_linear(
    runtime: Runtime,
    path: KernelPath,
    weight: AnyWeight,
    up: AnyWeight | None = None,
    bias: Tensor | None = None,
    activation: Activation | ClampedSwiglu | None = None,
    soft_cap: float | None = None,
    is_table: bool = False,
    up_bias: Tensor | None = None,
) -> PackedLinear:
    if up and not can_gate(weight, up):
        raise ValueError("One matmul cannot mix a gate and an up of different formats.")
    num_outputs, num_inputs = weight.shape
    matrix = Matrix(
        num_inputs=num_inputs,
        num_outputs=num_outputs,
        is_gated=up is not None,
        soft_cap=soft_cap or 0.0,
        bias=runtime.keep_floats(_join_biases(bias, up_bias, num_outputs) if up else bias),
    )
    matrix.activation, matrix.gate_alpha, matrix.gate_limit = activation_fields(activation)
    if isinstance(weight, QuantizedWeight):
        matrix.format = Format.FLOATS if takes_floats(weight.format) else Format.BYTES
        pack_codes(runtime, matrix, [weight, up] if isinstance(up, QuantizedWeight) else [weight])
    else:
        matrix.format = Format[layout(path, weight.format).name.upper()]
        if is_table and weight.format == "int8":
            matrix.means, matrix.spreads = map(runtime.keep_floats, measure_columns(weight.values))
        _pack(runtime, matrix, weight.values, up.values if isinstance(up, Weight) else None)
    return PackedLinear(runtime.keep(matrix), num_inputs, num_outputs)


def activation_fields(activation: Activation | ClampedSwiglu | None) -> tuple[int, float, float]:
    """As `apply_gate` in kernels/activation.h takes them."""
    if isinstance(activation, ClampedSwiglu):
        return _CLAMPED_SWIGLU, activation.alpha, activation.limit
    return _ACTIVATIONS[activation], 0.0, 0.0


def _join_biases(gate: Tensor | None, up: Tensor | None, num_outputs: int) -> Tensor | None:
    if gate is None and up is None:
        return None
    joined = torch.zeros(2, abi.round_up(num_outputs, abi.ROW_ALIGN))
    for row, bias in zip(joined, (gate, up), strict=True):
        if bias is not None:
            row[:num_outputs] = bias
    return joined


def _pack(runtime: Runtime, matrix: Matrix, weight: Tensor, up: Tensor | None) -> None:
    is_readable = weight.dtype in _SOURCES and (up is None or up.dtype == weight.dtype)
    dtype = weight.dtype if is_readable else torch.float32
    weight = weight.to("cpu", dtype).contiguous()
    up = None if up is None else up.to("cpu", dtype).contiguous()
    sources = (weight.data_ptr(), None if up is None else up.data_ptr(), _SOURCES[dtype])
    pack = runtime.function("pack", c_bool, c_void_p, c_void_p, c_void_p, c_int32)
    require(pack(ctypes.byref(matrix), *sources))
