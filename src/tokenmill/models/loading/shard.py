"""The part of a model that one rank holds."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Peers(Protocol):
    """The ranks that hold a model between them, seen from one."""

    rank: int
    size: int

    def wait_for_all(self) -> None: ...

    def add_up(self, part: Tensor) -> Tensor:
        """The sum of every rank's part."""

    def join(self, part: Tensor, width: int) -> Tensor:
        """Every rank's `span(width, ...)` of columns, side by side."""


@dataclass(frozen=True, slots=True)
class Shard:
    """Rows of the projections into a block, and so columns of the projection out of it."""

    rank: int = 0
    num_ranks: int = 1

    @property
    def is_first(self) -> bool:
        """The first rank alone adds what must count once in a sum over ranks."""
        return self.rank == 0

    def span(self, total: int, block: int = 1) -> range:
        """Gives this rank's share, in whole blocks if there are enough to go round."""
        block = 1 if total % block or total < block * self.num_ranks else block
        return widen(span(total // block, self.rank, self.num_ranks), block)

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """Whole KV heads with all their query heads, or one KV head with a part of them."""
        rank, num_ranks, group = self.rank, self.num_ranks, num_heads // num_kv_heads
        if num_ranks <= num_kv_heads:
            own = self.span(num_kv_heads)
            return range(own.start * group, own.stop * group), own
        kv_head = next(h for h in range(num_kv_heads) if rank in span(num_ranks, h, num_kv_heads))
        holders = span(num_ranks, kv_head, num_kv_heads)
        part, first = span(group, holders.index(rank), len(holders)), kv_head * group
        return range(first + part.start, first + part.stop), range(kv_head, kv_head + 1)


def span(total: int, rank: int, num_ranks: int) -> range:
    return range(total * rank // num_ranks, total * (rank + 1) // num_ranks)


def widen(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
