"""The operations that a decoder is written against.

A back end is a factory of layers. Each factory takes weights on the CPU, each in a format of its
own, and keeps a copy in its own layout; it holds no reference to what it was given. Activations are
`[rows, width]` tensors that only the back end's layers may touch, because a back end may run the
forward function once to record it and replay that for every step.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.specs import (
    Activation,
    AttentionSpec,
    Expert,
    ExpertsSpec,
    LoraFactors,
    LoraSpec,
    NormWeights,
    QkNormSpec,
    RecurrentSpec,
)
from tokenmill.backends.step import (
    Batch,
    CacheBudget,
    PendingTokens,
    Samples,
    SamplingMetadata,
    StepLimits,
    Token,
)
from tokenmill.weights.weight import AnyWeight, WeightFormat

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
