"""Follows a draft through a copy of a constraint, for the mask after each drafted token."""

import time
from collections.abc import Collection

from tokenmill.backends.step import Ints
from tokenmill.engine.request import Matcher

_SHARE_OF_STEP = 0.2


def mask_deadline(step_seconds: float) -> float:
    """Until when to wait for a draft's masks, where a step takes so long."""
    return time.perf_counter() + _SHARE_OF_STEP * step_seconds


class Lookahead:
    """The constraint itself sees only accepted tokens, so no draft can change or fail it."""

    def __init__(self, matcher: Matcher, end_token_ids: Collection[int]) -> None:
        self.tokens: list[int] = []
        self.masks: list[Ints | None] = []
        """The mask after each of `tokens`."""
        self.has_failed = False
        """Whether the copy could not be made, came late with a mask, or raised."""
        self._matcher, self._end_token_ids = matcher, end_token_ids
        self._has_ended = False

    def follow(self, draft: list[int], deadline: float) -> None:
        """`draft` starts with `tokens`. Stops before a token that is refused, or would be last."""
        try:
            for token_id in draft[len(self.tokens) :]:
                self._has_ended = self._has_ended or not self._take(token_id, deadline)
        except Exception:  # If the output does go this way, its own matcher reports the fault.
            self._has_ended = self.has_failed = True

    def _take(self, token_id: int, deadline: float) -> bool:
        mask = self.masks[-1] if self.masks else self._matcher.allowed()
        if token_id in self._end_token_ids or not _allows(mask, token_id):
            return False
        if not self.tokens:
            if (copy := self._matcher.copy()) is None:
                self.has_failed = True
                return False
            self._matcher = copy
        if future := self._matcher.accept(token_id):
            future.result(max(0.0, deadline - time.perf_counter()))
        if self._matcher.is_complete():
            return False
        self.masks.append(self._matcher.allowed())
        self.tokens.append(token_id)
        return True


def _allows(mask: Ints | None, token_id: int) -> bool:
    word, bit = divmod(token_id, 32)
    return mask is None or (word < len(mask) and bool(int(mask[word]) >> bit & 1))
