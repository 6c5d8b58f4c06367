"""Under load, a stream sends its tokens in fewer, larger pieces.

Each piece costs CPU time that the engine could use, some of it with the GIL held.
"""

_PIECES_PER_SECOND = 250
"""From all of an entrypoint's streams together."""
_LONGEST_PAUSE_SECONDS = 0.1


def pause_among(num_streams: int) -> float:
    """Seconds to wait after a piece. A stream alone never waits."""
    return min((num_streams - 1) / _PIECES_PER_SECOND, _LONGEST_PAUSE_SECONDS)
