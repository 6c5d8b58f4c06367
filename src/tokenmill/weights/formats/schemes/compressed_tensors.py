"""The config of compressed-tensors, as llm-compressor writes it."""

import re

from tokenmill.weights.formats.packings import Fp8, Integers, Mxfp4, Nvfp4, Packing
from tokenmill.weights.formats.schemes.scheme import (
    Scheme,
    Settings,
    read_block,
    read_group_size,
    read_names,
    spellings,
    unsupported,
)

COMPRESSED_NVFP4 = Nvfp4("weight_packed", "weight_global_scale", is_divisor=True)
COMPRESSED_MXFP4 = Mxfp4("weight_packed", "weight_scale")
_UNREAD_FORMATS = ("marlin-24", "sparse-bitmask", "sparse-24-bitmask", "lut-b")
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
"""These are in the weights already. The others would have to run on the activations."""


def _compressed_packing(weights: Settings, activations: Settings) -> Packing:
    in_fp8 = (activations.get("type"), activations.get("num_bits", 8)) == ("float", 8)
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    group_size = read_group_size(weights.get("group_size")) if "group" in strategy else None
    is_symmetric = weights.get("symmetric", True)
    if kind == "int" and bits in range(2, 9) and strategy in ("tensor", "channel", "group"):
        return Integers(int(bits), group_size, bool(is_symmetric))
    if kind == "float" and is_symmetric:
        if bits == 8 and strategy == "block":
            return Fp8(read_block(weights["block_structure"]), has_fp8_activations=in_fp8)
        if bits == 8 and strategy in ("tensor", "channel", "group"):
            return Fp8((1, group_size) if group_size else None, has_fp8_activations=in_fp8)
        if (bits, strategy, group_size) == (4, "tensor_group", 16):
            return COMPRESSED_NVFP4
        if (bits, strategy, group_size) == (4, "group", 32):
            return COMPRESSED_MXFP4
    raise unsupported(f"compressed-tensors' {bits}-bit {kind} by {strategy}")


def read_compressed_tensors(settings: Settings) -> Scheme:
    groups: list[Settings] = list((settings.get("config_groups") or {}).values())
    _refuse_extras(settings, groups)
    packings = {
        target: _compressed_packing(group["weights"], group.get("input_activations") or {})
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
