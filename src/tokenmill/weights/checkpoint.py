"""Opens a folder of safetensors files, and checks its quantized matrices against its config."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tokenmill.errors import SetupError
from tokenmill.weights.formats.methods import read_scheme
from tokenmill.weights.formats.packings import Packing, Parts
from tokenmill.weights.formats.schemes.scheme import Scheme, unsupported
from tokenmill.weights.protocol import FLOATS, Checkpoint, TensorInfo
from tokenmill.weights.safetensors import StoredTensor, list_tensors
from tokenmill.weights.side_files import read_json
from tokenmill.weights.weight import AnyWeight, Weight

_WRAPPERS = re.compile(
    r"^(?:(?:module|_forward_module|_orig_mod|_fsdp_wrapped_module)\.)+"
    r"|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
"""What DDP and Lightning put before a name, and torch.compile, FSDP and activation checkpointing
anywhere in it."""
_KIMIS_LAYERS = "language_model.model.blocks.", "language_model.model.layers."
"""transformers 5 saves them under the word that it has for those of Kimi K2.5's vision tower."""
_INDICES = ("I64", "I32", "U8", "BOOL")
"""The types of what some models keep beside their weights, such as each token's experts."""
_CODES = ("qweight", "weight_packed", "blocks", "weight")
_STACK = re.compile(r"(.*\.experts\.(?:gate_up_proj|down_proj))(?:_(\w+))?")
"""Stacked experts are a parameter and not a module, so their tensors' names have no dot."""
_STACK_KEYS = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}
_OF_WEIGHT = re.compile(
    r"(.*)\.weight\.((?:nested_)?(?:absmax|quant_map)|quant_state)(?:\.\w+)?|(.*)\._weight_(\w+)"
)
"""bitsandbytes and torchao name a matrix's tensors after its weight."""
_TORCHAO_KEYS = {
    "qdata": "weight",
    **{key: f"weight_{key}" for key in ("scale", "zero_point")},
    **{f"act_quant_{key}": f"input_{key}" for key in ("scale", "zero_point")},
}
_UNAPPLIED = re.compile(
    r"(?:input|output|activation|q|k|v|kv|prob)_(?:global_)?(?:scale|scale_ub|zero_point)|[kv]_bias"
)
"""These tensors are for rounding the activations and the cache, which we keep in more bits."""


def read_config(path: Path) -> dict[str, Any]:
    """Reads config.json, and refuses a kind of quantization that no reader takes."""
    if not (path / "config.json").is_file():
        found = "only an adapter" if (path / "adapter_config.json").exists() else "no config.json"
        raise SetupError(
            f"{path} holds {found}. Set TOKENMILL_MODEL to a whole model: a folder with a "
            "config.json beside safetensors files, or a GGUF file."
        )
    config = read_json(path / "config.json")
    if not config.get("quantization_config") and (stated := _tools_own_config(path)):
        config["quantization_config"] = stated
    read_scheme(config)
    return config


