"""Mends Triton's interpreter, so that it runs the kernels exactly as they are shipped.

Needs TRITON_INTERPRET=1 from before Triton is first imported, and spoils the process for compiling.
"""

import functools
import operator
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.backends.cuda.support.bounds import check_bounds
from tests.backends.cuda.support.ptx import run_ptx

_Builder = interpreter.InterpreterBuilder
_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
"""These are held as their bits, which the interpreter would multiply as integers."""

order = SimpleNamespace(is_reversed=False)
"""Of a launch's programs."""


@functools.cache
def mend():
    _Builder.cast_impl = _cast
    _Builder.create_fp_to_fp = lambda self, source, target, rounding: _cast(self, source, target)
    _Builder.create_dot = _dot
    _Builder.create_inline_asm = _inline_asm
    _Builder.set_grid_idx = _set_program
    # The interpreter patches the language anew for every call of a helper, which takes most of
    # its time. Once is enough in a process that never compiles.
    for language_user in (_cast, tl.sum.fn):
        interpreter._patch_lang(language_user)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    tl.multiple_of = _multiple_of
    # Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    _remember_types()
    check_bounds()


def _remember_types():
    """Left alone, the interpreter spends most of its time describing the same few types again."""
    describe_block, describe_tensor = tl.block_type.__init__, tl.tensor.__init__
    find_dtype = interpreter._get_np_dtype
    broadcast = interpreter.interpreter_semantic.broadcast_impl_value
    blocks, tensors, dtypes = {}, {}, {}

    def new_block(self, element_ty, shape):
        sizes = tuple([getattr(each, "value", each) for each in shape])
        if (key := (element_ty.name, sizes)) not in blocks:
            describe_block(self, element_ty, shape)
            blocks[key] = vars(self) | {"sizes": sizes}
        vars(self).update(blocks[key])

    def new_tensor(self, handle, type):
        if type.name not in tensors:
            describe_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    def broadcast_if_unlike(left, right):
        is_alike = getattr(left.type, "sizes", ()) == getattr(right.type, "sizes", ())
        return (left, right) if is_alike else broadcast(left, right)

    tl.block_type.__init__, tl.tensor.__init__ = new_block, new_tensor
    interpreter._get_np_dtype = numpy_dtype
    interpreter.interpreter_semantic.broadcast_impl_value = broadcast_if_unlike


def _set_program(self, *place):
    last = (size - 1 - at for size, at in zip(self.grid_dim, place, strict=True))
    self.grid_idx = tuple(last) if order.is_reversed else place


def _multiple_of(x, multiple):
    """The compiler takes this on trust, and a card's wide loads fault if it is not so."""
    assert operator.index(x) % operator.index(multiple) == 0, f"{x} is no multiple of {multiple}"
    return x


def _inline_asm(self, text, constraints, inputs, types, is_pure, pack):
    assert pack == 1
    results = run_ptx(text, constraints, [each.data for each in inputs])
    return SimpleNamespace(get_result=lambda nth: interpreter.TensorHandle(results[nth], tl.uint32))


def _numbers(handle):
    if (types := _AS_BITS.get(handle.dtype.scalar.name)) is None:
        return handle.data
    return torch.from_numpy(handle.data.copy()).view(types[0]).float().numpy()


def _cast(self, source, target):
    numbers = _numbers(source)
    if types := _AS_BITS.get(target.scalar.name):
        # To the nearest, as a card does. The interpreter cuts the bits off.
        rounded = torch.from_numpy(numbers.astype(np.float32)).to(types[0])
        return interpreter.TensorHandle(rounded.view(types[1]).numpy(), target.scalar)
    converted = numbers.astype(interpreter._get_np_dtype(target))
    return interpreter.TensorHandle(converted, target.scalar)


def _dot(self, left, right, total, *precision):
    """Rounds after every 16 products, as a tensor core does, and so for any depth of tile alike.

    Those are added in float64, so that the host's BLAS cannot make a row depend on its place. A
    tensor core reads only ten bits of a float32's mantissa.
    """
    left, right = (_numbers(each).astype(np.float32).view(np.uint32) for each in (left, right))
    left, right = ((each >> 13 << 13).view(np.float32).astype(np.float64) for each in (left, right))
    total = total.data
    for done in range(0, len(right), 16):
        total = (left[:, done : done + 16] @ right[done : done + 16] + total).astype(np.float32)
    return interpreter.TensorHandle(total, tl.float32)
