"""NVFP4 and MXFP4. In safetensors, a byte holds columns 2j, in its low half, and 2j + 1."""

import math
from dataclasses import dataclass

import torch

from tokenmill.weights.formats.bits import unpack
from tokenmill.weights.formats.parts import SCALE_TYPES, Parts
from tokenmill.weights.formats.scheme import (
    Packing,
    Scheme,
    Settings,
    count_groups,
    listed,
    read_names,
)
from tokenmill.weights.quantized import (
    FP4_LEVELS,
    Factor,
    FactorFormat,
    QuantizedFormat,
    QuantizedWeight,
)

_NVFP4 = QuantizedFormat(
    "NVFP4", 4, FP4_LEVELS, (FactorFormat(torch.float8_e4m3fn, 16), FactorFormat(torch.float32))
)
_MXFP4 = QuantizedFormat("MXFP4", 4, FP4_LEVELS, (FactorFormat(torch.float8_e8m0fnu, 32),))


@dataclass(frozen=True)
class Nvfp4(Packing):
    codes: str
    global_scale: str
    is_divisor: bool

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return _NVFP4

    def check(self, parts: Parts) -> tuple[tuple[int, int], QuantizedFormat]:
        num_rows, num_bytes = parts.shape(self.codes, ["U8"], rank=2)
        parts.expect("weight_scale", ["F8_E4M3"], (num_rows, count_groups(2 * num_bytes, 16)))
        parts.expect(self.global_scale, SCALE_TYPES, (1,))
        return (num_rows, 2 * num_bytes), _NVFP4

    def read(
        self, parts: Parts, shape: tuple[int, int], format: QuantizedFormat
    ) -> QuantizedWeight:
        num_rows, width = shape
        whole = parts.read(self.global_scale).float().view(1, 1)
        scales = (
            Factor.regular(parts.read("weight_scale").reshape(num_rows, -1), width, 16),
            Factor.regular(
                (1 / whole if self.is_divisor else whole).expand(num_rows, 1), width, None
            ),
        )
        return QuantizedWeight(unpack(parts.read(self.codes), 4, width), format, scales)


@dataclass(frozen=True)
class Mxfp4(Packing):
    codes: str
    scales: str

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return _MXFP4

    def check(self, parts: Parts) -> tuple[tuple[int, int], QuantizedFormat]:
        shape = parts.shape(self.codes, ["U8"])  # gpt-oss's has an axis for the blocks.
        if len(shape) < 2:
            raise parts.mismatch(f"its {self.codes} has shape {list(shape)}")
        num_rows, width = shape[0], 2 * math.prod(shape[1:])
        parts.expect(self.scales, ["U8", "F8_E8M0"], (num_rows, count_groups(width, 32)))
        return (num_rows, width), _MXFP4

    def read(
        self, parts: Parts, shape: tuple[int, int], format: QuantizedFormat
    ) -> QuantizedWeight:
        num_rows, width = shape
        exponents = parts.read(self.scales).view(torch.float8_e8m0fnu).reshape(num_rows, -1)
        codes = unpack(parts.read(self.codes), 4, width)
        return QuantizedWeight(codes, format, (Factor.regular(exponents, width, 32),))


def read_mxfp4_scheme(settings: Settings) -> Scheme:
    """gpt-oss's, in which only the experts are quantized."""
    packing, skipped = Mxfp4("blocks", "scales"), read_names(settings.get("modules_to_not_convert"))
    return Scheme(
        "MXFP4",
        lambda module: packing,
        lambda module: ".experts" not in module or listed(module, skipped),
    )
