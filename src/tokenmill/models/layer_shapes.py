"""The sizes and switches of one layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.protocol import Activation, ClampedSwiglu
from tokenmill.models.rotary import Rope


@dataclass(frozen=True, slots=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    rope: Rope | None
    has_gate: bool = False
    sees_ahead: bool = False
    """Whether an image's tokens see each other."""
    keys_are_values: bool = False
    """Whether one projection gives both."""
    shared_layer: int | None = None
    """The earlier layer whose keys and values this one reads, having none of its own."""

    @property
    def head_order(self) -> Sequence[int]:
        return self.rope.head_order(self.head_dim) if self.rope else range(self.head_dim)

    @property
    def num_cached(self) -> int:
        """Numbers for each position."""
        return 2 * self.num_kv_heads * self.head_dim if self.shared_layer is None else 0

    @property
    def num_vectors(self) -> int:
        """The rows of the projections in, and the columns of the one out."""
        keys_and_values = self.num_cached // 2 if self.keys_are_values else self.num_cached
        return (2 + self.has_gate) * self.num_heads * self.head_dim + keys_and_values


@dataclass(frozen=True, slots=True)
class GatedDeltaShape:
    num_heads: int
    """Of values."""
    num_kv_heads: int
    """Of queries and keys, which value heads share as query heads do in attention."""
    key_dim: int
    value_dim: int
    kernel: int

    @property
    def state_numbers(self) -> int:
        channels = 2 * self.num_kv_heads * self.key_dim + self.num_heads * self.value_dim
        return self.num_heads * self.key_dim * self.value_dim + channels * (self.kernel - 1)

    @property
    def num_vectors(self) -> int:
        return 2 * self.num_kv_heads * self.key_dim + self.num_heads * (3 * self.value_dim + 2)


@dataclass(frozen=True, slots=True)
class ExpertsShape:
    count: int
    top_k: int
    size: int
    activation: Activation | ClampedSwiglu
    renormalize: bool
    has_own_norms: bool
    """Gemma 4's experts are a branch beside the MLP. Elsewhere an MLP is a shared expert."""


@dataclass(frozen=True, slots=True)
class LayerShape:
    attention: AttentionShape | GatedDeltaShape
    mlp_size: int
    """0 for a layer that only has routed experts."""
    experts: ExpertsShape | None = None

    @property
    def window(self) -> int | None:
        return self.attention.window if isinstance(self.attention, AttentionShape) else None
