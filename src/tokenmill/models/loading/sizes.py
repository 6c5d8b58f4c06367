"""What blocks state of themselves as they are built. All sizes of a model are sums of these."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.models.protocol import KVCacheSpec


@dataclass(frozen=True, slots=True)
class Slice:
    """The rows and columns of a stored matrix that one rank holds."""

    module: str
    shape: tuple[int, int]
    """`(out, in)` of the whole matrix."""
    rows: Sequence[int]
    columns: range
    role: Literal["projection", "expert", "table", "floats"] = "projection"
    """Adapters target projections, and `floats` are never quantized."""
    copies: int = 1
    """One expert's slice stands for those of all."""
    active_copies: int = 1
    """How many of them a token is multiplied by in the layers."""

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


@dataclass(frozen=True, slots=True)
class LayerCache:
    """What one layer keeps of a sequence."""

    spec: KVCacheSpec
    per_token: int = 0
    """How many numbers each position takes."""
    vectors_per_token: int = 0
    """In int8, each vector has a scale. Numbers that lie in none cannot be kept in int8."""
    window: int | None = None
    state_numbers: int = 0
    """How many numbers one sequence's float32 state holds."""
    attention_cost: int = 0
    """Products for each position that a token sees: a query by a key, a weight by a value."""


@dataclass(slots=True)
class Sizes:
    """Norms, biases and convolutions are not counted, being under a thousandth of the whole."""

    stated_positions: int
    reaches: list[int] = field(default_factory=list)
    """How far each layer's rotary positions go."""
    short_context: int | None = None
    """The length past which LongRoPE turns every position by other angles."""
    slices: dict[tuple[str, int, int], Slice] = field(default_factory=dict)
    adapter_shapes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """(out, in) of each whole matrix that can have slots for adapters."""
    caches: list[LayerCache] = field(default_factory=list)
    narrowest: tuple[int, str] = (sys.maxsize, "")
    """The smallest count that ranks share out, and what it counts."""

    def count(self, *slices: Slice) -> None:
        """A slice that serves twice counts once."""
        self.slices |= {(e.module, e.rows[0], e.columns.start): e for e in slices}

    @property
    def max_positions(self) -> int:
        return min(self.reaches, default=self.stated_positions)

    @property
    def num_weights(self) -> int:
        return sum(each.size * each.copies for each in self.slices.values())

    @property
    def num_active_weights(self) -> int:
        return sum(each.size * each.active_copies for each in self.slices.values())

    @property
    def cached_per_token(self) -> int:
        return sum(cache.per_token for cache in self.caches)

    @property
    def attention_cost(self) -> int:
        return sum(cache.attention_cost for cache in self.caches)
