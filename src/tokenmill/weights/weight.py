"""A model's and an adapter's weights, on the way from their files to a back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar, cast

import torch
from torch import Tensor

from tokenmill.weights.quantized import QuantizedFormat, QuantizedWeight, as_index, join_quantized

Quantization = Literal["int8", "int4"]
"""What `QUANTIZE` asks for at load."""

FloatFormat = Literal["float", "bf16", "int8"]
"""`float` asks for all the precision that a back end has, and `bf16` for no more than bfloat16."""

WeightFormat = FloatFormat | QuantizedFormat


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
    """Adds `scale * x @ a.T @ b.T` to one projection. Both are on the CPU, in their stored type."""

    a: Tensor
    """`[rank, in]`."""
    b: Tensor
    """`[out, rank]`."""
    scale: float = 1.0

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

_Part = TypeVar("_Part", bound=AnyWeight)


def can_join(first: AnyWeight, second: AnyWeight) -> bool:
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        return first.matches(second)
    return first.format == second.format


def join(parts: Sequence[_Part]) -> _Part:
    """Gives the rows of all parts, as one fused projection."""
    if not all(can_join(parts[0], part) for part in parts[1:]):
        raise ValueError("One matmul cannot mix formats, or columns that are grouped differently.")
    if floats := [part for part in parts if isinstance(part, Weight)]:
        return cast(_Part, Weight(torch.cat([part.values for part in floats]), floats[0].format))
    return cast(_Part, join_quantized(cast(Sequence[QuantizedWeight], parts)))


def join_runs(parts: Sequence[_Part]) -> list[_Part]:
    """Gives the same rows in the same order, with neighbours joined where they can be."""
    runs: list[list[_Part]] = []
    for part in parts:
        if runs and can_join(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [run[0] if len(run) == 1 else join(run) for run in runs]
