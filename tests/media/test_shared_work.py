import os
import platform
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.media.pictures import never
from tests.media.refusals import refused
from tests.support.waiting import wait_until
from tokenmill.media.shared_work import SharedWork


@pytest.fixture
def shared():
    shared = SharedWork("test", 1, max_bytes=100)
    yield shared
    shared.close()


def sized(nbytes):
    return lambda _: np.zeros(nbytes, np.uint8)


class Caller:
    """Waits for a result on a thread of its own, until `leave`."""

    def __init__(self, shared, key, work):
        self._is_waiting, self._has_left = threading.Event(), threading.Event()
        thread = ThreadPoolExecutor(1)
        self.outcome = thread.submit(shared.get, key, work, self._cancelled)
        thread.shutdown(wait=False)
        assert self._is_waiting.wait(10)

    def _cancelled(self):
        self._is_waiting.set()
        return self._has_left.is_set()

    def leave(self):
        self._has_left.set()
        with pytest.raises(CancelledError):
            self.outcome.result(10)


class SlowWork:
    def __init__(self):
        self.num_runs = 0
        self.may_end = threading.Event()

    def __call__(self, stop_if_unwanted):
        self.num_runs += 1
        while not self.may_end.wait(0.002):
            stop_if_unwanted()
        return np.zeros(1)


def test_the_results_used_last_are_kept_within_the_budget(shared):
    for key, nbytes in [(b"a", 40), (b"b", 40), (b"a", 40), (b"c", 40), (b"huge", 101)]:
        assert shared.get(key, sized(nbytes), never).nbytes == nbytes
    assert [key for key in (b"a", b"b", b"c", b"huge") if shared.peek(key) is not None] == [
        b"a",
        b"c",
    ]


def test_callers_share_one_run_even_if_the_first_leaves(shared):
    work = SlowWork()
    first, second, third = (Caller(shared, b"key", work) for _ in range(3))
    first.leave()
    work.may_end.set()
    assert second.outcome.result(10) is third.outcome.result(10)
    assert work.num_runs == 1


def test_work_that_nobody_waits_for_stops_or_never_starts(shared):
    running, queued = SlowWork(), SlowWork()
    callers = [Caller(shared, b"running", running), Caller(shared, b"queued", queued)]
    wait_until(lambda: running.num_runs)
    for caller in reversed(callers):
        caller.leave()
    assert shared.get(b"running", sized(7), never).nbytes == 7
    assert queued.num_runs == 0


def test_close_fails_running_queued_and_later_work_with_a_code(shared):
    callers = [Caller(shared, key, SlowWork()) for key in (b"running", b"queued")]
    shared.close()
    for caller in callers:
        with refused("E2000", "shutting down"):
            caller.outcome.result(10)
    with refused("E2000", "shutting down"):
        shared.get(b"later", sized(7), never)


def test_a_failure_is_not_remembered(shared):
    with pytest.raises(ZeroDivisionError):
        shared.get(b"key", lambda _: 1 / 0, never)
    assert shared.get(b"key", sized(7), never).nbytes == 7


@pytest.mark.only_if(sys.platform == "linux")  # Only there does a thread have a priority.
def test_work_runs_at_a_lower_priority_and_the_caller_keeps_its_own(shared):
    before = os.nice(0)
    assert shared.get(b"key", lambda _: np.array(os.nice(0)), never) == min(19, before + 2)
    assert os.nice(0) == before


@pytest.mark.only_if(platform.libc_ver()[0] == "glibc")  # Other allocators need no asking.
def test_freed_memory_goes_back_once_no_work_is_left():
    resident, peaks = lambda: psutil.Process().memory_info().rss, []

    def leave_holes(_):
        blocks = [b"x" * (60_000 + n % 2) for n in range(2000)]
        peaks.append(resident())
        return SimpleNamespace(nbytes=1, survivors=blocks[::50])

    work = SharedWork("test", 1, 10)
    work.get(b"key", leave_holes, lambda: False)
    work.close()
    assert resident() < peaks[0] - 80_000_000
