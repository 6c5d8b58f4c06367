"""Matrices, and the layers that multiply by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.columns import measure_columns
from tokenmill.backends.machine import compute_dtype
from tokenmill.backends.protocol import Activation, LoraFactors, LoraSpec
from tokenmill.backends.reference.rows import ACTIVATIONS, Place, soft_cap
from tokenmill.backends.reference.step import Step
from tokenmill.backends.step import NO_SLOT
from tokenmill.weights.weight import AnyWeight, Weight


class Matrix:
    """A weight of `[out, in]`; in int8, with one scale for each output. Others are widened."""

    def __init__(self, weight: AnyWeight, device: torch.device, is_table: bool = False) -> None:
        values = (weight.values if isinstance(weight, Weight) else weight.dequantize()).to(device)
        self._dtype = compute_dtype(torch.bfloat16, device)
        self._scales: Tensor | None = None
        self._means: Tensor | float = 0.0
        self._spreads: Tensor | float = 1.0
        if weight.format == "int8":
            if is_table:
                self._means, self._spreads = measure_columns(values)
            values = (values.float() - self._means) / self._spreads
            self._scales = values.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
            self._values = (values / self._scales).round().to(torch.int8).contiguous()
        else:
            self._values = values.to(self._dtype, copy=True).contiguous()

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        if self._scales is None:
            return self._values[rows]
        evened = self._values[rows] * self._scales[rows]
        return (evened * self._spreads + self._means).to(self._dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self._dtype), self[:]).float()


@dataclass(frozen=True, slots=True, eq=False)
class Head:
    matrix: Matrix
    cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        return soft_cap(self.matrix(x), self.cap)


@dataclass(frozen=True, slots=True, eq=False)
class Dense:
    parts: Sequence[Matrix]
    bias: Tensor | float = 0.0
    activation: Activation | None = None
    is_gated: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return self.activate(self.project(x))

    def project(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=1) + self.bias

    def activate(self, projected: Tensor) -> Tensor:
        if not self.is_gated:
            return ACTIVATIONS[self.activation](projected)
        gate, up = projected.chunk(2, dim=1)
        return ACTIVATIONS[self.activation](gate) * up


_Parts = Sequence[LoraFactors | None]


class LoraDense:
    def __init__(self, base: Dense, spec: LoraSpec, place: Place) -> None:
        self._base, self._place = base, place
        self._outputs = [slice(*ends) for ends in pairwise([0, *accumulate(spec.widths)])]
        self._slots: list[_Parts | None] = [None] * spec.num_slots

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        projected = self._base.project(x)
        slots, scales = step.batch.adapter_slots, step.batch.adapter_scales
        if slots is not None and scales is not None:
            for sequence, slot in enumerate(slots):
                if slot == NO_SLOT or (parts := self._slots[slot]) is None:
                    continue
                rows = (step.row_sequences == sequence).nonzero()[0].tolist()
                for outputs, factors in zip(self._outputs, parts, strict=True):
                    if factors:
                        a, b = factors
                        projected[rows, outputs] += x[rows] @ a.T @ b.T * float(scales[sequence])
        return self._base.activate(projected)

    def prepare(self, parts: _Parts) -> _Parts:
        return [part and (self._place(part[0]), self._place(part[1])) for part in parts]

    def load(self, slot: int, prepared: _Parts | None) -> None:
        self._slots[slot] = prepared
