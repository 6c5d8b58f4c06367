"""An image starts Cog's server with no `tokenmill serve` around it to mend its ids and cancels.

So cog.yaml has Python import this module at its start, if it is to run that server.
"""

import atexit
import os
import sys
from threading import Thread

from tokenmill.entrypoints.cog import lifeline
from tokenmill.entrypoints.cog.server_log import ServerLog

_LAST_LINES_SECONDS = 1.0


def _follow_own_log() -> None:
    log = ServerLog(f"127.0.0.1:{os.environ.get('PORT', 5000)}")
    os.environ.update(log.environment)
    stderr = os.dup(2)
    sys.stderr = os.fdopen(stderr, "w", buffering=1, errors="backslashreplace")
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(writer)

    def follow() -> None:
        try:
            log.follow(reader)
        finally:
            os.dup2(stderr, 2)  # A log that nobody reads would stall the server.

    def finish() -> None:
        os.dup2(stderr, 2)
        # The container ends with this process, while the worker may be draining the OpenAI API.
        thread.join(None if os.environ.get("TOKENMILL_OPENAI_PORT") else _LAST_LINES_SECONDS)

    thread = Thread(target=follow, name="tokenmill-log", daemon=True)
    thread.start()
    atexit.register(finish)


if "cog.server.http" in sys.orig_argv and lifeline.VARIABLE not in os.environ:
    # Cog's ids are the time alone. Two threads could give two predictions one id, and so one
    # caller the other's answer.
    os.environ["TOKIO_WORKER_THREADS"] = "1"
    os.environ.update(lifeline.FEW_ARENAS | os.environ)
    _follow_own_log()
