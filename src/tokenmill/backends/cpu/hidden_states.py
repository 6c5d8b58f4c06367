"""A row of numbers for each position, in the pages of the cache. kernels/rows.c has the ops."""

from dataclasses import dataclass
from typing import Any

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.pools import Pool
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Entry, Tape, Value
from tokenmill.backends.step import PAGE_SIZE


@dataclass(frozen=True, slots=True)
class PagedHiddenStates:
    address: int
    width: int

    def keep(self, x: Any, step: Tape) -> None:
        x.check_width(self.width)
        step.entries.append(Entry(Kind.KEEP, self.address, x, None))

    def previous(self, step: Tape) -> Any:
        return step.record(Kind.RECALL, self.address, None, Value(step, self.width))


def add_hidden_states(runtime: Runtime, pages: Pool, width: int) -> PagedHiddenStates:
    address = runtime.keep(abi.PoolPart())
    pages.add(abi.PoolPart.from_address(address), 2 * PAGE_SIZE * abi.round_up(width, 2))
    return PagedHiddenStates(address, width)
