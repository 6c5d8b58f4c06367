"""The layers that take each row alone: matrices, adapters and experts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.machine import compute_dtype
from tokenmill.backends.reference.step import Step
from tokenmill.backends.specs import (
    Activation,
    ClampedSwiglu,
    Expert,
    ExpertsSpec,
    LoraFactors,
    LoraSpec,
    QkNormSpec,
)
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
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
}


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight


def qk_norm(spec: QkNormSpec, add_up: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    ends = [spec.num_queries, len(spec.weight)]
    *parts, values = x.tensor_split(ends, dim=1)
    terms = [part.square().sum(1) * share for part, share in zip(parts, spec.shares, strict=True)]
    scales = torch.rsqrt(add_up(torch.stack(terms, dim=1)) + spec.eps)
    scaled = torch.cat([part * scales[:, nth, None] for nth, part in enumerate(parts)], dim=1)
    return torch.cat([scaled * spec.weight, values], dim=1)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


def multiply_heads(weights: Tensor, num_passed: int, x: Tensor, after: Tensor | None) -> Tensor:
    """`weights` are `[head, out, in]`."""
    heads = x.unflatten(1, (len(weights), -1))
    products = torch.einsum("rhi,hoi->rho", heads[..., num_passed:].to(weights.dtype), weights)
    result = torch.cat([heads[..., :num_passed], products], dim=2).flatten(1)
    return result if after is None else torch.cat([result, after], dim=1)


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
        return self.activate(self.project(x))

    def project(self, x: Tensor) -> Tensor:
        return self.matrix(x)

    def activate(self, projected: Tensor) -> Tensor:
        return soft_cap(projected, self.cap)


@dataclass(frozen=True, slots=True, eq=False)
class TokenEmbedding:
    matrix: Matrix
    scale: float
    positions: Tensor | None
    given_part: int | None

    def __call__(self, step: Step) -> Tensor:
        ids = step.token_ids.clamp(0, len(self.matrix) - 1)
        x = self.matrix[ids].float() * self.scale * (ids == step.token_ids)[:, None]
        if self.given_part is not None:
            for row, given in step.batch.embeddings:
                x[row : row + len(given)] = given.split(x.shape[1], dim=1)[self.given_part].to(x)
        return x if self.positions is None else x + self.positions[step.positions]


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


class Slots:
    def __init__(self, spec: LoraSpec, place: Place) -> None:
        self._place = place
        self._slots: list[_Parts | None] = [None] * spec.num_slots

    def prepare(self, parts: _Parts) -> _Parts:
        def placed(factors: LoraFactors) -> LoraFactors:
            return LoraFactors(*(self._place(each) for each in factors if each is not None))

        return [part and placed(part) for part in parts]

    def load(self, slot: int, prepared: _Parts | None) -> None:
        self._slots[slot] = prepared

    def in_use(self, step: Step) -> Iterator[tuple[Tensor, _Parts, float]]:
        """The rows, factors and scale of each sequence that has an adapter."""
        slots, scales = step.batch.adapter_slots, step.batch.adapter_scales
        if slots is not None and scales is not None:
            for sequence, slot in enumerate(slots):
                if slot != NO_SLOT and (parts := self._slots[slot]) is not None:
                    rows = (step.row_sequences == sequence).nonzero()[0]
                    yield torch.from_numpy(rows), parts, float(scales[sequence])

    def add(self, part: int, y: Tensor, x: Tensor, rows: Tensor, step: Step) -> Tensor:
        """Adds one part's two factors to `y`. It and `x` have only the step's `rows`."""
        for own, parts, scale in self.in_use(step):
            if factors := parts[part]:
                is_own = torch.isin(rows.cpu(), own)
                y[is_own] += x[is_own] @ factors.a.T @ factors.b.T * scale
        return y


class LoraDense(Slots):
    def __init__(self, base: Dense | Head, spec: LoraSpec, place: Place) -> None:
        super().__init__(spec, place)
        self._base = base
        self._outputs = [slice(*ends) for ends in pairwise([0, *accumulate(spec.widths)])]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        projected = self._base.project(x)
        for rows, parts, scale in self.in_use(step):
            for outputs, factors in zip(self._outputs, parts, strict=True):
                if factors:
                    added = x[rows] @ factors.a.T @ factors.b.T
                    if factors.gains is not None and factors.shifts is not None:
                        added += factors.gains * projected[rows, outputs] + factors.shifts
                    projected[rows, outputs] += added * scale
        return self._base.activate(projected)


class LoraTokenEmbedding(Slots):
    def __init__(self, base: TokenEmbedding, spec: LoraSpec, place: Place) -> None:
        super().__init__(spec, place)
        self._base = base

    def __call__(self, step: Step) -> Tensor:
        x, ids = self._base(step), step.token_ids.clamp(0, len(self._base.matrix) - 1)
        is_looked_up = ids == step.token_ids
        for row, given in step.batch.embeddings:
            is_looked_up[row : row + len(given)] = False
        for rows, (factors,), scale in self.in_use(step):
            if factors:
                low = factors.a.T[ids[rows]] * is_looked_up[rows, None]
                x[rows] += low @ factors.b.T * (scale * self._base.scale)
        return x


def activate(activation: Activation | ClampedSwiglu, *projected: Tensor) -> Tensor:
    """Takes the results of gate and up, or of up alone."""
    if not isinstance(activation, ClampedSwiglu):
        first = ACTIVATIONS[activation](projected[0])
        return first * projected[1] if projected[1:] else first
    limit = activation.limit
    gate, up = projected[0].clamp(max=limit), projected[1].clamp(-limit, limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)


def route(spec: ExpertsSpec, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's experts, their weights, and its closest call as a share of the ranks' spread."""
    logits = logits if spec.router_bias is None else logits + spec.router_bias
    if spec.scoring == "softmax":
        keys, weights = logits, logits.softmax(dim=1)
    else:
        weights = logits.sigmoid()
        keys = weights if spec.selection_bias is None else weights + spec.selection_bias
    spread, gaps = keys.amax(dim=1) - keys.amin(dim=1), []

    def best(keys: Tensor, count: int) -> Tensor:
        ranked, order = functional.pad(keys, (0, 1), value=-torch.inf).sort(
            dim=1, descending=True, stable=True
        )
        gaps.append(ranked[:, count - 1] - ranked[:, count])
        return order[:, :count]

    if spec.top_groups < spec.num_groups:
        grouped = keys.unflatten(1, (spec.num_groups, -1))
        group_keys = grouped.topk(2 if spec.scoring == "sigmoid" else 1).values.sum(dim=2)
        is_out = torch.ones_like(group_keys).scatter(1, best(group_keys, spec.top_groups), 0) > 0
        keys = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    chosen = best(keys, spec.top_k)
    weights = weights.gather(1, chosen)
    if spec.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    if spec.expert_scales is not None:
        weights = weights * spec.expert_scales[chosen]
    return chosen, weights, torch.stack(gaps).amin(dim=0) / spread


