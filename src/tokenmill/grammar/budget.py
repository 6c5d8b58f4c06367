"""Closes a model's thinking once it has used its tokens."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import copy, deepcopy
from typing import Any, Self

import numpy as np

from tokenmill.backends.step import Ints
from tokenmill.engine.request import Matcher
from tokenmill.output.processor import OutputOptions
from tokenmill.output.reasoning import Phase, ReasoningSplitter


class ThinkingBudget:
    """Implements `engine.request.Matcher`, around the request's constraint if it has one."""

    def __init__(
        self,
        new_matcher: Callable[[], Matcher] | None,
        output: OutputOptions,
        max_tokens: int,
        closing_ids: Sequence[int],
        vocab_size: int,
    ) -> None:
        assert output.reasoning
        self._inner = new_matcher() if new_matcher else None
        self._output = output
        self._splitter = ReasoningSplitter(output.reasoning)
        self._max_tokens = max_tokens
        self._closing_ids = list(closing_ids)
        self._num_words = -(-vocab_size // 32)
        self._recent: list[int] = []
        self._forced: list[int] = []
        self._close_if_spent()

    def allowed(self) -> Ints | None:
        mask = self._inner.allowed() if self._inner else None
        if not self._forced:
            return mask
        word, bit = divmod(self._forced[0], 32)
        if mask is not None and not int(mask[word]) >> bit & 1:
            return mask  # A grammar first has the model finish its character.
        only = np.zeros(self._num_words if mask is None else len(mask), np.uint32)
        only[word] = 1 << bit
        return only.view(np.int32)

    def accept(self, token_id: int) -> Future[Any] | None:
        if self._forced or not self._splitter.is_done:
            self._count(token_id)
        return self._inner.accept(token_id) if self._inner else None

    def _count(self, token_id: int) -> None:
        spelling = (
            b"" if token_id in self._output.hidden_ids else self._output.token_bytes[token_id]
        )
        self._splitter.feed(spelling.decode(errors="replace"))
        self._recent = [*self._recent, token_id][-len(self._closing_ids) :]
        if self._forced[:1] == [token_id]:
            del self._forced[0]
        self._close_if_spent()

    def is_complete(self) -> bool:
        return self._inner is not None and self._inner.is_complete()

    def copy(self) -> Self | None:
        other = copy(self)
        other._splitter, other._forced = deepcopy(self._splitter), self._forced[:]
        other._inner = self._inner and self._inner.copy()
        return None if self._inner and not other._inner else other

    def _close_if_spent(self) -> None:
        splitter = self._splitter
        num_held = splitter.num_held_tokens
        is_spent = splitter.num_tokens + num_held >= self._max_tokens
        if splitter.phase is Phase.THINKING and is_spent and not self._forced:
            has_begun = self._recent[-num_held:] == self._closing_ids[:num_held]
            self._forced = self._closing_ids[num_held if has_begun else 0 :]
