"""What each kind of layer computes, with its sizes and its small weights."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tokenmill.weights.weight import AnyWeight, LoraWeights

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]
Scoring = Literal["softmax", "sigmoid"]


@dataclass(frozen=True, slots=True)
class NormWeights:
    """RMS norm, or layer norm when `centered`."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Rotary:
    """Float32 `[positions, n]` tables, shared by layers. Pairs dimension `i` with `i + n`.

    Dimensions from `2 * n` on pass through.
    """

    cos: Tensor
    sin: Tensor
    axes: Tensor | None = None
    """M-RoPE: int32 `[n]`, the column of `Batch.rotary_positions` by which each pair turns.

    Without either, every pair turns by the row's position.
    """


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    """A query sees this many positions, its own included."""
    soft_cap: float | None = None
    query_norm: NormWeights | None = None
    key_norm: NormWeights | None = None
    """Both are RMS norms over each head, before the rotation."""
    kv_cache_dtype: torch.dtype = torch.float16
    """Of the 16-bit types, only `cpu` follows this, where it has the instructions.

    With int8, every back end keeps each head's key, once rotated, and its value as integers with
    a scale of their own for each position: the largest magnitude over 127.
    """
    value_norm: NormWeights | None = None
    """An RMS norm over each head, before it is cached."""
    sinks: Tensor | None = None
    """`[num_heads]`: one more score in each head's softmax, not scaled or capped, with no value."""
    query_scales: Tensor | None = None
    """Float32 `[positions]`, shared by layers. Multiplies the query at each position."""
    is_bidirectional: bool = False
    """Whether rows see up to `Batch.last_visible`. A window still begins where it did."""
    skips_first: bool = False
    """Whether later rows do not see position 0. Not with a window, or where rows see ahead."""
    distance_bias: Tensor | None = None
    """Only for `packed_attention`, and shared by layers: `[num_heads, 2 * n + 1]`. Column `n + d`
    is added to the scaled score of a key that lies `d` before its query."""
    latent_dim: int = 0
    """If not 0, the last so many numbers of the one key head are also the value, and are given
    and cached once. It is a power of two from 64 to 512. Such a layer has a `value_norm` for them,
    a `rotary` that turns all the others, a cache of 16 bits, and no other option but
    `skips_first`."""

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def num_inputs(self) -> int:
        """The width of a row of queries, keys and values."""
        return (self.num_heads + (1 if self.latent_dim else 2 * self.num_kv_heads)) * self.head_dim


@dataclass(frozen=True, slots=True)
class QkNormSpec:
    """RMS norms over all of a row's queries and over all of its keys. Its values pass through."""

    weight: Tensor
    """For this rank's queries, and then for its keys, which are as many as its values."""
    eps: float
    num_queries: int
    shares: tuple[float, float]
    """What the square of one query, and of one key, adds to the mean over all ranks."""


@dataclass(frozen=True, slots=True)
class Expert:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`. Formats may differ."""

    gate: AnyWeight | None
    up: AnyWeight
    down: AnyWeight
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def matrices(self) -> list[tuple[AnyWeight, Tensor | None]]:
        """The two or three, each with its bias."""
        gate = [] if self.gate is None else [(self.gate, self.gate_bias)]
        return [*gate, (self.up, self.up_bias), (self.down, self.down_bias)]


@dataclass(frozen=True, slots=True)
class ClampedSwiglu:
    """`g * sigmoid(alpha * g) * (u + 1)`, for `g = min(gate, limit)` and `u` within the limit."""

    alpha: float
    limit: float


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """A row's result is a weighted sum over the `top_k` experts that rank highest.

    Among equals the lowest index wins. Logits, biases, weights and the sum are float32, and the
    order of the sum depends on the row alone.
    """

    router: Tensor
    """`[num_experts, width of what it reads]`, in floats."""
    top_k: int
    activation: Activation | ClampedSwiglu
    router_bias: Tensor | None = None
    renormalize: bool = True
    """Whether the chosen experts' weights are made to add up to 1."""
    expert_scales: Tensor | None = None
    """`[num_experts]`. Multiplies each one's weight, last."""
    scoring: Scoring = "softmax"
    """What makes weights of the logits. Experts rank by weight."""
    selection_bias: Tensor | None = None
    """`[num_experts]`. Added to each sigmoid for the ranking, and not for the weight."""
    num_groups: int = 1
    top_groups: int = 1
    """Experts lie in equal groups of neighbours, and a row chooses only within so many. A group
    ranks as its best expert, or with "sigmoid" as the sum of its best two."""


@dataclass(frozen=True, slots=True)
class ShortConvSpec:
    """`c * convolution(b * v)`, of each channel over the last rows, for a row of v, b and c.

    A sequence's state is the convolution's last `kernel - 1` inputs, in float32.
    """

    convolution: Tensor
    """`[channels, kernel]`. The last tap is for the row itself."""
    convolution_bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class ScanSpec:
    """What Gated DeltaNet and Mamba-2 share between their projections. All of it is float32.

    A row begins with q and k by key head, and v and z by value head. It ends with one a for each
    value head. Value head `h` uses key head `h // (value / key heads)`.

        q, k, v = silu(convolution of each channel of q, k, v over the last rows)
        time = softplus(a + time_bias)
        S *= exp(decay_rates * time)     S is [key_dim, value_dim]

    A sequence's state is each value head's S and the convolution's last `kernel - 1` inputs.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor
    """`[channels of q, k and v, kernel]`. The last tap is for the row itself."""
    decay_rates: Tensor
    """`[num_value_heads]`, negative."""
    time_bias: Tensor
    norm: NormWeights
    convolution_bias: Tensor | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class GatedDeltaSpec(ScanSpec):
    """Between z and a, a row has one b for each value head. The RMS norm is over each value head.

    q, k = each over sqrt(its sum of squares + 1e-6), and q over sqrt(key_dim) too
    S += outer(k, sigmoid(b) * (v - k @ S))
    result = norm(q @ S) * silu(z)
    """


@dataclass(frozen=True, slots=True)
class Mamba2Spec(ScanSpec):
    """Mamba calls q, k and v C, B and x, and a key head a group. The RMS norm is over each group's
    values, with a weight for every value of the row.

        S += outer(k, time * v)
        result = norm((q @ S + skips * v) * silu(z))
    """

    skips: Tensor
    """`[num_value_heads]`."""


RecurrentSpec = ShortConvSpec | GatedDeltaSpec | Mamba2Spec


@dataclass(frozen=True, slots=True)
class LoraSpec:
    widths: tuple[int, ...]
    """The outputs of each part that has factors of its own: q, k and v, or gate and up."""
    num_slots: int
    max_rank: int


class LoraFactors(NamedTuple):
    """As `LoraWeights`, in float32 and with the scale in `b`. The rank is at least 1."""

    a: Tensor
    b: Tensor
    gains: Tensor | None = None
    shifts: Tensor | None = None

    @classmethod
    def of(
        cls, weights: LoraWeights, rows: slice | Tensor = slice(None), columns: slice = slice(None)
    ) -> "LoraFactors":
        """With some of the columns it gives a term of a sum, and the first term has the shifts."""
        a, b = weights.a[:, columns].float(), weights.b[rows].float() * weights.scale
        if weights.gains is None or weights.shifts is None:
            return cls(a, b)
        return cls(a, b, weights.gains[rows], weights.shifts[rows] * (not columns.start))
