"""The operations that a decoder is written against.

A back end is a factory of layers. Each factory takes weights on the CPU, each in a format of its
own, and keeps a copy in its own layout; it holds no reference to what it was given. Activations are
`[rows, width]` tensors that only the back end's layers may touch, because a back end may run the
forward function once to record it and replay that for every step.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.step import (
    Batch,
    CacheBudget,
    PendingTokens,
    Samples,
    SamplingMetadata,
    StepLimits,
    Token,
)
from tokenmill.weights.weight import AnyWeight, LoraWeights, WeightFormat

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]
Scoring = Literal["softmax", "sigmoid"]

Step = Any
"""A back end's own form of a `Batch`. The decoder only passes it on."""

Forward = Callable[[Step], Tensor]
"""Runs the whole model and gives the float32 logits of the step's logit rows."""

Launch = Callable[[Batch, Samples], PendingTokens]
"""Starts a step. Raises `MemoryError` when out of memory, `DeviceLostError` when none can run."""

Pause = Callable[[], None]
"""Called between the parts of an encoder's step. It may raise, or run one other step."""

Encode = Callable[[Batch, Pause], NDArray[np.float32]]
"""Gives the hidden states of a `packed_batch`'s logit rows. No sequence changes another's bits."""

Linear = Callable[[Tensor], Tensor]
Embedding = Callable[[Step], Tensor]
Attention = Callable[[Tensor, Step], Tensor]

PerHeadLinear = Callable[[Tensor, Tensor | None], Tensor]
"""`(x, the num_after numbers to put after its result)`."""

Experts = Callable[[Tensor, Tensor, Step], Tensor]
"""`(x, what the router reads, step)`. The first two are one tensor in most families."""

Norm = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""`(x, residual)` to `(norm(x + residual), x + residual)`. Both arguments may be overwritten."""


@dataclass(frozen=True, slots=True)
class BackendOptions:
    name: Literal["auto", "cuda", "cpu", "reference"] = "auto"
    batch_invariant: bool = False
    """On `cuda`, our own matmul in place of cuBLAS."""
    threads: int | None = None
    """On the CPU; None follows the container's limit."""
    device_index: int = 0
    max_loras: int = 0
    """Slots for adapters. With none, the decoder never calls `Backend.lora`."""
    max_lora_rank: int = 128
    max_expert_lora_rank: int | None = None
    """A lower limit for experts, whose slots are large. It may be 0."""

    @property
    def expert_lora_rank(self) -> int:
        own = self.max_expert_lora_rank
        return self.max_lora_rank if own is None else min(own, self.max_lora_rank)

    @property
    def device(self) -> torch.device:
        has_gpu = self.name != "cpu" and torch.cuda.is_available()
        return torch.device("cuda", self.device_index) if has_gpu else torch.device("cpu")


@dataclass(frozen=True, slots=True)
class Layout:
    """How a back end keeps the weights of one format."""

    name: str
    bits: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Layout":
        return cls(str(dtype).removeprefix("torch."), 8 * dtype.itemsize)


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


class LoraSlots(Protocol):
    """A layer that adds each row's adapter, by `Batch.adapter_slots` and times the row's scale.

    A row with no slot, and a part with no factors, keeps the bits of the plain layer.
    """

    def prepare(self, parts: Sequence[LoraFactors | None]) -> Any:
        """Does the slow work, on any thread. The result's memory is freed with it."""

    def load(self, slot: int, prepared: Any | None) -> None:
        """Replaces all that the slot held, after any step in flight. None empties it."""


class LoraLinear(LoraSlots, Protocol):
    """Adapts each part before the activation or the cap, and after the bias."""

    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class LoraEmbedding(LoraSlots, Protocol):
    """Adapts the table, with one part and no gains. Rows that are not looked up get nothing."""

    def __call__(self, step: Step) -> Tensor: ...


