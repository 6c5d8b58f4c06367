"""Owns the kernels' threads and memory."""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.build import load_library
from tokenmill.backends.cpu.paths import KernelPath
from tokenmill.backends.cpu.turns import ALL_CORES, Turns
from tokenmill.backends.machine import available_threads
from tokenmill.backends.specs import NormWeights


class Runtime:
    """Addresses that it gives out hold until `close`, or until it is collected."""

    def __init__(self, path: KernelPath, num_threads: int) -> None:
        self._library = abi.declare(load_library(path))
        self._handle: int = require(self._library.tokenmill_open(num_threads))
        self._closer = weakref.finalize(self, self._library.tokenmill_close, self._handle)
        # At exit the engine's thread may still be inside a step.
        self._closer.atexit = False
        self.turn = ALL_CORES if 2 * num_threads > available_threads() else Turns()
        """Models that have been given few threads each run side by side."""

    def close(self) -> None:
        self._closer()

    def allocate(self, num_bytes: int) -> int:
        return require(self._library.tokenmill_allocate(self._open_handle(), num_bytes))

    def keep(self, structure: ctypes.Structure | ctypes.Array[Any]) -> int:
        size = ctypes.sizeof(structure)
        return ctypes.memmove(self.allocate(size), ctypes.byref(structure), size)

    def keep_numbers(self, tensor: Tensor | None, dtype: torch.dtype) -> int | None:
        """A copy, followed by zeros for the kernels to read past its end."""
        if tensor is None:
            return None
        numbers = tensor.to("cpu", dtype).contiguous()
        address = self.allocate(numbers.nbytes + abi.ROW_ALIGN * dtype.itemsize)
        return ctypes.memmove(address, numbers.data_ptr(), numbers.nbytes)

    def keep_floats(self, tensor: Tensor | None) -> int | None:
        return self.keep_numbers(tensor, torch.float32)

    def keep_norm(self, norm: NormWeights) -> int:
        weight, bias = map(self.keep_floats, (norm.weight, norm.bias))
        return self.keep(abi.Norm(weight, bias, norm.eps, norm.centered))

    def function(self, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
        """An entry point whose first argument is the runtime, with that filled in."""
        prototype = ctypes.CFUNCTYPE(result, ctypes.c_void_p, *arguments)
        return partial(prototype((f"tokenmill_{name}", self._library)), self._open_handle())

    def encoded_floats(self, matrix_address: int, max_rows: int) -> int:
        return int(self._library.tokenmill_encoded_floats(matrix_address, max_rows))

    def prepare(self, ops: ctypes.Array[abi.Op], max_rows: int) -> None:
        require(self._library.tokenmill_prepare(self._open_handle(), ops, len(ops), max_rows))

    def run(self, ops: ctypes.Array[abi.Op], step: bytes) -> None:
        """Releases the GIL."""
        with self.turn:
            self._library.tokenmill_run(self._open_handle(), ops, len(ops), step)

    def check_open(self) -> None:
        if not self._closer.alive:
            raise RuntimeError("The cpu back end has been closed.")

    def _open_handle(self) -> int:
        self.check_open()
        return self._handle


def floats_at(rows: abi.Rows, count: int) -> NDArray[np.float32]:
    memory = (ctypes.c_float * (count * rows.stride)).from_address(rows.data)
    return np.frombuffer(memory, np.float32).reshape(count, rows.stride)[:, : rows.width]


def require(result: int | None) -> int:
    if not result:
        raise MemoryError("The cpu back end could not get memory.")
    return result
