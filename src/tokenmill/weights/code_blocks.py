"""Where a file's blocks keep their codes. A back end that can read that never unpacks them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[Any]
"""An array of uint8, a type which numpy's annotations lose in a shift."""

Field = Callable[[int, int], Bytes]
"""Gives `[blocks, size]` for a start and a size."""

BYTES_AT_ONCE = 1 << 18
"""Each pass over this many bytes finds them in the processor's cache."""


class Plane(NamedTuple):
    """Some bits of each of a block's codes, in the order of `spread`."""

    start: int
    bits: int
    run: int
    """A multiple of 16, or 8 for four bits, or 1 for one or two."""


@dataclass(frozen=True, slots=True)
class CodeBlocks:
    num_codes: int
    num_bytes: int
    planes: tuple[Plane, ...]
    """One or two, with the low bits first."""
    flip: int = 0
    """The bits of a code that are stored inverted."""

    def unpack(self, rows: Tensor) -> Tensor:
        """Gives a byte for each code."""
        width = rows.shape[1] // self.num_bytes * self.num_codes
        codes = np.full((len(rows), width), self.flip, np.uint8)
        step = max(1, BYTES_AT_ONCE // rows.shape[1])
        for first in range(0, len(rows), step):
            blocks = rows[first : first + step].numpy().reshape(-1, self.num_bytes)
            target, shift = codes[first : first + step].reshape(len(blocks), -1), 0
            for start, bits, run in self.planes:
                numbers = spread(field_of(blocks, start, self.num_codes * bits // 8), bits, run)
                target ^= numbers << shift if shift else numbers
                shift += bits
        return torch.from_numpy(codes)


def field_of(blocks: Bytes, start: int, size: int) -> Bytes:
    """It is copied as one item, since numpy is slow on short rows of bytes."""
    return blocks[:, start : start + size].view(f"V{size}").copy().view(np.uint8)


def spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """A byte for each number. `run` bytes give their lowest `bits` first, then the next, and on."""
    packed = np.ascontiguousarray(packed)
    if bits == run == 1:
        return np.unpackbits(packed.reshape(-1), bitorder="little").reshape(len(packed), -1)
    if run == 1:
        words = packed.astype(f"u{8 // bits}")
        for half in (4, 2)[: 4 // bits]:
            words |= words << half * (8 // bits - 1)
            words &= sum((1 << half) - 1 << at for at in range(0, 64 // bits, half * 8 // bits))
        return words.view(np.uint8)
    result = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        numbers = (packed >> index * bits) & ((1 << bits) - 1)
        result[:, index] = numbers.reshape(-1).view(result.dtype)
    return result.view(np.uint8).reshape(len(packed), -1)