class LoraExperts(LoraSlots, Protocol):
    """Its parts are each expert's `matrices` in turn. Neither they nor the router have gains."""

    @property
    def router(self) -> LoraSlots: ...

    def __call__(self, x: Tensor, routed: Tensor, step: Step) -> Tensor: ...


class HiddenStates(Protocol):
    """A row of numbers for each position, in the pages of the cache and rounded to 16 bits."""

    def keep(self, x: Tensor, step: Step) -> None: ...

    def previous(self, step: Step) -> Tensor:
        """For each row, what was kept at the position before its own. Position 0 gets zeros."""


class Stack(Protocol):
    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor | None = None, gate: Activation | None = None
    ) -> Tensor:
        """Gives `[n * k, out]`: each of `[n, k]` ids' row of `x`, times the matrix that it names.

        `x` has `n` or `n * k` rows. With a weight for each id it gives the `n` weighted sums.
        With `gate`, a product is `gate(its first half) * its second half`.
        """


class PagedLayers(Protocol):
    """Layers of attention, each from queries, keys and values side by side. All keep every page."""

    @property
    def layers(self) -> Sequence[Linear]: ...

    @property
    def page_bytes(self) -> int: ...

    def open(self, num_pages: int) -> None:
        """Gives them a new cache."""


class Eager(Protocol):
    """A back end's layers as functions of torch's tensors, for a forward pass that torch runs.

    They take any number of rows, on one thread at a time, and give new tensors.
    """

    def function(self, layers: Linear, width: int) -> Linear:
        """For layers that take each row alone: from `[..., width]` to a result of the same type."""

    def lookup(self, embedding: Embedding) -> Linear:
        """From `[n]` ids to their rows, for an embedding with no positions and no given part."""

    def stack(self, weights: Iterable[AnyWeight], count: int) -> Stack:
        """Takes one matrix at a time. All have the shape and format of the first."""

    def attention(self, specs: Sequence[AttentionSpec]) -> PagedLayers | None:
        """Each takes all the rows of the running step. None leaves attention to torch."""

    def sample(self, logits: Tensor, samples: Sequence[SamplingMetadata]) -> list[Token]:
        """As `backends.sampler.sample`, after a step has run."""

    def running(self, batch: Batch | None = None) -> AbstractContextManager[object]:
        """Surrounds a forward pass, whose results are ready after it. `attention` needs `batch`."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """For the log: the device and the kernels in use."""

    @property
    def device(self) -> torch.device: ...

    @property
    def limits(self) -> StepLimits: ...

    def layout(self, weight_format: WeightFormat) -> Layout: ...

    def free_bytes(self) -> int:
        """Memory that is free now on the device, within the container's limit."""

    def linear(
        self,
        weight: AnyWeight | Sequence[AnyWeight],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        """`activation(x @ weight.T + bias)`, for a weight of `[out, in]`.

        Several weights are the rows of one, in parts that could not be joined.
        """

    def gated_linear(self, gate: AnyWeight, up: AnyWeight, activation: Activation) -> Linear:
        """`activation(x @ gate.T) * (x @ up.T)`. The two may differ in format."""

    def per_head_linear(
        self, weights: Sequence[AnyWeight], num_passed: int = 0, num_after: int = 0
    ) -> PerHeadLinear:
        """Multiplies each head by its own weight, but for its first `num_passed` numbers, which
        stay in front. The weights have one shape, with a multiple of 32 outputs."""

    def lora(self, layer: Linear, spec: LoraSpec) -> LoraLinear:
        """Takes the place of a result of `linear`, `gated_linear` or `head`."""

    def lora_embedding(self, layer: Embedding, spec: LoraSpec) -> LoraEmbedding:
        """Takes the place of a result of `embedding` that has a `given_part`."""

    def experts(self, spec: ExpertsSpec, experts: Iterable[Expert]) -> Experts:
        """Takes one expert at a time. All have the shapes and formats of the first."""

    def lora_experts(self, layer: Experts, router: LoraSpec, spec: LoraSpec) -> LoraExperts:
        """Takes the place of a result of `experts`. `spec` has the widths of one expert."""

    def head(self, weight: AnyWeight, soft_cap: float | None = None) -> Linear:
        """The output layer, with float32 results."""

    def embedding(
        self,
        table: AnyWeight | Linear,
        scale: float = 1.0,
        positions: Tensor | None = None,
        given_part: int | None = 0,
    ) -> Embedding:
        """`table[id] * scale + positions[position]`. Pass the result of `head` to share its table.

        An id outside the table gives zeros. `Batch.embeddings` replace the first term. They hold
        one or more parts side by side, each as wide as the table, and this layer takes
        `given_part`. With None it takes none, and looks those rows' ids up as any other.
        """

    def norm(self, weights: NormWeights) -> Norm: ...

    def qk_norm(self, spec: QkNormSpec, add_up: Linear) -> Linear:
        """`add_up` sums this rank's float32 `[rows, 2]` terms of the two means over all ranks."""

    def attention(self, spec: AttentionSpec, shared: Attention | None = None) -> Attention:
        """Takes queries, keys and values side by side, and caches the keys and values.

        With `shared`, an earlier layer with the same heads and window, it takes only queries and
        reads that layer's cache. Layers may differ in their heads, which are up to 512 wide.
        """

    def fill_cache(self, layer: Attention, qkv: Tensor, step: Step) -> None:
        """Caches the keys and values as a result of `attention` would, and attends to nothing."""

    def hidden_states(self, width: int) -> HiddenStates:
        """Neither of its methods can follow `logit_rows`."""

    def packed_attention(self, spec: AttentionSpec) -> Attention:
        """For `compile_encoder`: as `attention`, over whole sequences and with no cache.

        Rows turn by their place in the sequence. A bidirectional layer sees all of it, or as far
        ahead as its window reaches back. It has no cap, sinks, query scales, value norm or M-RoPE.
        """

    def recurrent(self, spec: RecurrentSpec) -> Attention:
        """Goes on from `Batch.state_reads`, and fills the slots of `Batch.state_writes`."""

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        """`(x + y) * scale`, or `x * scale`. Both arguments stay as they are."""

    def gate(self, x: Tensor, gates: Tensor, activation: Activation | Literal["sigmoid"]) -> Tensor:
        """`x * activation(gates)`, for gates as wide as `x` or 1 wide. Both stay as they are."""

    def logit_rows(self, x: Tensor, step: Step) -> Tensor:
        """Keeps the rows whose logits are wanted. All later layers take only those rows.

        Neither `attention`, `recurrent` nor `embedding` can follow.
        """

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        """Calls `exchange(x)` on every step, which gives as many rows, `width` wide."""

    def check(self, vocab_size: int) -> str | None:
        """Tries the kernels of the layers made so far. Gives any reason to distrust them."""

    def cache_budget(self, forward: Forward, context_length: int) -> CacheBudget:
        """The room beside the largest step, and the costs of all layers made so far."""

    def compile(
        self,
        forward: Forward,
        num_pages: int,
        context_length: int,
        num_window_pages: int | None = None,
        num_states: int = 0,
    ) -> Launch:
        """Allocates the cache and does all one-time work, so that no step pauses for it.

        None gives the layers with a window `num_pages` too.
        """

    def compile_draft(self, forward: Forward) -> Launch:
        """A second pass over the same cache, for steps within `StepLimits.for_drafts`.

        Called before `cache_budget`, and its result only after `compile`. It has neither adapters
        nor recurrent layers, and `Batch.carried` means its own last step.
        """

    def compile_encoder(self, forward: Forward, max_rows: int) -> Encode:
        """In place of `compile`, for a forward pass that gives the logit rows' hidden states."""

    def eager(self) -> Eager:
        """In place of `compile`, for a forward pass that torch runs."""

    def close(self) -> None:
        """Ends the back end's threads."""
