"""Fails a launch whose result could depend on the order in which a card runs its programs."""

import numpy as np


class Accesses:
    """Of one launch. Atomics may meet each other, but nothing else."""

    def __init__(self):
        self._by_kind = {"load": [], "store": [], "atomic": []}

    def add(self, kind, program, addresses, first, end):
        self._by_kind[kind].append((program, addresses, first, end))

    def assert_no_race(self):
        loads, stores, atomics = self._by_kind.values()
        for writes, others in ((stores, loads + atomics), (atomics, loads)):
            if writes:
                _assert_apart(writes, others, may_share=writes is atomics)


def _assert_apart(writes, others, may_share):
    addresses, programs = _flattened(writes)
    order = np.lexsort((programs, addresses))
    addresses, programs = addresses[order], programs[order]
    is_shared = (addresses[1:] == addresses[:-1]) & (programs[1:] != programs[:-1])
    assert may_share or not is_shared.any(), "two programs write the same place"
    spans = np.array([each[2:] for each in others], np.uint64).reshape(-1, 2)
    is_near = np.diff(addresses.searchsorted(spans))[:, 0] > 0
    if is_near.any():
        read, readers = _flattened([others[nth] for nth in np.flatnonzero(is_near)])
        first, end = addresses.searchsorted(read), addresses.searchsorted(read, "right")
        meets = first < end
        for writers in (programs[first[meets]], programs[end[meets] - 1]):
            assert (writers == readers[meets]).all(), "a program reads what another writes"


def _flattened(accesses):
    programs, addresses, *_ = zip(*accesses, strict=True)
    return np.concatenate(addresses), np.repeat(programs, [len(each) for each in addresses])
