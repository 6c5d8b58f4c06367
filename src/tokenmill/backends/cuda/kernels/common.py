"""What several kernels share."""

from collections import namedtuple

import numpy as np
import triton
import triton.language as tl

from tokenmill.backends import step
from tokenmill.backends.cuda import records


class _Columns(tl.constexpr):  # type: ignore[misc]
    """A record's word offsets by name, and its size as `words`.

    A `constexpr` is the one kind of global that Triton's cache of compiled kernels is keyed on.
    """

    def __init__(self, record: np.dtype[np.void]) -> None:
        offsets = {name: field[1] // 4 for name, field in (record.fields or {}).items()}
        offsets["words"] = records.words_in(record)
        super().__init__(namedtuple("Columns", offsets)(**offsets))
        self.__dict__.update(offsets)


ROW, TASK, METADATA, RESULT = map(
    _Columns, (records.ROW, records.TASK, records.METADATA, step.RESULT)
)
TAG, SEQUENCE = _Columns(records.TAG), _Columns(records.SEQUENCE)
SUMMARY, FILTER = _Columns(records.SUMMARY), _Columns(records.FILTER)
PAGE_SIZE = tl.constexpr(step.PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def pointer_in(cell: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The cache is found through a cell, so that graphs can be captured before it is sized."""
    return tl.multiple_of(tl.load(cell).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def cache_in(cell: tl.tensor, like: tl.tensor, IS_INT8: tl.constexpr) -> tl.tensor:
    NUMBER: tl.constexpr = tl.uint8 if IS_INT8 else like.dtype.element_ty
    return tl.multiple_of(tl.load(cell).to(tl.pointer_type(NUMBER)), 16)


@triton.jit
def as_floats(words: tl.tensor) -> tl.tensor:
    return words.to(tl.pointer_type(tl.float32))


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(as_floats(word))


@triton.jit
def page_start(
    page: tl.tensor,
    kv_head: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    IS_INT8: tl.constexpr,
) -> tl.tensor:
    """The cache is `[page, head, key or value, slot, dimension]`, and may pass 2**31 elements.

    In int8 a byte is its integer plus 128, and each head's are followed by their float32 scales.
    """
    SIZE: tl.constexpr = 2 * PAGE_SIZE * (HEAD_DIM + 4 if IS_INT8 else HEAD_DIM)
    return (page.to(tl.int64) * NUM_KV_HEADS + kv_head) * SIZE


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`."""
    return CAP - (2 * CAP) / (tl.exp2(x * (2 * LOG2_E / CAP)) + 1)


@triton.jit
def inverse_rms(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """One over the root mean square of the last axis, whose padding must be zeros."""
    return tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) / WIDTH + EPS)
