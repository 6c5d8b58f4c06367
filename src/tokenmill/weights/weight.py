"""A model's and an adapter's weights, on the way from their files to a back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from tokenmill.weights.quantized import QuantizedFormat, QuantizedWeight, as_index, join_quantized

Quantization = Literal["int8", "int4"]
"""What `QUANTIZE` asks for at load."""

FloatFormat = Literal["float", "bf16", "int8"]
"""`float` asks for all the precision that a back end has, and `bf16` for no more than bfloat16."""

WeightFormat = FloatFormat | QuantizedFormat

_SAMPLED_ROWS = 4096


@dataclass(frozen=True, slots=True)
class Weight:
    """Floats. A matrix is `[out, in]`. Slicing one by a range copies nothing.

    An int8 weight still holds floats. A back end rounds them as it packs them, so the scales
    suit its kernels and are those of the shard.
    """

    values: Tensor
    format: FloatFormat = "float"

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def rows(self, span: range | Tensor) -> Self:
        return replace(self, values=self.values[as_index(span)])

    def columns(self, span: range | Tensor) -> Self:
        return replace(self, values=self.values[:, as_index(span)])

    def transposed(self) -> Self:
        return replace(self, values=self.values.T)

    def dequantize(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True, slots=True, eq=False)
class LoraWeights:
    """Adds `scale * x @ a.T @ b.T + gains * y + shifts` to a projection's result `y`, on the CPU.

    To the embedding, `x` is a token's one-hot row.
    """

    a: Tensor
    """`[rank, in]`."""
    b: Tensor
    """`[out, rank]`."""
    scale: float = 1.0
    gains: Tensor | None = None
    shifts: Tensor | None = None
    """Float32 `[out]`, both or neither: DoRA's magnitudes, and trained biases."""

    @property
    def rank(self) -> int:
        return len(self.a)


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    """A LoRA adapter's weights, whatever file they came from."""

    digest: bytes
    """Names the content: equal digests give equal answers."""
    modules: Mapping[str, LoraWeights]
    """The factors of each projection, by a name such as `layers.3.self_attn.q_proj`."""


AnyWeight = Weight | QuantizedWeight


def can_join(first: AnyWeight, second: AnyWeight) -> bool:
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        return first.matches(second)
    return first.format == second.format


def join_runs(parts: Sequence[AnyWeight]) -> list[AnyWeight]:
    """Gives the same rows in the same order, with neighbours joined where they can be."""
    runs: list[list[Any]] = []
    for part in parts:
        if runs and can_join(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [run[0] if len(run) == 1 else _join(run) for run in runs]


def _join(run: list[Any]) -> AnyWeight:
    if isinstance(run[0], Weight):
        return Weight(torch.cat([part.values for part in run]), run[0].format)
    return join_quantized(run)


def measure_columns(table: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and spread. `(table - means) / spreads` is what should be quantized.

    GPT-2's table of tokens has nearly constant columns that meet huge activations. In int8 as they
    are, those alone cost several percent of perplexity.
    """
    sample = table[:: max(1, len(table) // _SAMPLED_ROWS)].float()
    spreads, means = torch.std_mean(sample, dim=0, correction=0)
    # A column that is constant in the sample may not be so in the rest.
    return means, spreads.clamp(min=spreads.mean().item() / 16 or 1.0)
