"""Reads the one tensor in a file from `torch.save`, trusting nothing that the file declares.

`torch.load(weights_only=True)` cannot do this. It lets a tiny file call `bytearray` or
`torch.Tensor` with any size, inflates compressed entries, and refuses pickle protocol 4.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmill.media.inline import PayloadError

_MAX_ENTRIES = 32
_MAX_PICKLE_BYTES = 4096
"""A tensor's description takes a few hundred."""
_MAX_DIMENSIONS = 16
"""A pickle can use one shape hundreds of times, and each use costs time for every dimension."""
_MAX_SPARSE_ENTRIES = 2**22
"""More than the largest payload holds in COO. Each takes up to 60 bytes on its way to dense."""
_ZIP_ENTRY_SIGNATURE = b"PK\x01\x02"
_OPCODES = (
    (pickle.PROTO + pickle.FRAME + pickle.MARK + pickle.STOP)
    + (pickle.NONE + pickle.NEWTRUE + pickle.NEWFALSE + pickle.BINUNICODE + pickle.SHORT_BINUNICODE)
    + (pickle.BININT + pickle.BININT1 + pickle.BININT2 + pickle.LONG1)
    + (pickle.EMPTY_TUPLE + pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3)
    + (pickle.BINPUT + pickle.LONG_BINPUT + pickle.MEMOIZE + pickle.BINGET + pickle.LONG_BINGET)
    + (pickle.GLOBAL + pickle.STACK_GLOBAL + pickle.REDUCE + pickle.BINPERSID)
)
"""None of them hashes an object or sets its state."""
_COMPRESSED_AXIS = {"torch.sparse_csr": 0, "torch.sparse_csc": 1}

_DAMAGE = (zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError, struct.error)
_DAMAGED = "is a damaged torch.save file"
_NOT_A_TENSOR = "holds something other than one plain tensor, such as a dict, a list or an object"
_BAD_SPARSE = "is a sparse tensor whose indices do not fit its shape or its values"


@dataclass(frozen=True, slots=True)
class DeclaredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    """Gives it dense. May allocate all that `shape` declares, so check that first."""


def read_torch_file(content: bytes) -> DeclaredTensor:
    try:
        declared = _Unpickler(content).load()
    except (KeyError, TypeError):
        raise PayloadError(_NOT_A_TENSOR) from None
    except (*_DAMAGE, IndexError, pickle.UnpicklingError):
        raise PayloadError(_DAMAGED) from None
    if not isinstance(declared, DeclaredTensor):
        raise PayloadError(_NOT_A_TENSOR)
    return declared


