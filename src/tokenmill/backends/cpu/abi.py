"""The kernels' structures and entry points. kernels/abi.h is mirrored field for field."""

import ctypes
import struct
from ctypes import c_bool, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any

ROW_ALIGN = 64
MAX_LANES = 16

Kind = IntEnum(
    "Kind", ["EMBED", "NORM", "SELECT", "ENCODE", "CACHE", "MATMUL", "ATTEND", "SAMPLE"], start=0
)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Embedding(ctypes.Structure):
    _fields_ = fields((c_void_p, "table positions"), (c_float, "scale"))


class Norm(ctypes.Structure):
    _fields_ = fields((c_void_p, "weight bias"), (c_float, "eps"), (c_int32, "is_centered"))


class Attention(ctypes.Structure):
    _fields_ = fields(
        (c_int32, "num_heads num_kv_heads head_dim window num_rotary_pairs is_bf16"),
        (c_int32, "key_width value_width"),
        (c_float, "scale soft_cap"),
        (c_void_p, "cos sin query_norm key_norm cache"),
        (c_int64, "page_stride"),
    )


class Rows(ctypes.Structure):
    _fields_ = fields((c_void_p, "data"), (c_int32, "stride width"), (c_void_p, "encoded_for"))


class Op(ctypes.Structure):
    _fields_ = fields(
        (c_int32, "kind is_on_logit_rows"), (c_void_p, "layer upcoming"), (Rows, "in_ residual out")
    )


# These two are made on every step, for which `struct` is quicker than ctypes.
METADATA = struct.Struct("4d4P3f8i0d")
STEP = struct.Struct("4i8P")

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "open": (c_void_p, c_int32),
    "close": (None, c_void_p),
    "allocate": (c_void_p, c_void_p, c_int64),
    "encoded_floats": (c_int64, c_void_p, c_int32),
    "prepare": (c_bool, c_void_p, c_void_p, c_int32),
    "run": (None, c_void_p, c_void_p, c_int32, c_void_p),
}


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"tokenmill_{name}")
        function.restype, function.argtypes = result, arguments
    return library
