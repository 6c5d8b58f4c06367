"""Rotary positions and their scalings. A position's angles never depend on the batch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tokenmill.backends.specs import Rotary
from tokenmill.models.config import Config, FamilyConfig, UnsupportedError


@dataclass(frozen=True, slots=True)
class Rope:
    """One `rope_parameters` entry of a config."""

    kind: str
    theta: float
    num_dims: int
    max_positions: int
    original_positions: int
    """The context that the model was trained for, before it was stretched."""
    options: Config = field(hash=False)
    sections: tuple[int, ...] = ()
    """M-RoPE: how many pairs turn by time, height and width."""
    query_growth: float = 0.0
    """Queries grow by this times the logarithm of how many original contexts have begun."""

    def __post_init__(self) -> None:
        if self.kind not in _SCALINGS:
            raise UnsupportedError(f"its rotary scaling is {self.kind!r}")
        if unread := self.options.keys() - _SCALINGS[self.kind][1]:
            raise UnsupportedError(f"its rotary scaling sets {', '.join(sorted(unread))}")
        if self.sections and self.kind == "proportional":
            raise UnsupportedError("its rotary scaling is 'proportional'")
        if self.num_dims % 2:
            raise UnsupportedError("it rotates an odd number of dimensions")
        self.tables(1)  # A missing or ill-typed option shows now, and not halfway through a load.

    @property
    def factor(self) -> float:
        return float(self.options.get("factor", self.max_positions / self.original_positions))

    @property
    def reach(self) -> int:
        """YaRN is often switched on with `max_position_embeddings` left as it was."""
        stretched = int(self.factor * self.original_positions) if self.kind == "yarn" else 0
        return max(self.max_positions, stretched)

    @property
    def sharpening(self) -> float:
        """What YaRN multiplies scores by in latent attention, where most dimensions never turn."""
        return self.yarn_gain(self.options.get("mscale_all_dim", 0)) ** 2

    def yarn_gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    @property
    def short_context(self) -> int | None:
        is_stretched = self.kind == "longrope" and self.original_positions < self.max_positions
        return self.original_positions if is_stretched else None

    def tables(self, context_length: int) -> Rotary:
        # Float32 throughout, as the models were trained: exact angles would be further off.
        exponents = torch.arange(0, self.num_dims, 2, dtype=torch.float32) / self.num_dims
        scaling = _SCALINGS[self.kind][0]
        frequencies, gain = scaling(self, 1.0 / self.theta**exponents, context_length)
        gain = self.options.get("attention_factor", gain)
        angles = torch.outer(torch.arange(context_length, dtype=torch.float32), frequencies)
        return Rotary(angles.cos().mul_(gain), angles.sin_().mul_(gain), self._axes())

    def head_order(self, head_dim: int) -> list[int] | None:
        """The order in which to keep the dimensions of queries and keys, unless it is their own.

        Pairs that never turn go last, which changes no score, and need no room in the tables.
        """
        if self.kind != "proportional":
            return None
        num_turning = len(self.tables(1).cos[0])
        return sorted(range(head_dim), key=lambda each: each % (head_dim // 2) >= num_turning)

    def query_scales(self, context_length: int) -> Tensor | None:
        if not self.query_growth:
            return None
        num_begun = torch.arange(context_length) // self.original_positions + 1
        return 1 + self.query_growth * num_begun.float().log()

    def _axes(self) -> Tensor | None:
        """The axes take turns. Time also gets the turns that the others have no pairs left for."""
        if not self.sections:
            return None
        _, height, width = self.sections
        axes = torch.zeros(self.num_dims // 2, dtype=torch.int32)
        axes[1 : 3 * height : 3], axes[2 : 3 * width : 3] = 1, 2
        return axes


def rope_parameters(config: FamilyConfig, default: Config | None = None) -> dict[str, Any]:
    """Before transformers 5, theta stood at the top level, and the rest in `rope_scaling`."""
    stated = config.written.get("rope_scaling") or config.written.get("rope_parameters")
    return _without_nulls((default or {}) if stated is None else stated)


def by_layer_type(parameters: dict[str, Any]) -> dict[str, Any]:
    if parameters.keys() - {"full_attention", "sliding_attention"}:
        raise UnsupportedError("its rope_parameters are not given for each kind of layer")
    return parameters


def read_rope(
    config: FamilyConfig, head_dim: int, parameters: Config, theta: float = 0, **extras: Any
) -> Rope:
    """`theta` is for parameters that name none, and `extras` are `Rope`'s last fields."""
    options, original = _without_nulls(parameters), "original_max_position_embeddings"
    kind = options.pop("rope_type", options.pop("type", "default"))
    fraction = options.pop("partial_rotary_factor", config["partial_rotary_factor"])
    if kind == "proportional":
        options["partial_rotary_factor"], fraction = fraction, 1
    elif fraction != 1 and "partial_rotary_factor" not in config.defaults:
        raise UnsupportedError("its config sets partial_rotary_factor")
    own_original = options.pop(original, config["max_position_embeddings"])
    return Rope(
        kind=kind,
        theta=options.pop("rope_theta", theta or config["rope_theta"]),
        num_dims=int(head_dim * fraction),
        max_positions=config["max_position_embeddings"],
        original_positions=config.written.get(original) or config.get(original) or own_original,
        options=options,
        **extras,
    )


