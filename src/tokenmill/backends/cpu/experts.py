"""A mixture of experts: a router, and an op that does all the rest."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.linear import (
    Matrix,
    PackedLinear,
    activation_fields,
    can_gate,
    pack_linear,
)
from tokenmill.backends.cpu.paths import KernelPath
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Tape
from tokenmill.backends.specs import Expert, ExpertsSpec
from tokenmill.weights.weight import Weight


@dataclass(frozen=True, slots=True)
class RoutedExperts:
    address: int
    width: int
    router: PackedLinear

    def __call__(self, x: Any, routed: Any, step: Tape) -> Any:
        return self.mix(x, self.router(routed))

    def mix(self, x: Any, logits: Any) -> Any:
        x.check_width(self.width)
        return x.tape.record(Kind.EXPERTS, self.address, x, x.like(self.width), second=logits)


def pack_experts(
    runtime: Runtime, path: KernelPath, spec: ExpertsSpec, experts: Iterable[Expert]
) -> RoutedExperts:
    pack = partial(pack_linear, runtime, path)

    def pack_expert(expert: Expert) -> abi.Expert:
        if expert.gate is None:
            gate, up = pack(expert.up, bias=expert.up_bias, activation=spec.activation), None
        elif can_gate(expert.gate, expert.up):
            gate = pack(
                expert.gate, expert.up, expert.gate_bias, spec.activation, up_bias=expert.up_bias
            )
            up = None
        else:
            gate = pack(expert.gate, bias=expert.gate_bias)
            up = pack(expert.up, bias=expert.up_bias).address
        return abi.Expert(gate.address, up, pack(expert.down, bias=expert.down_bias).address)

    num_experts = len(spec.router)
    router = pack(Weight(spec.router), bias=spec.router_bias)
    packed = [pack_expert(expert) for expert in experts]
    if len(packed) != num_experts or not 0 < spec.top_k <= num_experts:
        raise ValueError(f"A router that picks {spec.top_k} of {num_experts} got {len(packed)}.")
    layer = abi.Experts(
        experts=runtime.keep((abi.Expert * num_experts)(*packed)),
        scales=runtime.keep_floats(spec.expert_scales),
        num_experts=num_experts,
        top_k=spec.top_k,
        renormalizes=spec.renormalize,
        is_sigmoid=spec.scoring == "sigmoid",
        selection_bias=runtime.keep_floats(spec.selection_bias),
        num_groups=spec.num_groups,
        top_groups=spec.top_groups,
    )
    layer.activation, layer.alpha, layer.limit = activation_fields(spec.activation)
    return RoutedExperts(
        runtime.keep(layer), Matrix.from_address(packed[0].down).num_outputs, router
    )
