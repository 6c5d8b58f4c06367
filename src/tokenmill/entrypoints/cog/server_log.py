"""Reads the log of Cog's server, which is the only place where the server tells what it does."""

import json
import os
import re
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from enum import Enum, auto

from tokenmill.entrypoints.cog.early_cancels import CancelRepeater
from tokenmill.errors import SetupError

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR")
_WORKERS_OUTPUT = ("coglet::setup", "coglet::user")
_PREDICTIONS = "coglet::prediction"
_WEBHOOKS = "coglet::webhook"
_QUOTING = {"error", "url"}
_CANCELS = ("Cancelling prediction", "Applying pending cancellation")
_TOLD = ("Setup failed", "Worker initialization failed")
_REPEATED = "PyThreadState_SetAsyncExc"  # the warning of a cancel that came too early
_URL = re.compile(r"(?<=for url \().*(?=\))|\w+://.*", re.DOTALL)


class Event(Enum):
    """What `tokenmill serve` waits for, beside a `SetupError`."""

    READY = auto()
    SIGNAL = auto()
    STOP_REQUEST = auto()
    SERVER_ENDED = auto()


class ServerLog:
    """Shows the log as Cog's `LOG_FORMAT` and `COG_LOG_LEVEL` ask, and repeats cancels.

    With `tell`, which hears how the server fares, the log is by default plain and short.
    """

    def __init__(
        self, address: str, tell: Callable[[Event | SetupError], None] | None = None
    ) -> None:
        self._tell = tell or (lambda _: None)
        self._needless = _TOLD if tell else ()
        self._cancels = CancelRepeater(address)
        self._is_json = os.environ.get("LOG_FORMAT", "console" if tell else "json") != "console"
        level = os.environ.get("COG_LOG_LEVEL", "warn" if tell else "info")
        level = level.upper().removesuffix("ING")
        rust_log = os.environ.get("RUST_LOG")
        self._lowest = 0 if rust_log else _LEVELS.index(level if level in _LEVELS else "INFO")
        self._expects_worker = True
        self.environment = {"LOG_FORMAT": "json", "COG_LOG_LEVEL": "info"}
        """With these the server logs all that is needed here, whatever is shown."""
        if rust_log:
            self.environment["RUST_LOG"] = f"coglet=info,{rust_log}"
        elif level == "DEBUG":
            self.environment["COG_LOG_LEVEL"] = "debug"

    def follow(self, descriptor: int) -> None:
        """Returns when the server and its worker have both ended."""
        rest = b""
        while True:
            # A cancel is repeated only when all is read, so not after its prediction's end.
            if not select.select([descriptor], [], [], self._cancels.seconds_to_next())[0]:
                self._cancels.send_next()
                continue
            if not (chunk := os.read(descriptor, 2**16)):
                return
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                self._read(line.decode(errors="replace"))

    def _read(self, line: str) -> None:
        try:
            event = json.loads(line)
            level, target, fields = event["level"], event["target"], event["fields"]
            if target == _WEBHOOKS or "url" in fields:
                # Any part of a webhook's URL may be its secret.
                fields |= {
                    name: _URL.sub("[redacted]", str(fields[name]))
                    for name in _QUOTING & fields.keys()
                }
                line = json.dumps(event, separators=(",", ":"))
            message = fields.pop("message")
        except (ValueError, KeyError, TypeError):
            _show(line)  # such as a traceback of the server's own
            return
        if target in _WORKERS_OUTPUT:
            text = message
        else:
            self._act(target, message, fields)
            if _LEVELS.index(level) < self._lowest or message.startswith(
                (_REPEATED, *self._needless)
            ):
                return
            text = " ".join([f"{level}: {message}", *(f"{k}={v}" for k, v in fields.items())])
        _show(line if self._is_json else f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}")

    def _act(self, target: str, message: str, fields: dict[str, str]) -> None:
        if target == _PREDICTIONS:
            if message in _CANCELS:
                self._cancels.add(fields["prediction_id"])
            elif message.startswith(("Prediction ", "Starting prediction")):
                self._cancels.discard(fields.get("prediction_id", ""))
        elif message == "Setup complete, now accepting requests":
            self._tell(Event.READY)
        elif message == "Worker initialization failed":
            # Cog wraps our message in several prefixes of its own.
            _, is_ours, reason = fields["error"].rpartition(f"{SetupError.__name__}: ")
            self._tell(SetupError(reason.strip() if is_ours else f"Set-up failed: {reason}."))
        elif message == "Shutdown requested via HTTP":
            self._tell(SetupError("A process on this machine stopped Cog's private server."))
        elif message == "Server shutdown complete":
            self._expects_worker = False
        elif message == "Event loop exiting" and self._expects_worker:
            self._tell(SetupError("The worker process died. It may have run out of memory."))


def _show(line: str) -> None:
    # If our own reader has left, we still read on: the server would stall otherwise.
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)
