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
_WEBHOOK_SECONDS = 1.0


def watch(end_predictions: Callable[[], None]) -> None:
    """In the worker. Does nothing unless `tokenmill serve` started the server."""
    descriptor = os.environ.pop(VARIABLE, None)
    if descriptor is None:
        return
    server = os.getppid()

    def wait() -> None:
        os.read(int(descriptor), 1)
        end_predictions()
        time.sleep(_WEBHOOK_SECONDS)
        if os.getppid() == server:
            os.kill(server, signal.SIGTERM)

    Thread(target=wait, name="tokenmill-lifeline", daemon=True).start()
