"""Finds a checkpoint's quantized matrices among its tensors, and checks them against its config."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.weights.formats.methods import Scheme, read_scheme, unsupported
from tokenmill.weights.formats.packings import Packing
from tokenmill.weights.formats.parts import Parts
from tokenmill.weights.protocol import FLOATS, TensorInfo
from tokenmill.weights.quantized import QuantizedWeight
from tokenmill.weights.safetensors import StoredTensor

_CODES = ("qweight", "weight_packed", "blocks", "weight")
_STACK = re.compile(r"(.*\.experts\.(?:gate_up_proj|down_proj))(?:_(\w+))?")
"""Stacked experts are a parameter and not a module, so their tensors' names have no dot."""
_STACK_KEYS = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}
_UNAPPLIED = re.compile(
    r"(?:input|output|activation|q|k|v|kv|prob)_(?:global_)?(?:scale|scale_ub|zero_point)|[kv]_bias"
)
"""These tensors are for rounding the activations and the cache, which we keep in more bits."""


class PackedMatrices:
    def __init__(self, stored: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self.claimed: set[str] = set()
        """The stored names that are accounted for here."""
        self.notes: list[str] = []
        self._readers: dict[str, tuple[Packing, Parts]] = {}
        if (scheme := read_scheme(config)) is None:
            return
        modules: dict[str, dict[str, str]] = {}
        for name in stored:
            module, key = _split(name)
            if _UNAPPLIED.fullmatch(key):
                self.claimed.add(name)
            elif key != "bias":
                modules.setdefault(module, {})[key] = name
        for module, names in modules.items():
            parts = Parts(module, {key: stored[name] for key, name in names.items()})
            if _holds_codes(parts):
                self._add(parts, scheme, _is_transposed(module, stored, config))
                self.claimed.update(names.values())
            elif module.endswith((".act", ".gelu_impl")) and "scales" in names:
                raise unsupported(f"AWQ that scales an activation, in {module}")
        only_floats = (
            f"config.json says that the model is quantized ({scheme.name}), but every weight is "
            "stored in floats. They are served as they are, and no scale is applied."
        )
        self.notes = scheme_notes(scheme) if self.tensors else [only_floats]

    def load(self, name: str, expert: int | None) -> QuantizedWeight:
        (packing, parts), info = self._readers[name], self.tensors[name]
        assert info.format and (expert is None) == (parts.num_experts is None)
        shape = (info.shape[-2], info.shape[-1])
        return packing.read(replace(parts, expert=expert), shape, info.format)

    def _add(self, parts: Parts, scheme: Scheme, is_transposed: bool) -> None:
        module, codes = parts.module, parts.stored[parts.first_of(*_CODES)]
        if (packing := scheme.packing(module)) is None:
            raise parts.mismatch(f"it is stored as {codes.dtype}, and no scheme names it")
        if len(codes.shape) > 2:
            parts.num_experts, parts.is_transposed = codes.shape[0], is_transposed
        shape, format = packing.check(parts)
        if unknown := sorted(parts.stored.keys() - parts.expected):
            raise unsupported(f"{scheme.name} with a {unknown[0]}, in {module}")
        name = module if _STACK.fullmatch(module) else f"{module}.weight"
        num_bytes = sum(each.end - each.start for each in parts.stored.values())
        stack = (parts.num_experts,) if parts.num_experts else ()
        is_transposed = parts.is_transposed or "blocks" in parts
        self.tensors[name] = TensorInfo(
            (*stack, *shape), format.name, num_bytes, format, is_transposed
        )
        self._readers[name] = packing, parts


def scheme_notes(scheme: Scheme) -> list[str]:
    notes = []
    if scheme.quantizes_activations:
        notes.append(
            f"This {scheme.name} checkpoint also describes how to round activations. Only its "
            "weights' scales are applied, and activations keep the back end's own precision."
        )
    if scheme.quantizes_cache:
        notes.append(
            "The checkpoint's scales for the KV cache are not applied. The cache has 16 bits, "
            "or 8 with TOKENMILL_KV_CACHE_DTYPE=int8."
        )
    return notes


def _split(name: str) -> tuple[str, str]:
    if match := _STACK.fullmatch(name):
        return match[1], _STACK_KEYS.get(match[2], match[2])
    module, _, key = name.rpartition(".")
    return module, key


def _holds_codes(parts: Parts) -> bool:
    codes = parts.stored.get(parts.first_of(*_CODES))
    return codes is not None and codes.dtype not in FLOATS


def _is_transposed(
    module: str, stored: Mapping[str, StoredTensor], config: Mapping[str, Any]
) -> bool:
    """Some families stack their experts as `[in, out]`, and tools quantize them in place."""
    parent, size = module.rpartition(".")[0], config.get("text_config", config).get("hidden_size")
    first, second = stored.get(f"{parent}.gate_up_proj"), stored.get(f"{parent}.down_proj")
    if not (first and second and len(first.shape) == len(second.shape) == 3):
        return False
    return second.shape[2] == size and size in (first.shape[1], 2 * first.shape[1])
