"""The turns that a process's models take on its cores. Two steps at once would slow both more."""

import time
from collections import deque
from threading import Lock


class Turns:
    """A lock that is handed over in the order of asking. Entering gives the seconds waited."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._line: deque[Lock] = deque()
        """The holder's gate, and then the shut gates of those who wait."""

    def __enter__(self) -> float:
        gate = Lock()
        gate.acquire()
        with self._lock:
            self._line.append(gate)
            if len(self._line) == 1:
                return 0.0
        asked = time.monotonic()
        try:
            gate.acquire()
        except BaseException:  # Ctrl-C must not leave a place in the line that nobody takes.
            self._leave(gate)
            raise
        return time.monotonic() - asked

    def __exit__(self, *_: object) -> None:
        self._leave(self._line[0])

    def _leave(self, gate: Lock) -> None:
        with self._lock:
            was_first = self._line[0] is gate
            self._line.remove(gate)
            if was_first and self._line:
                self._line[0].release()


ALL_CORES = Turns()
