"""The sequences that wait, in order of arrival and in order of size."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

from tokenmill.engine.sequence import Sequence


class RequestQueue:
    """Iterates in order of arrival, with preempted sequences first."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[Sequence, int | None] = OrderedDict()
        self._by_size: list[tuple[int, int, Sequence]] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sizes)

    def shortest_first(self) -> Iterator[tuple[int, Sequence]]:
        return ((size, sequence) for size, _, sequence in self._by_size)

    def add(self, sequence: Sequence, size: int) -> None:
        self._sizes[sequence] = size
        insort(self._by_size, (size, sequence.id, sequence))

    def prepend(self, sequence: Sequence) -> None:
        """Leaves it unlisted by size, or it could displace the one that it made way for."""
        self._sizes[sequence] = None
        self._sizes.move_to_end(sequence, last=False)

    def discard(self, sequence: Sequence) -> None:
        size = self._sizes.pop(sequence, None)
        if size is not None:
            del self._by_size[bisect_left(self._by_size, (size, sequence.id))]
