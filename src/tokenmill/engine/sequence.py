"""A request's changing state. Once submitted, it belongs to the engine's thread."""

from array import array
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import count
from operator import ne
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import (
    NO_TOKEN,
    PAGE_SIZE,
    Ints,
    SamplingMetadata,
    SamplingParams,
    Token,
)
from tokenmill.engine.generation import FinishReason, Generation
from tokenmill.engine.lookahead import Lookahead
from tokenmill.engine.request import Request
from tokenmill.engine.spans import SpanMap
from tokenmill.errors import Code, RequestError

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_UNIFORMS_AT_ONCE = 128
_TOKENS_AFTER_LATE_MASK = 16
"""A constraint that could not follow a draft at all gets none for so long."""
_UNTOUCHED = SamplingParams()
_ids = count()


class PageKeys:
    """Names each full page of a sequence by everything up to the page's end.

    The hashes are cryptographic, so no caller can make a prompt that gets another's pages.
    """

    def __init__(
        self, tokens: list[int] | tuple[int, ...], request: Request, salt: int = 0
    ) -> None:
        """`tokens` may grow. Keys with different salts or cache scopes never match."""
        self._root = blake2b(salt.to_bytes(20) + request.cache_scope, digest_size=20).digest()
        if adapter := request.adapter:
            named = self._root + float(adapter.scale).hex().encode() + b":" + adapter.digest
            self._root = blake2b(named, digest_size=20, person=b"adapter").digest()
        self._tokens = tokens
        self._keys: list[bytes] = []
        self._span_marks: dict[int, bytes] = {}
        for span in request.spans:
            page = span.start // PAGE_SIZE
            mark = b"%d-%d:%s;" % (span.start, span.end, span.digest.hex().encode())
            self._span_marks[page] = self._span_marks.get(page, b"") + mark

    def __getitem__(self, page: int) -> bytes:
        keys = self._keys
        for index in range(len(keys), page + 1):
            tokens = array("i", self._tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
            before = keys[-1] if keys else self._root
            content = before + tokens.tobytes() + self._span_marks.get(index, b"")
            keys.append(blake2b(content, digest_size=20).digest())
        return keys[page]


@dataclass(slots=True)
class SharedPrompt:
    """What sequences with one prompt, submitted together, have in common."""

    page_keys: PageKeys
    num_pages: int
    """They end before the last token, whose logits each sequence needs for itself."""
    num_sequences: int
    """How many of the sequences have not ended."""
    leader: "Sequence | None" = None
    """The running sequence that computes those pages, while the others wait."""
    logprobs: list[Token] = field(default_factory=list)


class Sequence:
    """Prefill and decode are not phases: there are only tokens, and how many are computed."""

    def __init__(self, request: Request, generation: Generation, context_length: int) -> None:
        self.id = next(_ids)
        self.arrival = 0
        """Counts up as sequences join the back of the queue."""
        self.group: Hashable = object() if request.group is None else request.group
        self.request = request
        self.generation = generation
        self.tokens = list(request.token_ids)
        self.num_prompt_tokens = len(self.tokens)
        self.max_length = min(self.num_prompt_tokens + request.max_tokens, context_length)

        self.pages = array("i")
        self.page_keys = PageKeys(self.tokens, request)
        self.span_map = SpanMap(request.spans) if request.spans else None
        self.shared_prompt: SharedPrompt | None = None
        self.num_computed = 0
        """Positions whose keys and values are known to be in the cache."""
        self.num_launched = 0
        """The computed positions, and those of steps that are still running."""
        self.awaited_sample: int | None = None
        """Which sample of the latest running step gives the next token."""
        self.last_left_out = 0
        """Orders the turns to miss a step, when more sequences run than one holds."""
        self.has_started = False
        self.is_finished = False

        self.matcher = request.new_matcher() if request.new_matcher else None
        self.awaited_mask: Future[Any] | None = None
        """While another process computes the next token's mask, that token cannot be sampled."""
        self.synchronous_until = 0
        """Up to this length it joins no step before its mask is known, since one has been late."""
        self._uniforms: list[float] = []
        self._first_uniform = 0
        """The index in the output that `_uniforms` starts at."""
        self._sample = SamplingMetadata(request.sampling, num_top=request.logprobs)
        self._history: Ints | None = None
        if request.sampling.has_penalties:
            self._history = np.empty(self.max_length, np.int32)
            self._history[: self.num_prompt_tokens] = self.tokens
            self._sample.num_prompt_tokens = self.num_prompt_tokens
        self._next_sampling = request.new_sampling() if request.new_sampling else None
        self._free_until = self.max_length + 1
        if self.matcher or self._next_sampling:
            num_free = 0 if self._next_sampling else request.free_tokens
            self._free_until = self.num_prompt_tokens + num_free
        self._lookahead: Lookahead | None = None
        """The masks of the draft that follows `tokens` as they are now."""
        self._undrafted_until = self.max_length if self._next_sampling else 0
        """Rules that depend on the tokens so far cannot take one back."""

    @property
    def max_draft(self) -> int:
        length = self.length
        return 0 if length < self._undrafted_until else max(0, self.max_length - length - 1)

    @property
    def needs_last_token(self) -> bool:
        """Whether a sample can be described only once the token before it is known."""
        return self._history is not None or self.length >= self._free_until

    @property
    def length(self) -> int:
        """Counts a token that is still being sampled."""
        return len(self.tokens) + (self.awaited_sample is not None)

    @property
    def can_be_sampled(self) -> bool:
        is_ahead = self.awaited_sample is not None and len(self.tokens) < self.synchronous_until
        return not (self.awaited_mask or is_ahead)

    @property
    def num_pending(self) -> int:
        return self.length - self.num_launched

    @property
    def min_rows(self) -> int:
        """The fewest rows with which it can go on: an image may have to be in one step."""
        start = self.num_launched
        return self.span_map.cut(start, start + 1, self.length) - start if self.span_map else 1

    @property
    def unscored(self) -> range:
        """Prompt positions whose logits are still needed for `prompt_logprobs`."""
        if self.request.prompt_logprobs is None:
            return range(0)
        return range(len(self.generation.prompt_logprobs), self.num_prompt_tokens - 1)

    def scoring_sample(self, position: int) -> SamplingMetadata:
        forced = max(self.tokens[position + 1], 0)
        return SamplingMetadata(_UNTOUCHED, forced=forced, num_top=self.request.prompt_logprobs)

    def may_be_masked(self, offset: int) -> bool:
        """Whether a constraint may have a say in the token `offset` places after the next."""
        return self.matcher is not None and self.length + offset >= self._free_until

    def allowed_part(self, draft: list[int], deadline: float) -> list[int]:
        """As much of the draft as the constraint allows, and has masks for by the deadline."""
        if not (self.matcher and draft and self.may_be_masked(len(draft))):
            return draft
        ahead = self._lookahead
        if not ahead or any(map(ne, ahead.tokens, draft)):
            ahead = self._lookahead = Lookahead(self.matcher, self.request.end_token_ids)
        ahead.follow(draft, deadline)
        if ahead.has_failed and not ahead.tokens:
            self._undrafted_until = self.length + _TOKENS_AFTER_LATE_MASK
        return draft[: len(ahead.tokens)]

    def output_samples(self, draft: list[int]) -> list[SamplingMetadata]:
        """How to sample the next token, and the one after each token of an `allowed_part`."""
        self._remember(draft)
        return [replace(self.output_sample(offset)) for offset in range(len(draft) + 1)]

    def draft_sample(self, draft: list[int], has_unread: bool) -> SamplingMetadata:
        """How to draft the token after `draft`, and after one more that may still be unread."""
        self._remember(draft)
        sample = self.output_sample(len(draft) + has_unread)
        known = None if sample.history is None else sample.history[: self.length + len(draft)]
        return replace(sample, history=known, num_top=0)

    def _remember(self, draft: list[int]) -> None:
        if self._history is not None:
            self._history[self.length : self.length + len(draft)] = draft

    def append(self, token: Token) -> FinishReason | None:
        if token.id == NO_TOKEN:
            raise non_finite_error()
        if self._history is not None:
            self._history[len(self.tokens)] = token.id
        self.tokens.append(token.id)
        self._lookahead = None
        if token.id in self.request.end_token_ids:
            return "eos"
        if self.matcher and (future := self.matcher.accept(token.id)):
            self.awaited_mask = future
            return None
        return self.finish_reason()

    def finish_reason(self) -> FinishReason | None:
        """Whether the output ends with the last token, which was no end token."""
        if self.matcher and self.matcher.is_complete():
            return "eos"
        if len(self.tokens) < self.max_length:
            return None
        is_capped = len(self.tokens) - self.num_prompt_tokens == self.request.max_tokens
        return "length" if is_capped else "context"

    def output_sample(self, offset: int = 0) -> SamplingMetadata:
        """How to sample the token `offset` places after the next. Good until the next call."""
        request, sample = self.request, self._sample
        position = len(self.tokens) + (self.awaited_sample is not None) + offset
        index = position - self.num_prompt_tokens
        if request.sampling.temperature:
            if not 0 <= index - self._first_uniform < len(self._uniforms):
                self._first_uniform, self._uniforms = index, _uniforms(request.seed, index)
            sample.uniform = self._uniforms[index - self._first_uniform]
        if self._history is not None:
            sample.history = self._history[:position]
        if self._next_sampling:
            sample.sampling = self._next_sampling(self.tokens)
        if self.matcher:
            ahead = self._lookahead if offset and self.may_be_masked(offset) else None
            sample.allowed = ahead.masks[offset - 1] if ahead else self.matcher.allowed()
        is_early = index < request.min_tokens and not (self.matcher and self.matcher.is_complete())
        sample.banned = request.end_token_ids if is_early else ()
        return sample


def non_finite_error() -> RequestError:
    return RequestError(
        Code.ENGINE_ERROR,
        "The model's scores for the next token were not finite, or allowed no token. "
        "A retry with the same inputs is unlikely to help.",
    )


def _uniforms(seed: int, first: int) -> list[float]:
    """Each is a function of seed and index alone, so that no other request can shift it."""
    indexes = np.arange(first, first + _UNIFORMS_AT_ONCE, dtype=np.uint64)
    bits = _mix(_mix(np.array([seed % 2**64], np.uint64)) + indexes * _GOLDEN_RATIO)
    uniforms: list[float] = ((bits >> 11) * 2.0**-53).tolist()
    return uniforms


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 generator's output function."""
    values = values + _GOLDEN_RATIO
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
