"""Child processes with limits on time and memory, for work whose cost a caller's input decides.

A library that loops, overflows its stack or runs out of memory there ends only that process.
"""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn

from tokenmill.errors import Code, RequestError

Cancelled = Callable[[], bool]
Main = Callable[[Connection], object]
"""What a child runs: a module's own function, or a `partial` of one. It talks to its `Child`."""

POLL_SECONDS = 0.1
_SLOW_SECONDS = 0.5
_MAX_WAIT_SECONDS = 60
_STACK_BYTES = 8 << 20
_SIGNALS_OF_LIMITS = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)


class ChildEndedError(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"A child process ended with status {status}.")
        self.is_over_limit = -status in _SIGNALS_OF_LIMITS
        """Whether its work ended it. Otherwise it was killed, or failed to run."""
        self.is_out_of_memory = status == -signal.SIGABRT


class Child:
    """The parent's end of a child process. For one thread at a time."""

    def __init__(self, connection: Connection, pid: int, end: Callable[[], int]) -> None:
        self.connection, self.pid = connection, pid
        self.kill = end
        """Gives the exit status."""
        self._messages = select.poll()
        self._messages.register(connection, select.POLLIN)
        self.has_given_way = False
        """Whether its priority has been lowered, which cannot be undone."""

    @classmethod
    def start(cls, main: Main) -> Child:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as c; c.run({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # The interpreter may not find the libraries, if this process was given their paths.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C is not for it. It ends when its connection closes.
            )
        child = cls(ours, process.pid, partial(_end_process, process))
        child.send(main)
        return child

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why it has ended.
            self.connection.send(message)

    def receive(self, cancelled: Cancelled = lambda: False) -> Any:
        """Raises `ChildEndedError`, or as `wait_until` does."""
        slow_at = time.monotonic() + _SLOW_SECONDS

        def has_message() -> bool:
            if time.monotonic() > slow_at:
                self.give_way()
            return bool(self._messages.poll(POLL_SECONDS * 1000))

        wait_until(has_message, cancelled)
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            raise ChildEndedError(self.close()) from None

    def give_way(self) -> None:
        if not self.has_given_way:
            self.has_given_way = True
            with contextlib.suppress(OSError):
                lower_priority(self.pid)

    def close(self) -> int:
        """Ends the process, and gives its exit status."""
        status = -signal.SIGKILL if self.connection.closed else self.kill()
        self.connection.close()
        return status


class ForkServer:
    """Starts children in a millisecond, as copies of one that has run `prepare`. Safe anywhere."""

    def __init__(self, prepare: Callable[[], Main]) -> None:
        """`prepare` is sent like a `Main`, and gives what each copy runs."""
        self._prepare = prepare
        self._lock = threading.Lock()
        self._server: Child | None = None
        self.close: Callable[[], object] = lambda: None

    def fork(self) -> Child:
        with self._lock:
            try:
                return self._fork()
            except (EOFError, ConnectionError):  # The server has been killed.
                self.close()
                self._server = None
                return self._fork()

    def _fork(self) -> Child:
        if not self._server:
            self._server = Child.start(partial(_serve_forks, self._prepare))
            # The connection stays open, since another thread may be using it.
            self.close = weakref.finalize(self, self._server.kill)
        server, (ours, theirs) = self._server.connection, Pipe()
        with theirs:
            server.send(None)
            send_handle(server, theirs.fileno(), self._server.pid)
        pid = server.recv()
        return Child(ours, pid, partial(self._end, server, pid))

    def _end(self, server: Connection, pid: int) -> int:
        with self._lock, contextlib.suppress(EOFError, OSError):
            server.send(pid)
            return int(server.recv())
        return -signal.SIGKILL


def wait_until(is_ready: Callable[[], bool], cancelled: Cancelled) -> None:
    """`is_ready` does the waiting, a little at a time. Raises `CancelledError`, or E2001."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while not is_ready():
        if cancelled():
            raise CancelledError
        if time.monotonic() > deadline:
            raise RequestError(Code.OVERLOADED, "The server is too busy. A retry can help.")


def _end_process(process: subprocess.Popen[bytes]) -> int:
    process.kill()
    return process.wait()


def lower_priority(pid: int) -> None:
    """Lets the engine go first."""
    os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + 10)


# The rest runs in the child.


def limit_time(seconds: float) -> None:
    """Ends the process after so much more processor time, which a busy machine does not use up."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(num_bytes: int) -> None:
    """Ends the process when it asks for so much more than it has."""
    with contextlib.suppress(ValueError, OSError):  # A lower limit stays, and macOS has none.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes() + num_bytes,) * 2)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES,) * 2)
    with contextlib.suppress(OSError):  # If the machine runs out, the kernel kills this one first.
        Path("/proc/self/oom_score_adj").write_text("1000")


def memory_bytes() -> int:
    """What `limit_memory` counts, or 0 where the system does not say."""
    with contextlib.suppress(OSError):
        return int(os.pread(_statm(os.getpid()), 200, 0).split()[5]) * resource.getpagesize()
    return 0


@cache
def _statm(pid: int) -> int:
    """Stays open, since it is read for every mask. A fork needs its own."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def run(descriptor: int, main: Main | None = None) -> NoReturn:
    connection = Connection(descriptor)
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        (main or connection.recv())(connection)
    except MemoryError:
        os.abort()  # As Rust does.
    finally:
        os._exit(1)


def _serve_forks(prepare: Callable[[], Main], connection: Connection) -> None:
    """None asks for a copy, and a copy's id for its end. Until then no other gets that id."""
    main = prepare()
    gc.freeze()  # A collection in a copy would write to the pages that they share.
    while True:
        if pid := connection.recv():
            os.kill(pid, signal.SIGKILL)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            continue
        descriptor = recv_handle(connection)
        if not (pid := os.fork()):
            connection.close()
            run(descriptor, main)
        os.close(descriptor)
        connection.send(pid)