def read_mrope(config: FamilyConfig, head_dim: int, usual_sections: tuple[int, ...]) -> Rope:
    options = rope_parameters(config)
    if not options.pop("mrope_interleaved", True):
        raise UnsupportedError("its mrope_interleaved is off")
    sections = tuple(options.pop("mrope_section", usual_sections))
    return read_rope(config, head_dim, options, sections=sections)


def _without_nulls(parameters: Config) -> dict[str, Any]:
    return {key: value for key, value in parameters.items() if value is not None}


Scaled = tuple[Tensor, float]
"""Each pair's radians per position, and a gain on queries and keys."""


def _unscaled(rope: Rope, frequencies: Tensor, context_length: int) -> Scaled:
    return frequencies, 1.0


def _linear(rope: Rope, frequencies: Tensor, context_length: int) -> Scaled:
    return frequencies / rope.options["factor"], 1.0


def _proportional(rope: Rope, frequencies: Tensor, context_length: int) -> Scaled:
    """Only the quickest pairs turn, as they would if all did."""
    num_turning = int(rope.options.get("partial_rotary_factor", 1) * len(frequencies))
    if num_turning < 1:
        raise ValueError("partial_rotary_factor leaves no pair to turn")
    return frequencies[:num_turning] / rope.options.get("factor", 1), 1.0


def _llama3(rope: Rope, frequencies: Tensor, context_length: int) -> Scaled:
    """Slows the pairs that turn only a few times in the original context."""
    few, many = rope.options["low_freq_factor"], rope.options["high_freq_factor"]
    turns = frequencies * (rope.original_positions / math.tau)
    kept = ((turns - few) / (many - few or 1e-9)).clamp(0, 1)
    return torch.lerp(frequencies / rope.factor, frequencies, kept), 1.0


def _yarn(rope: Rope, frequencies: Tensor, context_length: int) -> Scaled:
    """As `_llama3`, but blends by pair and not by turns, and sharpens attention."""
    options, gain = rope.options, rope.yarn_gain

    def pair_that_turns(times: float) -> float:
        radians_per_position = times * math.tau / rope.original_positions
        return -math.log(radians_per_position, rope.theta) * rope.num_dims / 2

    first = pair_that_turns(options.get("beta_fast") or 32)
    last = pair_that_turns(options.get("beta_slow") or 1)
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.num_dims - 1)
    slowed = ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)
    blended = torch.lerp(frequencies, frequencies / rope.factor, slowed)
    if options.get("mscale") and options.get("mscale_all_dim"):
        return blended, gain(options["mscale"]) / gain(options["mscale_all_dim"])
    return blended, gain(1)


def _longrope(rope: Rope, frequencies: Tensor, context_length: int) -> Scaled:
    """The served context picks the factors, where transformers asks the longest sequence."""
    is_long = context_length > rope.original_positions
    factors = torch.tensor(rope.options["long_factor" if is_long else "short_factor"])
    if factors.shape != frequencies.shape:
        raise ValueError(f"longrope needs {len(frequencies)} factors")
    gain = math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_positions))
    return frequencies / factors, gain


_SCALINGS: Mapping[str, tuple[Callable[[Rope, Tensor, int], Scaled], set[str]]] = {
    "default": (_unscaled, set()),
    # It only scales past `max_position_embeddings`, where the served context ends.
    "dynamic": (_unscaled, {"factor"}),
    "linear": (_linear, {"factor"}),
    "proportional": (_proportional, {"factor", "partial_rotary_factor"}),
    "llama3": (_llama3, {"factor", "low_freq_factor", "high_freq_factor"}),
    "yarn": (
        _yarn,
        {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate"}
        | {"mscale", "mscale_all_dim"}
        | {"finetuned"},  # Published configs have this, and it only matters to dynamic YaRN.
    ),
    "longrope": (_longrope, {"factor", "attention_factor", "short_factor", "long_factor"}),
}
"""Each scaling, and the options that it accepts."""
