"""Codes that come several at a time from a list, and so take fewer bits than their own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.weights.code_blocks import BYTES_AT_ONCE, Bytes, field_of


@dataclass(frozen=True, slots=True)
class Codebook:
    """A block holds the uint16 index of each entry, and then the lowest bit of each code."""

    num_codes: ClassVar[int] = 32

    entries: Callable[[], Bytes] = field(repr=False)
    """Gives `[1 << index_bits, entry_size]` codes."""
    entry_size: int
    """4 or 8."""
    index_bits: int
    """8 to 12."""
    has_signs: bool
    """If so, the entries' codes are even, and the lowest bit is a sign. If not, it is left zero."""

    @property
    def num_bytes(self) -> int:
        return self._index_bytes + self.num_codes // 8

    @property
    def _index_bytes(self) -> int:
        return 2 * self.num_codes // self.entry_size

    def pack(self, indices: NDArray[Any], signs: Bytes | None) -> Bytes:
        """Gives blocks one after another. `signs` has a byte for each 8 codes."""
        kind = np.dtype([("indices", f"V{self._index_bytes}"), ("signs", np.uint32)])
        blocks = np.empty(indices.size * self.entry_size // self.num_codes, kind)
        blocks["indices"] = indices.astype(np.uint16, copy=False).reshape(-1).view(kind["indices"])
        blocks["signs"] = 0 if signs is None else signs.reshape(-1).view(np.uint32)
        return blocks.view(np.uint8)

    def unpack(self, rows: Tensor) -> Tensor:
        """Gives a byte for each code."""
        blocks = rows.numpy().reshape(-1, self.num_bytes)
        entries = self.entries().view(f"u{self.entry_size}")
        codes = np.empty((len(blocks), self.num_codes), np.uint8)
        step = BYTES_AT_ONCE // self.num_codes
        for first in range(0, len(blocks), step):
            own, target = blocks[first : first + step], codes[first : first + step]
            indices = field_of(own, 0, self._index_bytes).view(np.uint16)
            # With the default mode, numpy would fill a copy.
            entries.take(indices, out=target.view(entries.dtype), mode="wrap")
            if self.has_signs:
                signs = field_of(own, self._index_bytes, self.num_codes // 8)
                target |= np.unpackbits(signs, bitorder="little").reshape(target.shape)
        width = rows.shape[1] // self.num_bytes * self.num_codes
        return torch.from_numpy(codes.reshape(len(rows), width))
