"""Finds the first stop string in a stream, holding back only text that could begin one."""

from collections.abc import Sequence


class StopScanner:
    """The stop that ends first wins, and of those the longest, however the text is cut up."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self.has_stopped = False
        self.stop = ""
        self.rest = ""
        """What followed the stop in the piece that completed it."""
        self.held = ""
        """The end of the text so far, if it could begin a stop."""
        self.longest = max(map(len, stops), default=0)
        self._stops = tuple(stops)
        self._include_stop = include_stop
        self._first_characters = frozenset(stop[0] for stop in stops)

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send."""
        if not self.held and self._first_characters.isdisjoint(piece):
            return piece
        text = self.held + piece
        if may_stop and (found := self._first_stop(text)):
            end, start = found
            self.has_stopped, self.held = True, ""
            self.stop, self.rest = text[start:end], text[end:]
            return text[: end if self._include_stop else start]
        start = self._start_of_possible_stop(text)
        self.held = text[start:]
        return text[:start]

    def would_stop(self, piece: str) -> bool:
        return (self.held + piece).endswith(self._stops)

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """(end, start), among the stops that end in the new part of the text."""
        found = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self.held) - len(stop) + 1))
            if start >= 0:
                found.append((start + len(stop), start))
        return min(found, default=None)

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(max(0, len(text) - self.longest + 1), len(text)):
            if text[start] in self._first_characters:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    return start
        return len(text)
