"""Fails an interpreted kernel that reads or writes outside its tensors, or whose programs race.

Left alone, the interpreter would follow a wild address into the process's own heap.
"""

import threading
import weakref

import numpy as np
import torch
from triton.runtime import interpreter

from tests.backends.cuda.support.races import Accesses
from tokenmill.backends.cuda.layers import Cache

_pools = weakref.WeakValueDictionary()
"""By address, which is all that a kernel is given of one."""
_launch = threading.local()


def check_bounds():
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    allocate, execute = Cache.allocate, executor.__call__

    def remember_pool(self, device, count):
        pool = allocate(self, device, count)
        _pools[pool.data_ptr()] = pool.untyped_storage()
        return pool

    def remember_spans(self, *arguments, **settings):
        _launch.spans = list(_spans((*arguments, *settings.values())))
        _launch.accesses = Accesses()
        execute(self, *arguments, **settings)
        _launch.accesses.assert_no_race()

    Cache.allocate, executor.__call__ = remember_pool, remember_spans
    builder.create_masked_load = _checked(builder.create_masked_load, "load", 0, 1)
    builder.create_masked_store = _checked(builder.create_masked_store, "store", 0, 2)
    builder.create_atomic_rmw = _checked(builder.create_atomic_rmw, "atomic", 1, 3)


def _spans(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from _spans(each)
        elif isinstance(each, torch.UntypedStorage):
            yield each.data_ptr(), each.data_ptr() + each.nbytes()
        elif isinstance(each, torch.Tensor):
            is_cell = each.dtype == torch.int64 and each.numel() == 1
            yield from _spans([each.untyped_storage(), is_cell and _pools.get(each.item())])


def _checked(access, kind, pointers_at, mask_at):
    def checked(self, *arguments):
        pointers, mask = arguments[pointers_at], arguments[mask_at]
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            first, end = int(used.min()), int(used.max()) + size
            if not any(start <= first and end <= stop for start, stop in _launch.spans):
                raise IndexError(f"{first:#x} to {end:#x} is outside the kernel's tensors")
            _launch.accesses.add(kind, hash(self.grid_idx), used, first, end)
        return access(self, *arguments)

    return checked
