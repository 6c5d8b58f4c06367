"""The sizes of a recurrent layer's rows and of its state."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.backends.specs import Mamba2Spec, RecurrentSpec, ShortConvSpec


@dataclass(frozen=True, slots=True)
class Shape:
    """A short convolution counts as one head with no keys, and so with no matrix."""

    rule: Literal["short convolution", "gated delta rule", "Mamba-2 scan"]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    history: int
    """How many earlier rows the convolution reads."""

    @property
    def is_delta(self) -> bool:
        return self.rule == "gated delta rule"

    @property
    def has_matrix(self) -> bool:
        return self.key_dim > 0

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def width(self) -> int:
        if not self.has_matrix:
            return 3 * self.channels
        return self.channels + self.values + (1 + self.is_delta) * self.value_heads

    @property
    def history_at(self) -> int:
        return self.values * self.key_dim

    @property
    def slot_size(self) -> int:
        return self.history_at + self.history * self.channels


def shape_of(spec: RecurrentSpec) -> Shape:
    channels, kernel = spec.convolution.shape
    if isinstance(spec, ShortConvSpec):
        return Shape("short convolution", 1, 1, 0, channels, kernel - 1)
    sizes = spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim, kernel - 1
    return Shape("Mamba-2 scan" if isinstance(spec, Mamba2Spec) else "gated delta rule", *sizes)
