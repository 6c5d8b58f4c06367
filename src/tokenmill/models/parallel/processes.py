"""Starts the ranks, talks to them, and ends them all as soon as one is lost."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from tokenmill.errors import DeviceLostError
from tokenmill.models.parallel.messages import Assignment, Call, Reply, send

_STRAGGLER_SECONDS = 5.0
"""After one rank has failed, the others may be waiting for it in a collective."""
_EXIT_SECONDS = 2.0
_STANDARD_ERROR = 2


class RankProcesses:
    """One thread at a time may call `tell`, `ask` or `close`; `check_alive` is safe on any."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._loss: str | None = None
        self._ending = threading.Lock()

    def start(self, shared_fds: Sequence[int]) -> None:
        """Adds a rank. It is a fresh interpreter: a fork would share Cog's threads and pipes."""
        ours, theirs = socket.socketpair()
        self._connections.append(Connection(ours.detach()))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.rank", str(theirs.fileno())],
                # Cog's worker keeps its control channel on standard input, so it is not passed on.
                stdin=subprocess.PIPE,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno(), *shared_fds],
                env=_environment(),
                # Ctrl-C is for the server, which lets running predictions finish first.
                start_new_session=True,
            )
        self._processes.append(process)

    def tell(self, messages: Sequence[Assignment | Call]) -> None:
        """Sends each rank its message."""
        self.check_alive()
        for rank, message in enumerate(messages):
            try:
                send(self._connections[rank], message)
            except OSError:
                self._lose_rank(rank)

    def ask(self, messages: Sequence[Assignment | Call]) -> list[Any]:
        """Sends each rank its message and gives their answers, or raises one's error.

        If the ranks cannot go on together, that is a `DeviceLostError` caused by the rank's own.
        """
        self.tell(messages)
        replies = self._collect()
        error = next((reply.error for reply in replies.values() if reply.error), None)
        if lost := [each for each in replies.values() if isinstance(each.error, DeviceLostError)]:
            self._lose(str(lost[0].error), error)
        if len(replies) < len(messages) or len({each.progress for each in replies.values()}) > 1:
            name = type(error).__name__ if error else "an error"
            self._lose(f"A tensor-parallel rank hit {name} and fell out of step.", error)
        if error:
            raise error
        return [replies[rank].value for rank in range(len(messages))]

    def check_alive(self) -> None:
        if self._loss:
            raise DeviceLostError(self._loss)
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                self._lose_rank(rank)

    def close(self) -> None:
        self._end("The tensor-parallel ranks have been shut down.")
        for connection in self._connections:
            connection.close()

    def _collect(self) -> dict[int, Reply]:
        """Replies by rank, in order of arrival. Some may be missing once one is an error."""
        awaited = {connection: rank for rank, connection in enumerate(self._connections)}
        replies: dict[int, Reply] = {}
        deadline: float | None = None
        while ready := awaited and wait(list(awaited), deadline and deadline - time.monotonic()):
            for connection in [each for each in awaited if each in ready]:
                rank = awaited.pop(connection)
                try:
                    replies[rank] = connection.recv()
                except (EOFError, OSError):
                    self._lose_rank(rank)
                if replies[rank].error and deadline is None:
                    deadline = time.monotonic() + _STRAGGLER_SECONDS
        return replies

    def _lose_rank(self, rank: int) -> NoReturn:
        how = "stopped answering"
        with suppress(subprocess.TimeoutExpired):
            code = self._processes[rank].wait(_EXIT_SECONDS)
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        self._lose(f"Tensor-parallel rank {rank} {how}.")

    def _lose(self, reason: str, cause: Exception | None = None) -> NoReturn:
        self._end(reason)
        raise DeviceLostError(self._loss) from cause

    def _end(self, reason: str) -> None:
        """Kills, because a rank has nothing to save, and one inside NCCL answers nothing else."""
        with self._ending:
            if self._loss:
                return
            self._loss = reason
            for process in self._processes:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # With any compiler it is running.
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)
                if process.stdin:
                    process.stdin.close()


def _environment() -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **os.environ,
        # In a Cog image the package is not installed: predict.py puts it on the path.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
