"""A layer of experts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.experts import grouped_matmul, route, weighted_sum
from tokenmill.backends.cuda.kernels.grouping import group
from tokenmill.backends.cuda.kernels.rowwise import activate, downcast, reorder
from tokenmill.backends.cuda.layers import Head
from tokenmill.backends.cuda.matrix import Matrix
from tokenmill.backends.cuda.records import Groups, Step
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.specs import Expert, ExpertsSpec
from tokenmill.weights.quantized import QuantizedWeight
from tokenmill.weights.weight import AnyWeight, Weight, can_join

Adapt = Callable[[Tensor, Tensor], object]
"""Adds to a product, given its input."""


@dataclass(frozen=True, slots=True)
class RoutedExperts:
    device: Device
    spec: ExpertsSpec
    """The spec's tensors are on the device."""
    router: Head
    gate_and_up: tuple[DeviceWeight, ...]
    """Gate and up are one matrix for each expert if their formats allow, or else two."""
    down: DeviceWeight
    is_gated: bool
    batch_invariant: bool

    @classmethod
    def load(
        cls, device: Device, options: BackendOptions, spec: ExpertsSpec, experts: Iterable[Expert]
    ) -> Self:
        count, is_gated = len(spec.router), True
        stacks: list[DeviceWeight] = []
        for index, expert in enumerate(experts):
            stacks = stacks or _stacks_like(device, expert, count)
            is_gated = expert.gate is not None
            up, down = stacks[-2:]
            places = [(stacks[0], 0)] * is_gated + [(up, up.width - expert.up.shape[0]), (down, 0)]
            for (stack, first_row), (weight, bias) in zip(places, expert.matrices, strict=True):
                stack.load(device, index * stack.width + first_row, weight)
                stack.load_bias(device, index * stack.width + first_row, bias)
        router = Head(
            device, Matrix(device, options, _terms_of(spec.router, device.card.dtype)), None
        )
        spec = replace(
            spec,
            router=device.empty(count, 0),
            router_bias=device.upload_if_given(spec.router_bias),
            expert_scales=device.upload_if_given(spec.expert_scales),
            selection_bias=device.upload_if_given(spec.selection_bias),
        )
        *into, down = stacks
        return cls(device, spec, router, tuple(into), down, is_gated, options.batch_invariant)

    def __call__(self, x: Tensor, routed: Tensor, step: Step) -> Tensor:
        logits = self.router.project(self.device, routed)
        return self.mix(x, *route(self.device, self.spec, logits, step.tags))

    def mix(
        self, x: Tensor, choices: Tensor, weights: Tensor, adapt: Sequence[Adapt] = ()
    ) -> Tensor:
        """`adapt` has one for gate and up, and one for down."""
        device, spec, x = self.device, self.spec, downcast(self.device, x)
        groups = group(device, choices, len(spec.router))
        hidden = self._multiply(x, self.gate_and_up, choices, groups)
        if adapt:
            adapt[0](hidden, x)
        hidden = activate(device, hidden, spec.activation, self.is_gated)
        results = self._multiply(hidden, (self.down,), choices, groups)
        if adapt:
            adapt[1](results, hidden)
        return weighted_sum(device, results, weights)

    def _multiply(
        self, x: Tensor, stacks: tuple[DeviceWeight, ...], choices: Tensor, groups: Groups
    ) -> Tensor:
        """Gives a row for each choice. `x` has those too, or the step's own rows."""
        device, widths = self.device, [stack.width for stack in stacks]
        out = device.empty(groups.num_choices, sum(widths))
        for stack, target in zip(stacks, out.split(widths, dim=1), strict=True):
            inputs = x if stack.orders is None else reorder(device, x, stack.orders, choices)
            per_input = len(out) // len(inputs)
            grouped_matmul(device, target, inputs, per_input, stack, groups, self.batch_invariant)
        return out


def _terms_of(router: Tensor, dtype: torch.dtype) -> list[Weight]:
    """A router in float32 is also multiplied by what rounding it to 16 bits has left over."""
    rest = router - router.to(dtype)
    has_rest = router.dtype == torch.float32 and bool(rest.any())
    return [Weight(router), Weight(rest)] if has_rest else [Weight(router)]


def _stacks_like(device: Device, expert: Expert, count: int) -> list[DeviceWeight]:
    gate, up, down = expert.gate, expert.up, expert.down
    if gate is not None and can_join(gate, up) and not _is_shuffled(gate):
        heights = [(gate, 2 * gate.shape[0]), (down, down.shape[0])]
    else:
        heights = [(each, each.shape[0]) for each, _ in expert.matrices]
    return [DeviceWeight.like(device, weight, height, count) for weight, height in heights]


def _is_shuffled(weight: AnyWeight) -> bool:
    """Then another expert's gate and up need not share an order, though the first one's do."""
    return isinstance(weight, QuantizedWeight) and bool((weight.scales[0].groups.diff() < 0).any())