class _Unpickler(pickle._Unpickler):
    """The one written in Python: the one in C allocates any memo size that a file asks for."""

    dispatch = {code: pickle._Unpickler.dispatch[code] for code in _OPCODES}  # noqa: RUF012

    def __init__(self, content: bytes) -> None:
        self._num_bytes = len(content)
        self._entries = _unzip(content)
        if self._entries.get("byteorder", b"little") != b"little":
            raise PayloadError("was written on a big-endian machine")
        if len(self._entry("data.pkl")) > _MAX_PICKLE_BYTES:
            raise PayloadError(_NOT_A_TENSOR)
        super().__init__(io.BytesIO(self._entry("data.pkl")))

    def find_class(self, module: str, name: str) -> object:
        """Nothing that the file names is imported: it gets stand-ins that allocate nothing."""
        match f"{module}.{name}":
            case "torch._utils._rebuild_tensor_v2":
                return self._strided
            case "torch._utils._rebuild_tensor_v3":
                raise PayloadError("has an 8-bit float or unsigned dtype, expected a wider float")
            case "torch._utils._rebuild_sparse_tensor":
                return self._sparse
            case "torch._utils._rebuild_parameter" | "torch.serialization._get_layout":
                return lambda value, *_: value
            case "torch.Size":
                return _sizes
            case "collections.OrderedDict":
                return lambda: None
            case _ if module == "torch" and not name.startswith("Q"):
                return torch.serialization.StorageType(name).dtype
        raise PayloadError(_NOT_A_TENSOR)

    def persistent_load(self, reference: object) -> tuple[bytes, torch.dtype]:
        match reference:
            case ("storage", torch.dtype() as dtype, str(key), _, _):
                return self._entry(f"data/{key}"), dtype
        raise PayloadError(_NOT_A_TENSOR)

    def _entry(self, name: str) -> bytes:
        if name not in self._entries:
            raise PayloadError("is an archive that lacks a part of what torch.save writes")
        return self._entries[name]

    def _strided(
        self, storage: Any, offset: int, shape: Any, strides: Any, _grad: object, _hooks: object
    ) -> DeclaredTensor:
        content, dtype = storage
        if not isinstance(content, bytes) or not isinstance(dtype, torch.dtype):
            raise PayloadError(_NOT_A_TENSOR)
        (offset,), shape, strides = _sizes((offset,)), _sizes(shape), _sizes(strides)
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
        num_stored = len(content) // dtype.itemsize
        if 0 in shape:
            return DeclaredTensor(shape, dtype, lambda: torch.empty(shape, dtype=dtype))
        if offset + reach > num_stored:
            raise PayloadError(
                f"has a shape and strides that need {offset + reach} values, "
                f"and stores {num_stored}"
            )

        def load() -> Tensor:
            stored = torch.frombuffer(bytearray(content), dtype=dtype, count=num_stored)
            return stored.as_strided(shape, strides, offset)

        return DeclaredTensor(shape, dtype, load)

    def _sparse(self, layout: object, parts: tuple[Any, ...]) -> DeclaredTensor:
        match layout, parts:
            case "torch.sparse_coo", (indices, values, size, *_):
                index_parts, axis = [indices], None
            case str(name), (starts, indices, values, size) if name in _COMPRESSED_AXIS:
                index_parts, axis = [starts, indices], _COMPRESSED_AXIS[name]
            case _:
                raise PayloadError("is a sparse tensor in a layout other than COO, CSR and CSC")
        shape = _sizes(size)
        for part in (*index_parts, values):
            # A part that was sparse in turn could multiply the work at each level.
            if not isinstance(part, DeclaredTensor) or isinstance(part, _Sparse):
                raise PayloadError(_NOT_A_TENSOR)
            # With zero strides, a few stored values could declare any number of entries.
            if math.prod(part.shape) > self._num_bytes:
                raise PayloadError("is a sparse tensor that declares more entries than it stores")
        sizes = [math.prod(values.shape), *(math.prod(part.shape) // 2 for part in index_parts)]
        if max(sizes) > _MAX_SPARSE_ENTRIES:
            raise PayloadError(f"is a sparse tensor of more than {_MAX_SPARSE_ENTRIES} entries")
        if any(part.dtype not in (torch.int32, torch.int64) for part in index_parts):
            raise PayloadError(_BAD_SPARSE)

        def load() -> Tensor:
            try:
                index = [part.load().long() for part in index_parts]
                places = index[0] if axis is None else _coordinates(index[0], index[1], shape, axis)
                sparse = torch.sparse_coo_tensor(
                    places, values.load(), shape, check_invariants=True
                )
                return sparse.to_dense()
            except (RuntimeError, IndexError):
                raise PayloadError(_BAD_SPARSE) from None

        return _Sparse(shape, values.dtype, load)


class _Sparse(DeclaredTensor):
    pass


def _unzip(content: bytes) -> dict[str, bytes]:
    """Takes no more memory than `content` does."""
    # Counted before zipfile makes an object of each.
    if content.count(_ZIP_ENTRY_SIGNATURE) > _MAX_ENTRIES:
        raise PayloadError(f"is an archive of more than {_MAX_ENTRIES} entries")
    archive = zipfile.ZipFile(io.BytesIO(content))
    entries = archive.infolist()
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise PayloadError("is a compressed archive, which torch.save does not write")
    if sum(max(entry.file_size, entry.compress_size) for entry in entries) > len(content):
        raise PayloadError("is an archive that declares more bytes than it has")
    # All entries are in one folder, whose name varies.
    return {entry.filename.partition("/")[2]: archive.read(entry) for entry in entries}


def _coordinates(starts: Tensor, indices: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """Turns CSR or CSC indices into those of COO."""
    if len(shape) != 2 or starts.shape != (shape[axis] + 1,) or indices.dim() != 1:
        raise PayloadError(_BAD_SPARSE)
    if starts[0] != 0 or starts[-1] != len(indices) or (starts[1:] < starts[:-1]).any():
        raise PayloadError(_BAD_SPARSE)
    expanded = torch.repeat_interleave(starts.diff())
    return torch.stack((expanded, indices) if axis == 0 else (indices, expanded))


def _sizes(described: Any) -> tuple[int, ...]:
    if isinstance(described, tuple) and len(described) > _MAX_DIMENSIONS:
        raise PayloadError(f"declares {len(described)} dimensions, expected 2")
    if isinstance(described, tuple) and all(
        type(size) is int and 0 <= size < 2**63 for size in described
    ):
        return described
    raise PayloadError("declares a size, stride or offset that is negative or no 64-bit integer")
