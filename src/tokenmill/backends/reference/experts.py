"""A mixture of experts."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tokenmill.backends.protocol import ClampedSwiglu, Expert, ExpertsSpec
from tokenmill.backends.reference.linear import Dense, Matrix
from tokenmill.backends.reference.rows import ACTIVATIONS, Place
from tokenmill.backends.reference.step import Step
from tokenmill.weights.weight import AnyWeight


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
