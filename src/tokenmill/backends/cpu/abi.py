"""The kernels' structures and entry points. kernels/abi.h is mirrored field for field."""

import ctypes
import struct
from ctypes import c_bool, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any

ROW_ALIGN = 64
MAX_LANES = 16

Kind = IntEnum(
    "Kind",
    "EMBED NORM SELECT ENCODE CACHE ADD GATE JOIN KEEP RECALL "
    "SQUARES RESCALE "
    "MATMUL LORA EXPERTS ATTEND RECUR SAMPLE PACKED HEADS",
    start=0,
)
CacheType = IntEnum("CacheType", "FP16 BF16 INT8 LATENT", start=0)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class LoraTable(ctypes.Structure):
    _fields_ = fields((c_void_p, "a b"), (c_int32, "rank"))


class Embedding(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "table positions slots"), (c_float, "scale"), (c_int32, "given_start")
    )


class Norm(ctypes.Structure):
    _fields_ = fields((c_void_p, "weight bias"), (c_float, "eps"), (c_int32, "is_centered"))


class QkNorm(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "weight"), (c_int32 * 3, "starts"), (c_float * 2, "shares"), (c_float, "eps")
    )


class Elementwise(ctypes.Structure):
    _fields_ = fields((c_float, "scale"), (c_int32, "activation is_sigmoid"))


class PoolPart(ctypes.Structure):
    _fields_ = fields((c_void_p, "start"), (c_int64, "stride"))


class Attention(ctypes.Structure):
    _fields_ = fields(
        (c_int32, "num_heads num_kv_heads head_dim window num_rotary_pairs cache_type value_dim"),
        (c_int32, "key_width value_width head_bytes is_bidirectional shares_cache skips_first"),
        (c_float, "scale soft_cap"),
        (c_void_p, "cos sin query_scales sinks rotary_axes query_norm key_norm value_norm"),
        (PoolPart, "pool"),
    )


class PackedAttention(ctypes.Structure):
    _fields_ = fields(
        (c_int32, "num_heads num_kv_heads head_dim before after num_rotary_pairs max_distance"),
        (c_float, "scale"),
        (c_void_p, "cos sin distance_bias query_norm key_norm"),
    )


class Recurrent(ctypes.Structure):
    _fields_ = fields(
        (c_int32, "num_key_heads num_value_heads key_dim value_dim"),
        (c_int32, "num_channels num_taps value_width"),
        (c_void_p, "convolution convolution_bias decay_rates time_bias skips norm"),
        (PoolPart, "pool"),
    )


class PerHead(ctypes.Structure):
    _fields_ = fields((c_void_p, "matrices"), (c_int32, "num_heads num_passed"))


class Expert(ctypes.Structure):
    _fields_ = fields((c_void_p, "gate up down"))


class Experts(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "experts lora scales selection_bias"),
        (c_int32, "num_experts top_k renormalizes is_sigmoid num_groups top_groups activation"),
        (c_float, "alpha limit"),
    )


class LoraPart(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "a b gains shifts"),
        (c_int32, "rank first_output num_outputs"),
        (c_float, "scale"),
    )


class Lora(ctypes.Structure):
    _fields_ = fields((c_void_p, "slots"), (c_int32, "num_slots num_parts max_rank"))


class Rows(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "data"),
        (c_int32, "stride width"),
        (c_void_p, "encoded_for"),
        (c_int32, "spans_step"),
    )


class Op(ctypes.Structure):
    _fields_ = fields(
        (c_int32, "kind is_on_logit_rows first_output"),
        (c_void_p, "layer upcoming"),
        (Rows, "in_ residual out second"),
    )


class EncoderStage(ctypes.Structure):
    _fields_ = fields((c_void_p, "ops"), (c_int32, "num_ops"))


class Progress(ctypes.Structure):
    _fields_ = fields((c_int32, "stage row"))


# These two are made on every step, for which `struct` is quicker than ctypes.
METADATA = struct.Struct("4d4P3f8i0d")
STEP = struct.Struct("4i15P")

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "open": (c_void_p, c_int32),
    "close": (None, c_void_p),
    "allocate": (c_void_p, c_void_p, c_int64),
    "encoded_floats": (c_int64, c_void_p, c_int32),
    "prepare": (c_bool, c_void_p, c_void_p, c_int32, c_int32),
    "run": (None, c_void_p, c_void_p, c_int32, c_void_p),
}


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"tokenmill_{name}")
        function.restype, function.argtypes = result, arguments
    return library
