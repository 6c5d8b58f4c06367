"""Opens a folder of safetensors files with their config.json."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from tokenmill.errors import SetupError
from tokenmill.weights.formats.matrices import PackedMatrices
from tokenmill.weights.formats.methods import read_scheme
from tokenmill.weights.protocol import FLOATS, Checkpoint, TensorInfo
from tokenmill.weights.safetensors import list_tensors
from tokenmill.weights.side_files import read_json
from tokenmill.weights.weight import AnyWeight, Weight

_WRAPPERS = re.compile(
    r"^(?:(?:module|_forward_module|_orig_mod|_fsdp_wrapped_module)\.)+"
    r"|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
"""What DDP and Lightning put before a name, and torch.compile, FSDP and activation checkpointing
anywhere in it."""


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


def open_checkpoint(path: Path) -> Checkpoint:
    return SafetensorsCheckpoint(path, read_config(path))


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: dict[str, Any] | None = None) -> None:
        self.config = config or {}
        self._stored = stored = list_tensors(folder)
        self.wrapped_prefixes: dict[str, str] = {}
        """From how a name starts in the files, up to its last wrapper, to that in `tensors`."""
        for name in list(stored):
            if (plain := _WRAPPERS.sub("", name)) not in stored:
                stored[plain] = stored.pop(name)
                prefix = name[: max(match.end() for match in _WRAPPERS.finditer(name))]
                self.wrapped_prefixes[prefix] = _WRAPPERS.sub("", prefix)
        self._packed = PackedMatrices(stored, self.config)
        self.notes = self._packed.notes
        self.tensors = self._packed.tensors | {
            name: TensorInfo(each.shape, each.dtype, each.end - each.start)
            for name, each in stored.items()
            if name not in self._packed.claimed
        }

    def load(self, name: str, expert: int | None = None) -> AnyWeight:
        if name in self._packed.tensors:
            return self._packed.load(name, expert)
        self._float_type(name)
        values = self._stored[name].map()
        return Weight(values if expert is None else values[expert])

    def main_dtype(self) -> torch.dtype:
        """The type of the largest weight in floats. Refuses any that could not be read."""
        sizes = {0: torch.float32}
        for name, info in self.tensors.items():
            if name.endswith("weight") and info.format is None:
                sizes.setdefault(math.prod(info.shape), self._float_type(name))
        return sizes[max(sizes)]

    def _float_type(self, name: str) -> torch.dtype:
        if (dtype := self._stored[name].dtype) in FLOATS:
            return FLOATS[dtype]
        raise SetupError(
            f"The checkpoint is quantized ({name} is stored as {dtype}), but its config.json does "
            "not say how. Use the config.json that was saved with these weights, or the 16-bit "
            "checkpoint that they were made from."
        )
