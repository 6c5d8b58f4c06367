"""A model's folder: its config, and its safetensors files.

Each tensor is mapped on its own, and unmapped when it is dropped. The safetensors library either
maps whole files, which keeps every page read resident, or copies a tensor of which a rank needs a
part. It also tells no tensor's offset, and refuses a file with bytes after its last tensor.
"""

import json
import math
import mmap
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill.errors import SetupError

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_MAX_HEADER_BYTES = 100_000_000
_WRAPPERS = re.compile(
    r"^(?:(?:module|_forward_module|_orig_mod|_fsdp_wrapped_module)\.)+"
    r"|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
"""What DDP and Lightning put before a name, and torch.compile, FSDP and activation checkpointing
anywhere in it."""
_OTHER_FORMATS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx")
_DOWNLOAD_AGAIN = "Download the model again, for example with `tokenmill download`."


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        found = "only an adapter" if (folder / "adapter_config.json").exists() else "no config.json"
        raise SetupError(
            f"{folder} holds {found}. Set TOKENMILL_MODEL to a whole model in transformers' "
            "format: a config.json beside safetensors files."
        )
    config = _read_json(folder / "config.json")
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and (
            scheme := part.get("quantization_config") or part.get("quantization")
        ):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            raise _quantized(method or "in an unnamed format")
    return config


class Checkpoint:
    """Finds every shard, and checks that each is whole, without reading a weight."""

    def __init__(self, folder: Path) -> None:
        self.tensors = {
            name: stored for file in _shards(folder) for name, stored in _header(file).items()
        }
        """By name, without those of training's wrappers."""
        self.wrapped_prefixes: dict[str, str] = {}
        """From how a name starts in the files, up to its last wrapper, to that in `tensors`."""
        for name in list(self.tensors):
            if (plain := _WRAPPERS.sub("", name)) not in self.tensors:
                self.tensors[plain] = self.tensors.pop(name)
                prefix = name[: max(match.end() for match in _WRAPPERS.finditer(name))]
                self.wrapped_prefixes[prefix] = _WRAPPERS.sub("", prefix)

    @property
    def num_weights(self) -> int:
        return sum(math.prod(stored.shape) for stored in self.tensors.values())

    def main_dtype(self) -> torch.dtype:
        """The type of the largest weight. Refuses the checkpoint if any weight is quantized."""
        sizes = [
            (math.prod(stored.shape), self._float_type(name))
            for name, stored in self.tensors.items()
            if name.endswith("weight")
        ]
        return max(sizes, key=lambda pair: pair[0], default=(0, torch.float32))[1]

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A view of the file in its own type. Only the parts that are touched are read."""
        stored = self.tensors.get(name)
        if stored is None:
            raise SetupError(
                f"The checkpoint has no tensor {name}, which its config.json calls for. It may be "
                f"incomplete, or not made for generating text. {_DOWNLOAD_AGAIN}"
            )
        dtype = self._float_type(name)
        if stored.shape != shape:
            raise SetupError(
                f"{name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}. "
                "Use the config.json that was saved with these weights."
            )
        margin = stored.start % mmap.ALLOCATIONGRANULARITY
        offset, length = stored.start - margin, margin + stored.end - stored.start
        with stored.file.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
        data = torch.frombuffer(mapping, dtype=torch.uint8, offset=margin)
        # Early files do not pad their header, and kernels expect aligned numbers.
        aligned = data.clone() if stored.start % dtype.itemsize else data
        return aligned.view(dtype).view(shape)

    def _float_type(self, name: str) -> torch.dtype:
        dtype = self.tensors[name].dtype
        if dtype not in _FLOATS:
            raise _quantized(f"{name} is stored as {dtype}")
        return _FLOATS[dtype]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise _unreadable(path, error) from error
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). {_DOWNLOAD_AGAIN}") from error
    if not isinstance(content, dict):
        raise _damaged(path)
    return content


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        raise _no_weights(folder)
    weight_map = _read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise _damaged(index)
    names = sorted({str(name) for name in weight_map.values()})
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise SetupError(
            f"{len(missing)} of the model's {len(names)} shards "
            f"{'is' if len(missing) == 1 else 'are'} missing from {folder}: "
            f"{', '.join(missing[:3])}{', ...' * (len(missing) > 3)}. {_DOWNLOAD_AGAIN}"
        )
    return [folder / name for name in names]


def _no_weights(folder: Path) -> SetupError:
    if any(folder.glob("model-*-of-*.safetensors")):
        return SetupError(
            f"{folder} holds shards, but model.safetensors.index.json is missing. {_DOWNLOAD_AGAIN}"
        )
    if other := next((file for kind in _OTHER_FORMATS for file in folder.glob(kind)), None):
        return SetupError(
            f"{folder} holds {other.name} but no model.safetensors, and Tokenmill reads only "
            "safetensors. Use a revision that has them, or load the model in transformers and "
            "write it out with `save_pretrained`."
        )
    return SetupError(f"model.safetensors is missing from {folder}. {_DOWNLOAD_AGAIN}")


def _header(path: Path) -> dict[str, StoredTensor]:
    """The file is a 64-bit length, that much JSON, and then the tensors' bytes."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    except OSError as error:
        raise _unreadable(path, error) from error
    if prefix == b"version ":
        raise SetupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    data_start = 8 + length
    if length <= _MAX_HEADER_BYTES and size < data_start:
        raise _truncated(path, size, data_start)
    tensors = {}
    try:
        for name, entry in json.loads(text).items():
            if name == "__metadata__":
                continue
            dtype, shape = str(entry["dtype"]), tuple(map(int, entry["shape"]))
            start, end = (data_start + int(offset) for offset in entry["data_offsets"])
            expected = math.prod(shape) * _FLOATS[dtype].itemsize if dtype in _FLOATS else None
            if start < data_start or expected not in (None, end - start):
                raise _damaged(path)
            tensors[name] = StoredTensor(path, dtype, shape, start, end)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path) from error
    if size < (needed := max((stored.end for stored in tensors.values()), default=0)):
        raise _truncated(path, size, needed)
    return tensors


def _truncated(path: Path, size: int, needed: int) -> SetupError:
    return SetupError(
        f"{path} is truncated: it has {size:,} bytes and needs at least {needed:,}. "
        f"{_DOWNLOAD_AGAIN}"
    )


def _quantized(how: object) -> SetupError:
    return SetupError(
        f"The checkpoint is quantized ({how}), and Tokenmill reads no quantized format. Use the "
        "16-bit checkpoint that it was made from; TOKENMILL_QUANTIZE=int8 halves that at load."
    )


def _damaged(path: Path) -> SetupError:
    return SetupError(f"{path} is damaged. {_DOWNLOAD_AGAIN}")


def _unreadable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"{path} cannot be read ({error.strerror}). Check its permissions.")
