"""A folder's safetensors files.

Each tensor is mapped on its own, and unmapped when it is dropped. The safetensors library either
maps whole files, which keeps every page read resident, or copies a tensor of which a rank needs a
part. It also tells no tensor's offset, and refuses a file with bytes after its last tensor.
"""

import json
import math
import mmap
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.weights.protocol import FLOATS
from tokenmill.weights.side_files import DOWNLOAD_AGAIN, damaged, read_json, truncated, unreadable

DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_MAX_HEADER_BYTES = 100_000_000
_MAX_DIMENSIONS = 16
_OTHER_FORMATS = ("*.bin", "*.pt", "*.pth", "*.h5", "*.msgpack", "*.onnx")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def map(self) -> Tensor:
        """A view of the file, for a type of `DTYPES`. Only the parts that are touched are read."""
        dtype = DTYPES[self.dtype]
        if self.start == self.end:
            return torch.empty(self.shape, dtype=dtype)
        margin = self.start % mmap.ALLOCATIONGRANULARITY
        offset, length = self.start - margin, margin + self.end - self.start
        with self.file.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
        data = torch.frombuffer(mapping, dtype=torch.uint8, offset=margin)
        # Early files do not pad their header, and kernels expect aligned numbers.
        aligned = data.clone() if self.start % dtype.itemsize else data
        return aligned.view(dtype).view(self.shape)

    def copy(self) -> Tensor:
        data = np.fromfile(self.file, np.uint8, self.end - self.start, offset=self.start)
        return torch.from_numpy(data).view(DTYPES[self.dtype]).view(self.shape)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Finds every shard, and checks that each is whole."""
    return {name: stored for file in _shards(folder) for name, stored in _header(file).items()}


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if not index.is_file():
        raise _no_weights(folder)
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise damaged(index, "it has no weight_map")
    names = sorted({str(name) for name in weight_map.values()})
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise SetupError(
            f"{len(missing)} of the model's {len(names)} shards "
            f"{'is' if len(missing) == 1 else 'are'} missing from {folder}: "
            f"{', '.join(missing[:3])}{', ...' * (len(missing) > 3)}. {DOWNLOAD_AGAIN}"
        )
    return [folder / name for name in names]


def _no_weights(folder: Path) -> SetupError:
    if any(folder.glob("model-*-of-*.safetensors")):
        return SetupError(
            f"{folder} holds shards, but model.safetensors.index.json is missing. {DOWNLOAD_AGAIN}"
        )
    if gguf := next(folder.glob("*.gguf"), None):
        return SetupError(
            f"{folder} holds {gguf.name} but no model.safetensors. Set TOKENMILL_MODEL to it."
        )
    if other := next((file for kind in _OTHER_FORMATS for file in folder.glob(kind)), None):
        return SetupError(
            f"{folder} holds {other.name} but no model.safetensors, and Tokenmill reads only "
            "safetensors and GGUF. Use a revision that has them, or load the model in transformers "
            "and write it out with `save_pretrained`."
        )
    return SetupError(f"model.safetensors is missing from {folder}. {DOWNLOAD_AGAIN}")


def _header(path: Path) -> dict[str, StoredTensor]:
    """The file is a 64-bit length, that much JSON, and then the tensors' bytes."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    except OSError as error:
        raise unreadable(path, error) from error
    if prefix == b"version ":
        raise SetupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    data_start = 8 + length
    if length <= _MAX_HEADER_BYTES and size < data_start:
        raise truncated(path, size, data_start)
    tensors = {}
    try:
        for name, entry in json.loads(text).items():
            if name == "__metadata__":
                continue
            dtype, shape = str(entry["dtype"]), _sizes(entry["shape"])
            start, end = (data_start + offset for offset in _sizes(entry["data_offsets"]))
            expected = math.prod(shape) * DTYPES[dtype].itemsize if dtype in DTYPES else None
            # Even an empty tensor has strides, which must fit 64 bits.
            is_huge = math.prod(filter(None, shape)) >= 2**60
            is_negative = min([start - data_start, end - start, *shape]) < 0
            if is_huge or is_negative or expected not in (None, end - start):
                raise damaged(path, f"the shape of {name[:200]} does not fit its bytes")
            tensors[name] = StoredTensor(path, dtype, shape, start, end)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(path, "it does not begin with a table of tensors") from error
    if size < (needed := max((stored.end for stored in tensors.values()), default=0)):
        raise truncated(path, size, needed)
    spans = sorted((stored.start, stored.end) for stored in tensors.values())
    if any(start < end for (_, end), (start, _) in pairwise(spans)):
        raise damaged(path, "two tensors share their bytes")
    return tensors


def _sizes(listed: Any) -> tuple[int, ...]:
    if len(listed) > _MAX_DIMENSIONS or not all(type(n) is int for n in listed):
        raise ValueError("These are no whole numbers.")
    return tuple(listed)
