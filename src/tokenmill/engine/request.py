"""The validated request: the only thing that the engine accepts."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tokenmill.backends.step import Ints, SamplingParams
from tokenmill.models.protocol import PreparedAdapter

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

    def accept(self, token_id: int) -> Future[Any] | None:
        """Never called with an end token. If it gives a future, all but `accept` wait for that."""

    def is_complete(self) -> bool:
        """True when nothing but an end token may follow."""

    def copy(self) -> Matcher | None:
        """A matcher that goes on from here by itself, for a draft. None if that costs too much."""


@dataclass(frozen=True, slots=True)
class EmbeddedSpan:
    """Prompt positions whose embeddings are given: an image, or a caller's own."""

    start: int
    embeddings: Tensor
    """`[length, hidden_size]`, finite, on the CPU."""
    digest: bytes
    """Names the content, for the prefix cache, and with it the fields below."""
    rotary_positions: Ints | None = None
    """`[length, 3]` for M-RoPE, counted from 0 at the span's start, and each below `length`.

    What follows the span goes on from the largest, plus one.
    """
    is_bidirectional: bool = False
    """Whether its positions all see each other. It must then fit in `StepLimits.max_tokens`."""
    deepstack: Tensor | None = None
    """`[length, k, hidden_size]`: see `Batch.deepstack`."""

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


@dataclass(frozen=True, slots=True)
class AdapterRequest:
    """The LoRA adapter that a request runs with, from its first token to its last."""

    prepared: PreparedAdapter
    """What `Model.prepare_adapter` gave."""
    digest: bytes
    """Names the content. Requests with the same digest share a slot."""
    scale: float = 1.0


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
    """A time on `time.monotonic`'s clock."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    """Like `logprobs`: None for no scores, or how many alternatives each comes with."""
    spans: tuple[EmbeddedSpan, ...] = ()
    """The spans are ascending and disjoint."""
    new_matcher: Callable[[], Matcher] | None = None
    """Called once, on the thread that submits the request."""
    free_tokens: int = 0
    """A promise that the matcher allows anything for so many tokens, whatever they are."""
    new_sampling: Callable[[], Callable[[list[int]], SamplingParams]] | None = None
    """For rules that depend on the tokens so far. Only `logit_bias` differs from `sampling`'s."""
    adapter: AdapterRequest | None = None
    cache_scope: bytes = b""
    """Requests share cached prompts only if their scopes are equal."""
    group: Hashable | None = None
    """Equal on all that one caller's request brings, which then get one share of the engine.
    With None, those that are submitted together are a group."""