class RoutedExperts:
    def __init__(self, spec: ExpertsSpec, experts: Iterable[Expert], place: Place) -> None:
        def placed(vector: Tensor | None) -> Tensor | None:
            return None if vector is None else place(vector)

        self._spec = replace(
            spec,
            router=place(spec.router),
            router_bias=placed(spec.router_bias),
            expert_scales=placed(spec.expert_scales),
            selection_bias=placed(spec.selection_bias),
        )

        def dense(weight: AnyWeight, bias: Tensor | None) -> Dense:
            matrix = Matrix(weight, self._spec.router.device)
            return Dense([matrix], 0.0 if bias is None else place(bias))

        self._experts = [[dense(*each) for each in expert.matrices] for expert in experts]

    def __call__(
        self, x: Tensor, routed: Tensor, step: Step, slots: "LoraRoutedExperts | None" = None
    ) -> Tensor:
        def multiply(part: int, matrix: Dense, inputs: Tensor) -> Tensor:
            y = matrix(inputs)
            return slots.add(part, y, inputs, rows, step) if slots else y

        logits = routed @ self._spec.router.T
        if slots:
            slots.router.add(0, logits, routed, torch.arange(len(x)), step)
        chosen, weights, _ = route(self._spec, logits)
        result = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == index)
            own = self._experts[index]
            *into, down = enumerate(own, index * len(own))
            hidden = activate(self._spec.activation, *(multiply(*each, x[rows]) for each in into))
            result[rows] += multiply(*down, hidden) * weights[rows, ranks, None]
        return result


class LoraRoutedExperts(Slots):
    def __init__(self, base: RoutedExperts, spec: LoraSpec, place: Place) -> None:
        super().__init__(spec, place)
        self._base, self.router = base, Slots(spec, place)

    def __call__(self, x: Tensor, routed: Tensor, step: Step) -> Tensor:
        return self._base(x, routed, step, self)
