"""The sizes of a gated delta layer, and of its slot of state."""

from dataclasses import dataclass

from tokenmill.backends.protocol import GatedDeltaSpec


@dataclass(frozen=True, slots=True)
class Shape:
    """The layer's sizes, which the kernels take as a constant."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    history: int
    """How many earlier rows the convolution reads."""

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
        return self.channels + self.values + 2 * self.value_heads

    @property
    def history_at(self) -> int:
        return self.values * self.key_dim

    @property
    def slot_size(self) -> int:
        return self.history_at + self.history * self.channels


def shape_of(spec: GatedDeltaSpec) -> Shape:
    heads = (spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim)
    return Shape(*heads, spec.convolution.shape[1] - 1)
