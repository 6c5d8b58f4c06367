"""A weight and its number format, on the way from a checkpoint to a back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

Quantization = Literal["int8"]
WeightFormat = Literal["float", "bf16"] | Quantization
"""`float` asks for all the precision that a back end has, and `bf16` for no more than bfloat16."""


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix is `[out, in]`. Slicing one copies nothing.

    An int8 weight still holds floats. A back end rounds them as it packs them, so the scales
    suit its kernels and are those of the shard.
    """

    values: Tensor
    format: WeightFormat = "float"

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def rows(self, span: range) -> Self:
        return replace(self, values=self.values[span.start : span.stop])

    def columns(self, span: range) -> Self:
        return replace(self, values=self.values[:, span.start : span.stop])

    def transposed(self) -> Self:
        return replace(self, values=self.values.T)


def join(parts: Sequence[Weight]) -> Weight:
    """The rows of all parts, as one fused projection."""
    return Weight(torch.cat([part.values for part in parts]), shared_format(parts))


def shared_format(parts: Sequence[Weight]) -> WeightFormat:
    formats = {part.format for part in parts}
    if len(formats) > 1:
        raise ValueError(f"One matmul cannot mix {' and '.join(sorted(formats))} weights.")
    return formats.pop()
