"""The validated request: the only thing that the engine accepts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tokenmill.backends.step import Ints, SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDED = -1
"""The token id of a position that has an embedding and no token."""


class Matcher(Protocol):
    """One output's progress through a constraint. Used on the engine's thread alone."""

    def allowed(self) -> Ints | None:
        """The next token's mask, for `SamplingMetadata`. It has end tokens where output may end.

        None allows every token, and costs no mask.
        """

    def accept(self, token_id: int) -> None:
        """Never called with an end token."""

    def is_complete(self) -> bool:
        """True when nothing but an end token may follow."""


@dataclass(frozen=True, slots=True)
class EmbeddedSpan:
    """Prompt positions whose embeddings are given: an image, or a caller's own."""

    start: int
    embeddings: Tensor
    """`[length, hidden_size]`, finite, on the CPU."""
    digest: bytes
    """Names the content, for the prefix cache."""

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


@dataclass(frozen=True, slots=True)
class Request:
    """At least one prompt token, and room in the served context for one more if any is wanted."""

    token_ids: tuple[int, ...]
    max_tokens: int
    """The caller's cap. The engine also stops at the end of the context. With 0 it only prefills
    the prompt, scores it if asked, and ends with `length`."""
    min_tokens: int = 0
    end_token_ids: tuple[int, ...] = ()
    sampling: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0
    deadline: float | None = None
    """On `time.monotonic`'s clock."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    """Like `logprobs`: None for no scores, or how many alternatives each comes with."""
    spans: tuple[EmbeddedSpan, ...] = ()
    """Ascending and disjoint."""
    new_matcher: Callable[[], Matcher] | None = None
    """Called once, on the thread that submits the request."""
