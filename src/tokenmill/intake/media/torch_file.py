"""Reads the one tensor in a file from `torch.save`, trusting nothing that the file declares."""

import io
import math
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmill.intake.media.inert_pickle import Call, Name, NotPlainError, Reference, read_inert

_MAX_ENTRIES = 32
_MAX_PICKLE_BYTES = 4096
"""A tensor's description takes a few hundred."""
_ZIP_ENTRY_SIGNATURE = b"PK\x01\x02"

_STORAGE_DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
}
_COMPRESSED_AXIS = {"torch.sparse_csr": 0, "torch.sparse_csc": 1}

_DAMAGE = (zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError, struct.error)
_DAMAGED = "is a damaged torch.save file"
_NOT_A_TENSOR = "holds something other than one plain tensor, such as a dict, a list or an object"
_BAD_SPARSE = "is a sparse tensor whose indices do not fit its shape or its values"


class PayloadError(Exception):
    """The message completes "it ..."."""


@dataclass(frozen=True, slots=True)
class DeclaredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    """Gives it dense. May allocate all that `shape` declares, so check that first."""


class _Archive:
    def __init__(self, content: bytes) -> None:
        # Counted before zipfile makes an object of each.
        if content.count(_ZIP_ENTRY_SIGNATURE) > _MAX_ENTRIES:
            raise PayloadError(f"is an archive of more than {_MAX_ENTRIES} entries")
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(content))
        except _DAMAGE:
            raise PayloadError(_DAMAGED) from None
        self.num_bytes = len(content)
        entries = self._zip.infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise PayloadError("is a compressed archive, which torch.save does not write")
        if sum(max(entry.file_size, entry.compress_size) for entry in entries) > len(content):
            raise PayloadError("is an archive that declares more bytes than it has")
        # All entries are in one folder, whose name varies.
        self._entries = {entry.filename.partition("/")[2]: entry for entry in entries}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def size(self, name: str) -> int:
        if name not in self._entries:
            raise PayloadError("is an archive that lacks a part of what torch.save writes")
        return self._entries[name].file_size

    def read(self, name: str) -> bytes:
        size = self.size(name)
        try:
            content = self._zip.read(self._entries[name])
        except _DAMAGE:
            raise PayloadError(_DAMAGED) from None
        if len(content) != size:
            raise PayloadError(_DAMAGED)
        return content


def read_torch_file(content: bytes) -> DeclaredTensor:
    archive = _Archive(content)
    if "byteorder" in archive and archive.read("byteorder") != b"little":
        raise PayloadError("was written on a big-endian machine")
    if archive.size("data.pkl") > _MAX_PICKLE_BYTES:
        raise PayloadError(_NOT_A_TENSOR)
    try:
        described = read_inert(archive.read("data.pkl"))
    except NotPlainError:
        raise PayloadError(_NOT_A_TENSOR) from None
    except (ValueError, LookupError):
        raise PayloadError(_DAMAGED) from None
    match described:
        case Call(Name("torch._utils._rebuild_parameter"), (data, _, _)):
            return _strided(archive, data)
        case Call(
            Name("torch._utils._rebuild_sparse_tensor"),
            (Call(Name("torch.serialization._get_layout"), (str(layout),)), tuple(parts)),
        ):
            return _sparse(archive, layout, parts)
    return _strided(archive, described)


def _strided(archive: _Archive, described: object) -> DeclaredTensor:
    match described:
        case Call(
            Name("torch._utils._rebuild_tensor_v2"),
            (Reference(("storage", Name(storage), str(key), _, _)), offset, shape, strides, _, _),
        ) if storage in _STORAGE_DTYPES:
            dtype, entry = _STORAGE_DTYPES[storage], f"data/{key}"
            return _view(
                archive, entry, dtype, _sizes((offset,))[0], _sizes(shape), _sizes(strides)
            )
        case Call(Name("torch._utils._rebuild_tensor_v3")):
            raise PayloadError("has an 8-bit float or unsigned dtype, expected a wider float")
    raise PayloadError(_NOT_A_TENSOR)


def _view(
    archive: _Archive,
    entry: str,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> DeclaredTensor:
    if len(shape) != len(strides):
        raise PayloadError(_DAMAGED)
    is_empty = 0 in shape
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    num_stored = archive.size(entry) // dtype.itemsize
    if not is_empty and offset + reach > num_stored:
        raise PayloadError(
            f"has a shape and strides that need {offset + reach} values, and stores {num_stored}"
        )

    def load() -> Tensor:
        if is_empty:
            return torch.empty(shape, dtype=dtype)
        stored = torch.frombuffer(bytearray(archive.read(entry)), dtype=dtype, count=num_stored)
        return stored.as_strided(shape, strides, offset)

    return DeclaredTensor(shape, dtype, load)


def _sparse(archive: _Archive, layout: str, parts: tuple[object, ...]) -> DeclaredTensor:
    match parts:
        case (indices, stored, Call(Name("torch.Size"), (size,)), *_) if (
            layout == "torch.sparse_coo"
        ):
            index_parts = [_strided(archive, indices)]
        case (starts, indices, stored, Call(Name("torch.Size"), (size,))) if (
            layout in _COMPRESSED_AXIS
        ):
            index_parts = [_strided(archive, starts), _strided(archive, indices)]
        case _:
            raise PayloadError("is a sparse tensor in a layout other than COO, CSR and CSC")
    shape, values = _sizes(size), _strided(archive, stored)
    if any(part.dtype not in (torch.int32, torch.int64) for part in index_parts):
        raise PayloadError(_BAD_SPARSE)
    # With zero strides, a few stored values could declare any number of entries.
    if any(math.prod(part.shape) > archive.num_bytes for part in (*index_parts, values)):
        raise PayloadError("is a sparse tensor that declares more entries than it stores")

    def load() -> Tensor:
        try:
            indices = [part.load().long() for part in index_parts]
            if layout in _COMPRESSED_AXIS:
                indices = [_coordinates(indices[0], indices[1], shape, _COMPRESSED_AXIS[layout])]
            sparse = torch.sparse_coo_tensor(
                indices[0], values.load(), shape, check_invariants=True
            )
            return sparse.to_dense()
        except (RuntimeError, IndexError):
            raise PayloadError(_BAD_SPARSE) from None

    return DeclaredTensor(shape, values.dtype, load)


def _coordinates(starts: Tensor, indices: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """Turns CSR or CSC indices into those of COO."""
    if len(shape) != 2 or starts.shape != (shape[axis] + 1,) or indices.dim() != 1:
        raise PayloadError(_BAD_SPARSE)
    if starts[0] != 0 or starts[-1] != len(indices) or (starts[1:] < starts[:-1]).any():
        raise PayloadError(_BAD_SPARSE)
    expanded = torch.repeat_interleave(starts.diff())
    return torch.stack((expanded, indices) if axis == 0 else (indices, expanded))


def _sizes(described: Any) -> tuple[int, ...]:
    if isinstance(described, tuple) and all(
        type(size) is int and 0 <= size < 2**63 for size in described
    ):
        return described
    raise PayloadError("declares a size, stride or offset that is negative or no 64-bit integer")
