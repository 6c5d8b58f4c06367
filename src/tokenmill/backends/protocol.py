"""The operations that a decoder is written against.

A back end is a factory of layers. Each factory takes weights on the CPU, each in a format of its
own, and keeps a copy in its own layout; it holds no reference to what it was given. Activations are
`[rows, width]` tensors that only the back end's layers may touch, because a back end may run the
forward function once to record it and replay that for every step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from tokenmill.backends.step import Batch, PendingTokens, Samples, StepLimits
from tokenmill.weights.weight import Weight, WeightFormat

Activation = Literal["silu", "gelu_tanh"]

Step = Any
"""A back end's own form of a `Batch`. The decoder only passes it on."""

Forward = Callable[[Step], Tensor]
"""Runs the whole model and gives the float32 logits of the step's logit rows."""

Launch = Callable[[Batch, Samples], PendingTokens]
"""Starts a step. Raises `MemoryError` when out of memory, `DeviceLostError` when none can run."""

Linear = Callable[[Tensor], Tensor]
Embedding = Callable[[Step], Tensor]
Attention = Callable[[Tensor, Step], Tensor]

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
    """`cpu` follows this where it has the instructions. `cuda` and `reference` have one type."""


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
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        """`activation(x @ weight.T + bias)`, for a weight of `[out, in]`."""

    def gated_linear(self, gate: Weight, up: Weight, activation: Activation) -> Linear:
        """`activation(x @ gate.T) * (x @ up.T)`."""

    def head(self, weight: Weight, soft_cap: float | None = None) -> Linear:
        """The output layer, with float32 results."""

    def embedding(
        self, table: Weight | Linear, scale: float = 1.0, positions: Tensor | None = None
    ) -> Embedding:
        """`table[id] * scale + positions[position]`. Pass the result of `head` to share its table.

        An id outside the table gives zeros. `Batch.embeddings` replace the first term.
        """

    def norm(self, weights: NormWeights) -> Norm: ...

    def attention(self, spec: AttentionSpec) -> Attention:
        """Takes queries, keys and values side by side, and caches the keys and values."""

    def logit_rows(self, x: Tensor, step: Step) -> Tensor:
        """Keeps the rows whose logits are wanted. Attention cannot follow."""

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        """Calls `exchange(x)` on every step, which gives as many rows, `width` wide."""

    def check(self, vocab_size: int) -> str | None:
        """Tries the kernels of the layers made so far. Gives any reason to distrust them."""

    def affordable_pages(self, forward: Forward, context_length: int) -> int:
        """How many pages fit, for all attention layers made so far, beside the largest step."""

    def compile(self, forward: Forward, num_pages: int, context_length: int) -> Launch:
        """Allocates the cache and does all one-time work, so that no step pauses for it."""

    def close(self) -> None:
        """Ends the back end's threads."""
