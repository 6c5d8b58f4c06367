"""Feed-forward blocks. Each gives this rank's term of a sum over ranks: `[rows, hidden_size]`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from tokenmill.backends.protocol import ClampedSwiglu, Expert, ExpertsSpec, Step
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice

_EXPERT_BLOCK = 32
"""Quantized groups are multiples of this, and an expert is too narrow to pad cheaply."""


class Mlp:
    """`down(activation(gate(x)) * up(x))`. One name in `into` means that the two are stacked."""

    def __init__(
        self,
        build: Builder,
        size: int = 0,
        into: Sequence[str] = ("gate_proj", "up_proj"),
        out: str = "down_proj",
    ) -> None:
        size = size or build.config.size("intermediate_size")
        part = size, build.split(size, "MLP channels")
        self._gate_up = build.gated_linear(build.rows(into, part, part), build.config.activation)
        self._down = build.linear(build.columns(out, *part))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._gate_up(x, step), step)


class PlainMlp:
    """`down(activation(up(x)))`, with biases."""

    def __init__(self, build: Builder, up: str, down: str, size: int = 0) -> None:
        size = size or build.config.size("intermediate_size")
        part = size, build.split(size, "MLP channels")
        self._up = build.linear(build.rows([up], part), True, build.config.activation)
        self._down = build.linear(build.columns(down, *part), has_bias=build.shard.is_first)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._up(x, step), step)


class Experts:
    """Routed MLPs. Every rank has a slice of every one, so routing gives all the same work."""

    def __init__(
        self,
        build: Builder,
        router: str,
        size_key: str = "intermediate_size",
        *,
        activation: ClampedSwiglu | None = None,
        has_biases: bool = False,
        scales: str | None = None,
    ) -> None:
        config = build.config
        count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
        if top_k > count:
            raise ValueError(f"each token is to use {top_k} of {count} experts")
        size = config.size(size_key)
        own = build.split(size, "channels in an expert", _EXPERT_BLOCK)
        for each in _slices(build.at("experts.0"), size, own):
            build.sizes.count(replace(each, copies=count, active_copies=top_k))
        spec = ExpertsSpec(
            router=build.float_matrix(router, count),
            top_k=top_k,
            activation=activation or config.activation,
            router_bias=build.floats(f"{router}.bias", count).float() if has_biases else None,
            renormalize=bool(config.get("norm_topk_prob", True)),
            expert_scales=build.floats(scales, count).float() if scales else None,
        )
        self._layer = build.backend.experts(spec, _experts(build, count, size, own, has_biases))

    def __call__(self, x: Tensor, step: Step, routed: Tensor | None = None) -> Tensor:
        """The router reads `routed`, or else `x`."""
        return self._layer(x, x if routed is None else routed, step)


def _slices(build: Builder, size: int, own: range) -> list[Slice]:
    into = build.rows(["gate_proj", "up_proj"], (size, own), (size, own))
    return [replace(each, role="expert") for each in into + build.columns("down_proj", size, own)]


def _experts(
    layer: Builder, count: int, size: int, own: range, has_biases: bool
) -> Iterator[Expert]:
    for index in range(count):
        build = layer.at(f"experts.{index}")
        gate, up, down = build.weights(_slices(build, size, own))
        if not has_biases:
            yield Expert(gate, up, down)
            continue
        biases = (build.floats(f"{name}_proj.bias", size) for name in ("gate", "up"))
        gate_bias, up_bias = (bias[own.start : own.stop] for bias in biases)
        down_bias = build.floats("down_proj.bias", build.hidden_size)
        counted_once = down_bias if build.shard.is_first else None
        yield Expert(gate, up, down, gate_bias, up_bias, counted_once)
