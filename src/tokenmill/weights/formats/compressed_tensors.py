"""compressed-tensors, as llm-compressor writes it: integers, FP8, NVFP4 and MXFP4."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.weights.formats.bits import unpack, words_for
from tokenmill.weights.formats.fp4 import Mxfp4, Nvfp4
from tokenmill.weights.formats.fp8 import Fp8, read_block
from tokenmill.weights.formats.gptq import grouped
from tokenmill.weights.formats.parts import SCALE_TYPES, Parts
from tokenmill.weights.formats.scheme import (
    Packing,
    Scheme,
    Settings,
    count_groups,
    integer_format,
    read_group_size,
    read_names,
    spellings,
    unsupported,
)
from tokenmill.weights.quantized import Factor, QuantizedFormat, QuantizedWeight

_UNREAD_FORMATS = ("marlin-24", "sparse-bitmask", "sparse-24-bitmask", "lut-b")
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
"""These are in the weights already. The others would have to run on the activations."""


@dataclass(frozen=True)
class Integers(Packing):
    """Signed, and either one to a byte or packed with half their range added."""

    bits: int
    group_size: int | None
    is_symmetric: bool

    def format(self, scale_type: torch.dtype) -> QuantizedFormat:
        name = "compressed-tensors"
        return integer_format(name, self.bits, self.group_size, scale_type, self.is_symmetric)

    def check(self, parts: Parts) -> tuple[tuple[int, int], QuantizedFormat]:
        if "weight_packed" in parts:
            parts.expect("weight_shape", ["I32", "I64"], (2,), (3,))
            num_rows, width = parts.stored["weight_shape"].map().flatten()[-2:].tolist()
            parts.expect("weight_packed", ["I32"], (num_rows, words_for(width, self.bits)))
        else:
            num_rows, width = parts.shape("weight", ["I8"], rank=2)
        num_groups = count_groups(width, self.group_size)
        shapes = [(num_rows, num_groups)] + ([] if self.group_size else [(1, 1)])
        scale_type = parts.expect("weight_scale", SCALE_TYPES, *shapes)
        if "weight_zero_point" in parts or not self.is_symmetric:
            if parts.shape("weight_zero_point", ["I8", "I32"]) and _has_packed_zeros(parts):
                shapes = [(words_for(num_rows, self.bits), num_groups)]
            parts.expect("weight_zero_point", ["I8", "I32"], *shapes)
        if "weight_g_idx" in parts:
            parts.expect("weight_g_idx", ["I32", "I64"], (width,))
        return (num_rows, width), self.format(scale_type)

    def read(
        self, parts: Parts, shape: tuple[int, int], format: QuantizedFormat
    ) -> QuantizedWeight:
        num_rows, width = shape
        num_groups = count_groups(width, self.group_size)

        def by_row(key: str) -> Tensor:
            return parts.read(key).reshape(-1, num_groups).expand(num_rows, num_groups)

        if "weight_packed" in parts:
            codes = unpack(parts.read("weight_packed"), self.bits, width)
        else:
            codes = self._unsigned(parts.read("weight"))
        scales = grouped(parts, "weight_g_idx", by_row("weight_scale"), width, self.group_size)
        if self.is_symmetric:
            return QuantizedWeight(codes, format, (scales,))
        if _has_packed_zeros(parts):
            packed = parts.read("weight_zero_point").reshape(-1, num_groups)
            zeros = unpack(packed.T, self.bits, num_rows).T
        else:
            zeros = self._unsigned(by_row("weight_zero_point"))
        return QuantizedWeight(codes, format, (scales,), (Factor(zeros, scales.groups), scales))

    def _unsigned(self, values: Tensor) -> Tensor:
        return values.view(torch.uint8) + (1 << (self.bits - 1))


def _has_packed_zeros(parts: Parts) -> bool:
    return parts.stored["weight_zero_point"].dtype == "I32"


def _read_packing(weights: Settings) -> Packing:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    group_size = read_group_size(weights.get("group_size")) if "group" in strategy else None
    is_symmetric = weights.get("symmetric", True)
    if kind == "int" and bits in range(2, 9) and strategy in ("tensor", "channel", "group"):
        return Integers(int(bits), group_size, bool(is_symmetric))
    if kind == "float" and is_symmetric:
        if bits == 8 and strategy == "block":
            return Fp8(read_block(weights["block_structure"]))
        if bits == 8 and strategy in ("tensor", "channel", "group"):
            return Fp8((1, group_size) if group_size else None)
        if (bits, strategy, group_size) == (4, "tensor_group", 16):
            return Nvfp4("weight_packed", "weight_global_scale", is_divisor=True)
        if (bits, strategy, group_size) == (4, "group", 32):
            return Mxfp4("weight_packed", "weight_scale")
    raise unsupported(f"compressed-tensors' {bits}-bit {kind} by {strategy}")


def read_scheme(settings: Settings) -> Scheme:
    groups: list[Settings] = list((settings.get("config_groups") or {}).values())
    _refuse_extras(settings, groups)
    packings = {
        target: _read_packing(group["weights"])
        for group in groups
        if group.get("weights")
        for target in read_names(group.get("targets"))
    }
    targets, ignored = _Targets(list(packings)), _Targets(read_names(settings.get("ignore")))

    def packing(module: str) -> Packing | None:
        kind = "Embedding" if module.endswith(("embed_tokens", "wte")) else "Linear"
        return packings.get(targets.find(module) or kind)

    return Scheme(
        "compressed-tensors",
        packing,
        lambda module: not packing(module) or bool(ignored.find(module)),
        quantizes_activations=any(group.get("input_activations") for group in groups),
        quantizes_cache=bool(settings.get("kv_cache_scheme")),
    )


class _Targets:
    """Names, which come first, and patterns that begin with `re:`."""

    def __init__(self, targets: list[str]) -> None:
        self._names = set(targets)
        self._patterns = {t: re.compile(t[3:]) for t in sorted(targets) if t.startswith("re:")}

    def find(self, module: str) -> str | None:
        for name in spellings(module):
            if name in self._names:
                return name
            if found := next((t for t, each in self._patterns.items() if each.match(name)), None):
                return found
        return None


def _refuse_extras(settings: Settings, groups: list[Settings]) -> None:
    for part in (settings, settings.get("sparsity_config") or {}, *groups):
        if part.get("format") in _UNREAD_FORMATS:
            raise unsupported(f"compressed-tensors' {part['format']}")
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(each.get("location") not in _FUSED_TRANSFORMS for each in group["apply"]):
            raise unsupported("compressed-tensors with transforms of the activations")
