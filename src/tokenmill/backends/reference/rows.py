"""The layers that take each row alone: matrices, adapters and experts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.machine import compute_dtype
from tokenmill.backends.protocol import (
    Activation,
    ClampedSwiglu,
    Expert,
    ExpertsSpec,
    LoraFactors,
    LoraSpec,
)
from tokenmill.backends.reference.step import Step
from tokenmill.backends.step import NO_SLOT
from tokenmill.weights.weight import AnyWeight, Weight, measure_columns

Place = Callable[[Tensor], Tensor]
"""Copies a tensor to the device, in float32."""
_Parts = Sequence[LoraFactors | None]

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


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


class RoutedExperts:
    def __init__(self, spec: ExpertsSpec, experts: Iterable[Expert], place: Place) -> None:
        self._top_k, self._renormalize = spec.top_k, spec.renormalize
        self._activation = spec.activation
        self._router = place(spec.router)
        self._bias = 0.0 if spec.router_bias is None else place(spec.router_bias)
        ones = torch.ones(len(spec.router))
        self._scales = place(ones if spec.expert_scales is None else spec.expert_scales)

        def dense(weight: AnyWeight, bias: Tensor | None) -> Dense:
            matrix = Matrix(weight, self._router.device)
            return Dense([matrix], 0.0 if bias is None else place(bias))

        self._experts = [
            (dense(e.gate, e.gate_bias), dense(e.up, e.up_bias), dense(e.down, e.down_bias))
            for e in experts
        ]

    def __call__(self, x: Tensor, routed: Tensor, step: Step) -> Tensor:
        chosen, weights = self._route(routed)
        result = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == index)
            gate, up, down = self._experts[index]
            hidden = self._activate(gate(x[rows]), up(x[rows]))
            result[rows] += down(hidden) * weights[rows, ranks, None]
        return result

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = x @ self._router.T + self._bias
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : self._top_k]
        if self._renormalize:
            weights = logits.gather(1, chosen).softmax(dim=1)
        else:
            weights = logits.softmax(dim=1).gather(1, chosen)
        return chosen, weights * self._scales[chosen]

    def _activate(self, gate: Tensor, up: Tensor) -> Tensor:
        if not isinstance(self._activation, ClampedSwiglu):
            return ACTIVATIONS[self._activation](gate) * up
        alpha, limit = self._activation.alpha, self._activation.limit
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
