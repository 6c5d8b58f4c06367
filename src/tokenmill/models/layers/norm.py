"""Norms over the hidden size or over a head."""

from dataclasses import dataclass

from tokenmill.backends.protocol import Norm
from tokenmill.backends.specs import NormWeights
from tokenmill.models.loading.builder import Builder


@dataclass(frozen=True, slots=True)
class NormKind:
    offset: float = 0.0
    """Added to the stored weight."""
    centered: bool = False
    has_bias: bool = False

    def __call__(self, build: Builder, module: str, scale: float = 1.0) -> Norm:
        return build.backend.norm(self.weights(build, module, build.hidden_size, scale))

    def weights(self, build: Builder, module: str, size: int, scale: float = 1.0) -> NormWeights:
        weight = build.floats(f"{module}.weight", size)
        if self.offset or scale != 1:
            # In 16 bits, adding the offset would round most of a small weight away.
            weight = (weight.float() + self.offset) * scale
        bias = build.floats(f"{module}.bias", size) if self.has_bias else None
        return NormWeights(weight, float(build.config["rms_norm_eps"]), bias, self.centered)


RMS_NORM = NormKind()
RMS_NORM_PLUS_ONE = NormKind(offset=1.0)
LAYER_NORM = NormKind(centered=True, has_bias=True)
