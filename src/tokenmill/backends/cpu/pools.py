"""A pool of pages, or of state slots, in which several layers each have a part."""

import ctypes

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.runtime import Runtime

_MEMORY_PAGE = 4096


class Pool:
    """All layers of an entry lie together, so only the entries in use are ever resident."""

    def __init__(self, lender: "Pool | None" = None) -> None:
        """With a `lender`, which has the same layers and is open, it takes that one's memory."""
        self._lender, self._start = lender, 0
        self._offsets: dict[int, int] = {}
        """By the address of a layer's `PoolPart`."""
        self._size = 0

    @property
    def stride(self) -> int:
        """An odd number of memory pages, which spreads a layer's keys over the whole L2 cache."""
        return self._size and abi.round_up(self._size, _MEMORY_PAGE) | _MEMORY_PAGE

    def add(self, part: abi.PoolPart, num_bytes: int) -> None:
        """`part` lies in the runtime's memory, and `open` fills it in."""
        self._offsets[ctypes.addressof(part)] = self._size
        self._size += num_bytes

    def share(self, part: abi.PoolPart, earlier: abi.PoolPart) -> None:
        self._offsets[ctypes.addressof(part)] = self._offsets[ctypes.addressof(earlier)]

    def open(self, runtime: Runtime, count: int) -> None:
        if lender := self._lender:
            if list(lender._offsets.values()) != list(self._offsets.values()):
                raise ValueError("Models that share a cache must have the same layers.")
            self._start = lender._start
        else:
            memory = runtime.allocate(count * self.stride + _MEMORY_PAGE)
            self._start = abi.round_up(memory, _MEMORY_PAGE)
        for address, offset in self._offsets.items():
            part = abi.PoolPart.from_address(address)
            part.start, part.stride = self._start + offset, self.stride