def _tools_own_config(folder: Path) -> dict[str, Any] | None:
    """Early versions of ModelOpt, AutoGPTQ and AutoAWQ leave config.json as it was."""
    for name, method, key in (
        ("hf_quant_config.json", "modelopt", "quantization"),
        ("quantize_config.json", "gptq", "bits"),
        ("quant_config.json", "awq", "w_bit"),
    ):
        if (folder / name).is_file() and key in (stated := read_json(folder / name)):
            return {"quant_method": method} | stated
    return None


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: dict[str, Any] | None = None) -> None:
        self.config = config or {}
        self._stored = stored = list_tensors(folder)
        for name in list(stored):
            if (plain := _WRAPPERS.sub("", name).replace(*_KIMIS_LAYERS)) not in stored:
                stored[plain] = stored.pop(name)
        self.tensors: dict[str, TensorInfo] = {}
        self._readers: dict[str, tuple[Packing, Parts]] = {}
        scheme = read_scheme(self.config)
        claimed = self._find_matrices(scheme) if scheme else set()
        for name, each in stored.items():
            if name not in claimed:
                self.tensors[name] = TensorInfo(each.shape, each.dtype, each.end - each.start)

    def load(self, name: str, expert: int | None = None) -> AnyWeight:
        if name in self._readers:
            (packing, parts), info = self._readers[name], self.tensors[name]
            assert info.format and (expert is None) == (parts.num_experts is None)
            shape = (info.shape[-2], info.shape[-1])
            return packing.read(replace(parts, expert=expert), shape, info.format)
        stored = self._stored[name]
        if name.endswith("weight") or stored.dtype not in _INDICES:
            self._float_type(name)
        values = stored.map() if self.maps_floats else stored.copy()
        return Weight(values if expert is None else values[expert])

    def main_dtype(self) -> torch.dtype:
        """The type of the largest weight in floats. Refuses any that could not be read."""
        sizes = {0: torch.float32}
        for name, info in self.tensors.items():
            if name.endswith("weight") and info.format is None:
                sizes.setdefault(math.prod(info.shape), self._float_type(name))
        return sizes[max(sizes)]

    def _find_matrices(self, scheme: Scheme) -> set[str]:
        """Lists the quantized matrices, and gives the stored names that are accounted for."""
        claimed = set()
        modules: dict[str, dict[str, str]] = {}
        for name in self._stored:
            module, key = _split(name)
            if module.endswith(".quant_state"):  # A linear layer's is named after its weight.
                raise unsupported(f"bitsandbytes over a whole stack of experts, in {name}")
            if _UNAPPLIED.fullmatch(key):
                claimed.add(name)
            elif key != "bias":
                modules.setdefault(module, {})[key] = name
        for module, names in modules.items():
            parts = Parts(module, {key: self._stored[name] for key, name in names.items()})
            codes = parts.stored.get(parts.first_of(*_CODES))
            if codes and (codes.dtype not in FLOATS or "quant_state" in parts):
                self._add_matrix(parts, scheme)
                claimed.update(names.values())
            elif module.endswith((".act", ".gelu_impl")) and "scales" in names:
                raise unsupported(f"AWQ that scales an activation, in {module}")
        only_floats = (
            f"config.json says that the model is quantized ({scheme.name}), but every weight is "
            "stored in floats. They are served as they are, and no scale is applied."
        )
        self.notes = scheme.notes if self._readers else [only_floats]
        return claimed

    def _add_matrix(self, parts: Parts, scheme: Scheme) -> None:
        module, codes = parts.module, parts.stored[parts.first_of(*_CODES)]
        if (packing := scheme.packing(module)) is None:
            raise parts.mismatch(f"it is stored as {codes.dtype}, and no scheme names it")
        if len(codes.shape) > 2:
            parts.num_experts = codes.shape[0]
            parts.is_transposed = _is_transposed(module, self._stored, self.config)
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

    def _float_type(self, name: str) -> torch.dtype:
        if (dtype := self._stored[name].dtype) in FLOATS:
            return FLOATS[dtype]
        raise SetupError(
            f"The checkpoint is quantized ({name} is stored as {dtype}), but its config.json does "
            "not say how. Use the config.json that was saved with these weights, or the 16-bit "
            "checkpoint that they were made from."
        )


def _split(name: str) -> tuple[str, str]:
    if match := _STACK.fullmatch(name):
        return match[1], _STACK_KEYS.get(match[2], match[2])
    if match := _OF_WEIGHT.fullmatch(name):
        return match[1] or match[3], match[2] or _TORCHAO_KEYS.get(match[4], match[4])
    module, _, key = name.rpartition(".")
    return module, key


def _is_transposed(
    module: str, stored: Mapping[str, StoredTensor], config: Mapping[str, Any]
) -> bool:
    """Some families stack their experts as `[in, out]`, and tools quantize them in place."""
    parent, size = module.rpartition(".")[0], config.get("text_config", config).get("hidden_size")
    first, second = stored.get(f"{parent}.gate_up_proj"), stored.get(f"{parent}.down_proj")
    if not (first and second and len(first.shape) == len(second.shape) == 3):
        return False
    return second.shape[2] == size and size in (first.shape[1], 2 * first.shape[1])
