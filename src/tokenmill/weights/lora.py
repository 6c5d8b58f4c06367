"""A LoRA adapter's weights, whatever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor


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
    digest: bytes
    """Names the content: equal digests give equal answers."""
    modules: Mapping[str, LoraWeights]
    """The factors of each projection, by a name such as `layers.3.self_attn.q_proj`."""
