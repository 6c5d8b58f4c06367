"""How `tokenmill serve` stops Cog's worker: by closing a pipe, which its death also does.

Told to stop, Cog's server waits for open connections only, and forgets the predictions that answer
by webhook. So the worker first ends its predictions, and then stops the server itself.
"""

import os
import signal
import time
from collections.abc import Callable
from threading import Thread

VARIABLE = "_TOKENMILL_LIFELINE_FD"
EXIT_SECONDS = 5.0
_WEBHOOK_SECONDS = 1.0


class Lifeline:
    """In the worker. Does nothing unless `tokenmill serve` started the server."""

    def __init__(self) -> None:
        self.end_predictions: Callable[[], None] | None = None
        """None during set-up, when there is nothing to wait for."""
        if descriptor := os.environ.pop(VARIABLE, None):
            watch = (int(descriptor), os.getppid())
            Thread(target=self._watch, args=watch, name="tokenmill-lifeline", daemon=True).start()

    def _watch(self, descriptor: int, server: int) -> None:
        os.read(descriptor, 1)
        try:
            if self.end_predictions:
                self.end_predictions()
                time.sleep(_WEBHOOK_SECONDS)
                if os.getppid() == server:
                    os.kill(server, signal.SIGTERM)
                time.sleep(EXIT_SECONDS)  # in which this process ends, if all goes well
        finally:
            os.killpg(0, signal.SIGKILL)  # the server has a process group of its own
