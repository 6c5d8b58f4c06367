"""How bitsandbytes stores a matrix, in 4 bits or in 8."""

import json
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tokenmill.weights.formats.packings import Packing, Parts, Shape
from tokenmill.weights.quantized import Factor, FactorFormat, QuantizedFormat, QuantizedWeight

_NF4_BELOW = (1.0, 0.6961928, 0.52507305, 0.3949175, 0.28444138, 0.18477343, 0.09105004)
_NF4_ABOVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
LEVELS = {
    "nf4": (*(-size for size in _NF4_BELOW), 0.0, *_NF4_ABOVE),
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)),
}
_USUAL_BLOCK = 64
_STORAGE_TYPES = ("U8", "I8", "F16", "BF16", "F32")
"""For FSDP, the same bytes may pose as floats."""


class _State(NamedTuple):
    shape: Shape
    block: int
    nested_block: int
    """0 without double quantization."""
    offset: float


@dataclass(frozen=True)
class Bnb4(Packing):
    """Blocks run through the flattened matrix, and a byte's high half comes first."""

    kind: str
    is_nested: bool
    """Whether the blocks' scales are quantized too, to 8-bit codes, which float16 then holds."""

    def format(self, scale_type: torch.dtype, group_size: int = _USUAL_BLOCK) -> QuantizedFormat:
        by_block = FactorFormat(torch.float16 if self.is_nested else torch.float32, group_size)
        name = "NF4" if self.kind == "nf4" else "bitsandbytes FP4"
        return QuantizedFormat(name, 4, LEVELS[self.kind], (by_block,))

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        state = self._state(parts)
        count = math.prod(state.shape)
        num_blocks, num_bytes = -(-count // state.block), -(-count // 2)
        parts.shape("weight", _STORAGE_TYPES)
        if (size := parts.stored["weight"].end - parts.stored["weight"].start) != num_bytes:
            raise parts.mismatch(f"its weight has {size:,} bytes, not {num_bytes:,}")
        parts.expect("quant_map", ["F32"], (16,))
        parts.expect("absmax", ["U8" if state.nested_block else "F32"], (num_blocks,))
        if state.nested_block:
            parts.expect("nested_absmax", ["F32"], (-(-num_blocks // state.nested_block),))
            parts.expect("nested_quant_map", ["F32"], (256,))
        # A block that runs on into the next row becomes several groups.
        group_size = math.gcd(state.block, state.shape[1])
        own = Bnb4(self.kind, bool(state.nested_block))
        return state.shape, own.format(torch.float32, group_size)

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        (num_rows, width), state = shape, self._state(parts)
        if not parts.read("quant_map").flatten().allclose(format.level_table(), atol=1e-4):
            raise parts.mismatch(f"its quant_map does not hold the levels of {self.kind}")
        scales = parts.read("absmax")
        if state.nested_block:
            outer = parts.read("nested_absmax")[torch.arange(len(scales)) // state.nested_block]
            scales = (parts.read("nested_quant_map")[scales.int()] * outer + state.offset).half()
        starts = torch.arange(0, num_rows * width, format.group_size or width)
        by_block = scales[starts // state.block].view(num_rows, -1)
        data = parts.read("weight").flatten().view(torch.uint8)
        codes = torch.stack([data >> 4, data & 15], dim=1).flatten()[: num_rows * width]
        factors = (Factor.regular(by_block, width, format.group_size),)
        return QuantizedWeight(codes.view(shape), format, factors)

    def _state(self, parts: Parts) -> _State:
        parts.shape("quant_state", ["U8"], rank=1)
        try:
            given = json.loads(parts.read("quant_state").numpy().tobytes())
            kind, (num_rows, width) = given["quant_type"], map(int, given["shape"])
            block, nested_block = int(given["blocksize"]), int(given.get("nested_blocksize", 0))
            offset = float(given["nested_offset"]) if nested_block else 0.0
            if min(num_rows, width, block, nested_block + 1) < 1:
                raise ValueError("A size is negative.")
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
            raise parts.mismatch("its quant_state describes no matrix") from None
        if kind != self.kind:
            raise parts.mismatch(f"it is in {kind}, not {self.kind}")
        return _State((num_rows, width), block, nested_block, offset)


@dataclass(frozen=True)
class Bnb8(Packing):
    """LLM.int8(), where `SCB` is each row's largest weight."""

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        return QuantizedFormat("bitsandbytes int8", 8, 128, (FactorFormat(torch.float32),))

    def check(self, parts: Parts) -> tuple[Shape, QuantizedFormat]:
        num_rows, width = parts.shape("weight", ["I8"], rank=2)
        parts.expect("SCB", ["F32"], (num_rows,))
        if "weight_format" in parts:
            parts.expect("weight_format", ["U8"], ())
            if parts.read("weight_format").item():
                raise parts.mismatch("its weight_format is a GPU's tiling, and not rows")
        return (num_rows, width), self.format(torch.float32)

    def read(self, parts: Parts, shape: Shape, format: QuantizedFormat) -> QuantizedWeight:
        scales = Factor.regular(parts.read("SCB").view(-1, 1) / 127, shape[1], None)
        return QuantizedWeight(parts.read("weight").view(torch.uint8) ^ 128, format, (scales,))
