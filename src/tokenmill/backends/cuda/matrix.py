"""The weights of a linear layer or of a table of tokens, and the product that suits them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.rowwise import apply_columns, downcast, reorder
from tokenmill.backends.cuda.linear import linear
from tokenmill.backends.protocol import BackendOptions
from tokenmill.weights.weight import AnyWeight, Weight, can_join, measure_columns

_VOCAB_MULTIPLE = 16
"""cuBLAS has no fast kernel for an odd width, such as GPT-2's 50257."""
_FLOATS = {"float", "bf16"}
"""The card keeps both of these formats in its own 16 bits."""


class Matrix:
    """Weights of `[out, in]`, stacked from `weights`. Neighbours of one format are one part.

    A `table` is one weight, with a row for each token. In int8 its columns are first evened out.
    """

    def __init__(
        self,
        device: Device,
        options: BackendOptions,
        weights: Sequence[AnyWeight],
        bias: Tensor | None = None,
        table: bool = False,
    ) -> None:
        self._batch_invariant = options.batch_invariant
        first = weights[0]
        self.num_outputs, self.depth = sum(each.shape[0] for each in weights), first.shape[1]
        padding = -self.num_outputs % _VOCAB_MULTIPLE if table else 0
        self.width = self.num_outputs + padding
        self.columns: Tensor | None = None
        """`[mean or spread, in]`: a weight is `value * scale * spread + mean`."""
        if table and isinstance(first, Weight) and first.format == "int8":
            self.columns = device.upload(_columns_of(first.values.detach()))
        self.parts: list[DeviceWeight] = []
        done = 0
        for run in _runs_of(weights):
            part = DeviceWeight.like(device, run[0], sum(each.shape[0] for each in run) + padding)
            part.load_bias(device, 0, None if bias is None else bias[done : done + part.width])
            first_row = 0
            for weight in run:
                part.load(device, first_row, weight, self.columns)
                first_row += weight.shape[0]
            self.parts.append(part)
            done += part.width

    @property
    def variant(self) -> tuple[object, ...]:
        return tuple(part.variant for part in self.parts)

    def multiply(self, device: Device, x: Tensor, dtype: torch.dtype) -> Tensor:
        x, out = downcast(device, x), device.empty(len(x), self.width, dtype=dtype)
        if device.may_skip((self.variant, self.columns is None, len(x), dtype)):
            return out
        shifts = None
        if self.columns is not None:
            x, shifts = apply_columns(device, x, self.columns)
        targets = out.split([part.width for part in self.parts], dim=1)
        for part, target in zip(self.parts, targets, strict=True):
            inputs = x if part.orders is None else reorder(device, x, part.orders)
            linear(device, target, inputs, part, shifts, self._batch_invariant)
        return out

    def in_float32(self, rows: Tensor) -> Tensor:
        """The weights that some rows of a table stand for."""
        weights = self.parts[0].in_float32(rows)
        return weights if self.columns is None else weights * self.columns[1] + self.columns[0]

    def multiply_in_float32(self, x: Tensor) -> Tensor:
        """The product in plain torch, for checking our kernels."""
        if self.columns is None:
            return torch.cat([part.multiply_in_float32(x) for part in self.parts], dim=1)
        means, spreads = self.columns
        return torch.add(self.parts[0].multiply_in_float32(x * spreads), (x @ means)[:, None])


def _runs_of(weights: Sequence[AnyWeight]) -> list[list[AnyWeight]]:
    runs = [[weights[0]]]
    for weight in weights[1:]:
        if can_join(runs[-1][0], weight) or {runs[-1][0].format, weight.format} == _FLOATS:
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return runs


def _columns_of(table: Tensor) -> Tensor:
    means, spreads = measure_columns(table)
    # Powers of two, at most 1: activations are scaled by them without rounding or overflow.
    spreads = (spreads / spreads.max()).log2().round().clamp(min=-8).exp2()
    return torch.stack([means, spreads])
