"""Cog's worker drops a cancel that overtakes its prediction, so each is repeated until it works."""

import time
from contextlib import closing, suppress
from urllib.parse import quote

_FIRST_PAUSE_SECONDS = 0.2
"""Well past the end of a prediction whose cancel was heard. A repeat that meets that end
cancels the next prediction with the same id."""
_LONGEST_PAUSE_SECONDS = 1.0


class CancelRepeater:
    """Cancels by a prediction's id, through the server. For one thread."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._since: dict[str, float] = {}
        self._due: dict[str, float] = {}

    def add(self, prediction_id: str) -> None:
        """The server has passed a cancel on. It does so for a repeated one too, which asks for the
        next, until the prediction has ended."""
        now = time.monotonic()
        waited = now - self._since.setdefault(prediction_id, now)
        pause = min(max(waited, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        self._due[prediction_id] = now + pause

    def discard(self, prediction_id: str) -> None:
        self._since.pop(prediction_id, None)
        self._due.pop(prediction_id, None)

    def seconds_to_next(self) -> float | None:
        return max(min(self._due.values()) - time.monotonic(), 0) if self._due else None

    def send_next(self) -> None:
        from http.client import HTTPConnection, HTTPException  # It would slow an image's start.

        prediction_id = min(self._due, key=self._due.__getitem__)
        del self._due[prediction_id]
        server = HTTPConnection(self._address, timeout=2)
        # A server that is shutting down no longer listens.
        with closing(server), suppress(OSError, HTTPException):
            server.request("POST", f"/predictions/{quote(prediction_id, safe='')}/cancel")
            server.getresponse().read()
