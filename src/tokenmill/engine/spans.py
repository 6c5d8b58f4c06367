"""What a prompt's images change in a step, beyond their embeddings."""

import numpy as np

from tokenmill.backends.step import Ints
from tokenmill.engine.request import EmbeddedSpan, Request
from tokenmill.errors import Code, RequestError


def check_spans(request: Request, max_rows: int) -> None:
    """Refuses an image that has to be in one step, and could not be."""
    longest = max((s.end - s.start for s in request.spans if s.is_bidirectional), default=0)
    if longest > max_rows:
        raise RequestError(
            Code.IMAGE_TOO_LARGE,
            f"An image takes {longest} tokens. This model reads an image in one step, which holds "
            f"{max_rows} on this server. Send a smaller image.",
        )
    if longest and request.prompt_logprobs is not None:
        raise RequestError(
            Code.INVALID_ARGUMENT,
            "This model cannot score a prompt that has an image, since the image's tokens see each "
            "other. Leave out `prompt_logprobs`.",
        )


class SpanMap:
    """Where a prompt's spans lie, and the rotary positions that follow from them."""

    def __init__(self, spans: tuple[EmbeddedSpan, ...]) -> None:
        self._bidirectional = [range(s.start, s.end) for s in spans if s.is_bidirectional]
        self._rotary = np.empty((0, 3), np.int32)
        """The rotary positions, up to the end of the last span that has its own."""
        self.rotary_shift = 0
        """From there on, a token's rotary position less its position."""
        for span in spans:
            if span.rotary_positions is not None:
                first = span.start + self.rotary_shift
                before = self.rotary_positions(0, span.start)
                self._rotary = np.concatenate([before, first + span.rotary_positions])
                self.rotary_shift = first + int(span.rotary_positions.max()) + 1 - span.end
        self.has_rotary_positions = bool(len(self._rotary))

    def rotary_positions(self, start: int, end: int) -> Ints:
        after = np.arange(max(start, len(self._rotary)), end, dtype=np.int32) + self.rotary_shift
        return np.concatenate([self._rotary[start:end], after[:, None].repeat(3, axis=1)])

    def bidirectional(self, start: int, end: int) -> list[range]:
        """The spans with a position in `start:end` that one step has to finish."""
        return [each for each in self._bidirectional if each.start < end and start < each.stop]

    def cut(self, start: int, end: int, most: int) -> int:
        """Moves a chunk's end out of a span: forward, up to `most`, or else back."""
        for span in self._bidirectional:
            if span.start < end < span.stop:
                return span.stop if span.stop <= most else max(start, span.start)
        return end
