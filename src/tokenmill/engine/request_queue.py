"""The sequences that wait, in order of arrival and in order of size."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, KeysView
from itertools import count

from tokenmill.engine.sequence import Sequence

LARGE_GROUP = 16
"""The most answers to one prompt. Only a request with several prompts brings more sequences."""


class RequestQueue:
    """Iterates in order of arrival, with preempted sequences first.

    A group's prompts arrive one at a time: the next joins the queue when the last has left it. So
    a request waits for at most one prompt of each that is before it.
    """

    def __init__(self, size_of: Callable[[Sequence], int]) -> None:
        self._size_of = size_of
        self._sizes: OrderedDict[Sequence, int | None] = OrderedDict()
        self._by_size: list[tuple[int, int, Sequence]] = []
        self._queued: dict[Hashable, dict[Sequence, None]] = {}
        self._backlogs: dict[Hashable, OrderedDict[Sequence, None]] = {}
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sizes)

    @property
    def groups(self) -> KeysView[Hashable]:
        return self._queued.keys()

    def shortest_first(self) -> Iterator[tuple[int, Sequence]]:
        return ((size, sequence) for size, _, sequence in self._by_size)

    def add(self, sequence: Sequence) -> None:
        self._backlogs.setdefault(sequence.group, OrderedDict())[sequence] = None
        self._advance(sequence.group)

    def prepend(self, sequence: Sequence) -> None:
        """Leaves it unlisted by size, or it could displace the one that it made way for."""
        self._queued.setdefault(sequence.group, {})[sequence] = None
        self._sizes[sequence] = None
        self._sizes.move_to_end(sequence, last=False)

    def send_back(self, group: Hashable) -> None:
        """Has the group's sequences arrive again, and overtake nobody."""
        for sequence in sorted(self._queued.get(group, ()), key=lambda each: each.id):
            self._unlist(sequence)
            self._sizes[sequence], sequence.arrival = None, next(self._arrivals)

    def discard(self, sequence: Sequence) -> None:
        self._unlist(sequence)
        self._queued.get(sequence.group, {}).pop(sequence, None)
        self._backlogs.get(sequence.group, OrderedDict()).pop(sequence, None)
        self._advance(sequence.group)

    def _unlist(self, sequence: Sequence) -> None:
        size = self._sizes.pop(sequence, None)
        if size is not None:
            del self._by_size[bisect_left(self._by_size, (size, sequence.id))]

    def _advance(self, group: Hashable) -> None:
        queued, backlog = self._queued.setdefault(group, {}), self._backlogs.get(group)
        while backlog:
            sequence = next(iter(backlog))
            shared = sequence.shared_prompt
            if queued and not (shared and shared is next(reversed(queued)).shared_prompt):
                break
            del backlog[sequence]
            queued[sequence], sequence.arrival = None, next(self._arrivals)
            self._sizes[sequence] = size = self._size_of(sequence)
            insort(self._by_size, (size, sequence.id, sequence))
        if not queued:
            del self._queued[group]
        if not backlog:
            self._backlogs.pop(group, None)
