"""What joins `tokenmill serve` to Cog's worker, and how it stops it.

It closes a socket, which its death also does. Told to stop, Cog's server waits for open connections
only, and forgets the predictions that answer by webhook. So the worker first ends its predictions,
and then stops the server itself.
"""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple, Self

VARIABLE = "_TOKENMILL_LINKS"
EXIT_SECONDS = 5.0
FEW_ARENAS = {"MALLOC_ARENA_MAX": "2"}
"""For the worker. glibc would make eight for each core, and each grows to the most it has held."""
PREDICTIONS_FOLDER = Path("/tmp/coglet/predictions")
"""Cog's server makes a folder here for each prediction, whatever TMPDIR says."""
WEBHOOK_SECONDS = 1.0


class Links(NamedTuple):
    """The command hands these to the worker, as JSON in `VARIABLE`."""

    lifeline: int
    listener: int
    """The descriptor of the one port."""
    cog: str
    """The host and port of Cog's own server."""
    relay: str
    """The URL of the relay for webhooks."""


class Lifeline:
    """The worker's end."""

    def __init__(self, links: Links) -> None:
        self.links = links
        self.end_predictions: Callable[[], None] | None = None
        """None during set-up, when there is nothing to wait for."""
        os.set_inheritable(links.listener, False)
        server = os.getppid()
        Thread(target=self._watch, args=[server], name="tokenmill-lifeline", daemon=True).start()

    @classmethod
    def find(cls) -> Self | None:
        """None unless `tokenmill serve` started the server."""
        links = os.environ.pop(VARIABLE, None)
        return cls(Links(*json.loads(links))) if links else None

    def ask_to_stop(self) -> None:
        """The command then does as on a first signal."""
        with suppress(OSError):  # It is stopping us already.
            os.write(self.links.lifeline, b"!")

    def _watch(self, server: int) -> None:
        with suppress(ConnectionError):
            os.read(self.links.lifeline, 1)
        try:
            if self.end_predictions:
                self.end_predictions()
                time.sleep(WEBHOOK_SECONDS)
                if os.getppid() == server:
                    os.kill(server, signal.SIGTERM)
                time.sleep(EXIT_SECONDS)  # in which this process ends, if all goes well
        finally:
            os.killpg(0, signal.SIGKILL)  # the server has a process group of its own
