"""FP8 (e4m3) weights, with a scale for the tensor, for each row or for each block."""

from dataclasses import dataclass
from typing import Any

import torch

from tokenmill.weights.formats.parts import SCALE_TYPES, Parts
from tokenmill.weights.formats.scheme import (
    Packing,
    Scheme,
    Settings,
    count_groups,
    listed,
    read_group_size,
    read_names,
    unsupported,
)
from tokenmill.weights.quantized import Factor, FactorFormat, QuantizedFormat, QuantizedWeight

_SCALES = ("weight_scale_inv", "weight_scale")
"""Both are multipliers, but in GPTQModel's checkpoints."""
_EXPONENTS = ("U8", "F8_E8M0")
_KNOWN = {
    "fmt": ("e4m3", "float8_e4m3fn"),
    "expert_dtype": ("fp8",),
    "weight_scale_semantics": ("inverse",),
}


@dataclass(frozen=True)
class Fp8(Packing):
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale."""
    is_divisor: bool = False

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        scale_type = torch.float32 if self.is_divisor else scale_type
        scale = FactorFormat(scale_type, self.block[1] if self.block else None)
        return QuantizedFormat("FP8", 8, "fp8", (scale,))

    def check(self, parts: Parts) -> tuple[tuple[int, int], QuantizedFormat]:
        num_rows, width = parts.shape("weight", ["F8_E4M3"], rank=2)
        shapes: list[tuple[int, ...]] = [(1,), (num_rows,)]
        if self.block:
            shapes = [(count_groups(num_rows, self.block[0]), count_groups(width, self.block[1]))]
        stored = parts.expect(parts.first_of(*_SCALES), (*SCALE_TYPES, *_EXPONENTS), *shapes)
        # bfloat16 holds every power of two exactly.
        return (num_rows, width), self.format(torch.bfloat16 if stored.itemsize == 1 else stored)

    def read(
        self, parts: Parts, shape: tuple[int, int], format: QuantizedFormat
    ) -> QuantizedWeight:
        (num_rows, width), values = shape, parts.read(parts.first_of(*_SCALES))
        if values.itemsize == 1:
            values = values.view(torch.float8_e8m0fnu).bfloat16()
        if self.is_divisor:
            values = 1 / values.float()
        if self.block:
            grid = values.reshape(count_groups(num_rows, self.block[0]), -1)
            values = grid[torch.arange(num_rows) // self.block[0]]
        else:
            values = values.reshape(-1, 1).expand(num_rows, 1)
        scales = Factor.regular(values, width, format.group_size)
        return QuantizedWeight(parts.read("weight").view(torch.uint8), format, (scales,))


def read_block(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    num_rows, width = map(read_group_size, value)
    if not (num_rows and width):
        raise unsupported(f"FP8 in blocks of {value}")
    return num_rows, width


def read_scheme(settings: Settings) -> Scheme:
    for key, known in _KNOWN.items():
        if settings.get(key) not in (None, *known):
            raise unsupported(f"FP8 whose {key} is {settings[key]}")
    is_divisor = settings.get("weight_scale_semantics") == "inverse"
    packing = Fp8(read_block(settings.get("weight_block_size")), is_divisor)
    skipped = read_names(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))
    return Scheme(
        "FP8",
        lambda module: packing,
        lambda module: listed(module, [*skipped, "lm_head"]),
        quantizes_activations=True,
        quantizes_cache=bool(settings.get("kv_cache_scheme")),
    )
