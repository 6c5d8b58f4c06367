"""Feed-forward blocks. Each gives this rank's term of a sum over ranks: `[rows, hidden_size]`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.backends.protocol import Experts as Routed
from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import ClampedSwiglu, Expert, ExpertsSpec, LoraSpec, Scoring
from tokenmill.models.config import Config, FamilyConfig
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice

_EXPERT_BLOCK = 32
"""Quantized groups are multiples of this, and an expert is too narrow to pad cheaply."""

ROUTING_KEYS: Config = {
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
}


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
    """`down(activation(up(x)))`."""

    def __init__(
        self, build: Builder, up: str, down: str, size: int = 0, has_bias: bool = True
    ) -> None:
        size = size or build.config.size("intermediate_size")
        part = size, build.split(size, "MLP channels")
        self._up = build.linear(build.rows([up], part), has_bias, build.config.activation)
        self._down = build.linear(build.columns(down, *part), has_bias and build.shard.is_first)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._up(x, step), step)


class Experts:
    """Routed MLPs. Every rank has a slice of every one, so routing gives all the same work.

    It follows those of `ROUTING_KEYS` that the family has among its defaults. `scales` and
    `selection_bias` name tensors. `width` is that of the experts' rows, if not the hidden size.
    """

    def __init__(
        self,
        build: Builder,
        router: str,
        size_key: str = "intermediate_size",
        *,
        activation: ClampedSwiglu | None = None,
        has_biases: bool = False,
        scales: str | None = None,
        scoring: Scoring = "softmax",
        selection_bias: str | None = None,
        is_gated: bool = True,
        width: int = 0,
    ) -> None:
        config = build.config
        count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
        num_groups, top_groups = _groups(config, count, top_k, scoring)
        size = config.size(size_key)
        own = build.split(size, "channels in an expert", _EXPERT_BLOCK)
        into = ["gate_proj"] * is_gated + ["up_proj"]

        def slices_of(index: int) -> list[Slice]:
            inner = build.at(f"experts.{index}")
            inner.hidden_size = width or build.hidden_size
            slices = inner.rows(into, *[(size, own)] * len(into))
            slices += inner.columns("down_proj", size, own)
            return [replace(each, role="expert") for each in slices]

        def vector(name: str | None) -> Tensor | None:
            return build.floats(name, count).float() if name else None

        for each in slices_of(0):
            build.sizes.count(replace(each, copies=count, active_copies=top_k))
        scale = float(config.get("routed_scaling_factor") or 1)
        spec = ExpertsSpec(
            router=build.float_matrix(router, count),
            top_k=top_k,
            activation=activation or config.activation,
            router_bias=vector(f"{router}.bias" if has_biases else None),
            renormalize=bool(config.get("norm_topk_prob", True)),
            expert_scales=vector(scales) if scale == 1 else torch.full((count,), scale),
            scoring=scoring,
            selection_bias=vector(selection_bias),
            num_groups=num_groups,
            top_groups=top_groups,
        )
        experts = (_read_expert(build, slices_of(index), has_biases) for index in range(count))
        layer = build.backend.experts(spec, experts)
        self._layer = _with_slots(build, layer, router, slices_of(0), count)

    def __call__(self, x: Tensor, step: Step, routed: Tensor | None = None) -> Tensor:
        """The router reads `routed`, or else `x`."""
        return self._layer(x, x if routed is None else routed, step)


def deepseek_feed_forward(
    build: Builder, index: int, scoring: Scoring = "sigmoid"
) -> Callable[[Tensor, Step], Tensor]:
    """An MLP in the first layers. Then routed experts, and some that all tokens use."""
    config, build = build.config, build.at("mlp")
    if index < config["first_k_dense_replace"]:
        return Mlp(build)
    size_key = "moe_intermediate_size"
    bias = "gate.e_score_correction_bias" if scoring == "sigmoid" else None
    routed = Experts(build, "gate", size_key, scoring=scoring, selection_bias=bias)
    if not config["n_shared_experts"]:
        return routed
    size = config.size(size_key) * config.size("n_shared_experts")
    shared, add = Mlp(build.at("shared_experts"), size), build.ops.add
    return lambda x, step: add(shared(x, step), routed(x, step))


def _with_slots(
    build: Builder, layer: Routed, router: str, first: list[Slice], count: int
) -> Routed:
    """`first` has the matrices of expert 0."""
    adapted, for_router = None, LoraSpec((count,), *build.lora_slots)
    if for_router.num_slots:
        widths = tuple(len(each.rows) for each in first)
        spec = LoraSpec(widths, for_router.num_slots, build.expert_lora_rank)
        adapted = build.backend.lora_experts(layer, for_router, spec)
    build.adapt(adapted and adapted.router, build.rows([router], (count, range(count))))
    # Directly, since a model has tens of thousands, and this runs for each look at its config.
    every = [
        Slice(e.module.replace("experts.0.", f"experts.{index}."), e.shape, e.rows, e.columns)
        for index in range(count)
        for e in first
    ]
    build.adapt(adapted, every)
    return adapted or layer


def _groups(config: FamilyConfig, count: int, top_k: int, scoring: Scoring) -> tuple[int, int]:
    """How many groups the experts lie in, and how many of those a token chooses from."""
    total, kept = (config.size(key, 1) for key in ("n_group", "topk_group"))
    if kept >= total:
        total = kept = 1
    elif count % total or count // total < (2 if scoring == "sigmoid" else 1):
        raise ValueError(f"{count} experts cannot form {total} groups")
    if top_k > (within_reach := count // total * kept):
        raise ValueError(f"each token is to use {top_k} of {within_reach} experts")
    return total, kept


def _read_expert(build: Builder, slices: list[Slice], has_biases: bool) -> Expert:
    *gate, up, down = build.weights(slices)
    if not has_biases:
        return Expert(gate[0] if gate else None, up, down)
    gate_bias, up_bias, down_bias = (build.bias([each]) for each in slices)
    counted_once = down_bias if build.shard.is_first else None
    return Expert(gate[0], up, down, gate_bias, up_bias, counted_once)
