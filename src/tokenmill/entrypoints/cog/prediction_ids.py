"""Keeps Cog's server from giving two predictions one id, and so one caller the other's answer.

Its ids are the time and nothing else, and two threads can read the clock in the same tick.
"""

import os

_THREADS = "TOKIO_WORKER_THREADS"
SERVER_ENVIRONMENT = {_THREADS: "1"}


def spare_other_libraries() -> None:
    """The worker inherits the limit, and hf_xet would download on one thread."""
    os.environ.pop(_THREADS, None)
