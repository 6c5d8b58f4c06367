"""A request's changing state. Once submitted, it belongs to the engine's thread."""

from array import array
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from tokenmill.backends.step import NO_TOKEN, Ints, SamplingMetadata, SamplingParams, Token
from tokenmill.engine.generation import FinishReason, Generation
from tokenmill.engine.prefix import PageKeys
from tokenmill.engine.request import Request
from tokenmill.errors import Code, RequestError

_MASK_64 = (1 << 64) - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_UNTOUCHED = SamplingParams()
_ids = count()


@dataclass(slots=True)
class SharedPrompt:
    """What sequences with one prompt, submitted together, have in common."""

    page_keys: PageKeys
    num_pages: int
    """The full pages before the last token, whose logits each sequence needs for itself."""
    num_sequences: int
    """Those that have not ended."""
    leader: "Sequence | None" = None
    """The running sequence that computes those pages, while the others wait."""
    logprobs: list[Token] = field(default_factory=list)


class Sequence:
    """Prefill and decode are not phases: there are only tokens, and how many are computed."""

    def __init__(self, request: Request, generation: Generation, context_length: int) -> None:
        self.id = next(_ids)
        self.request = request
        self.generation = generation
        self.tokens = list(request.token_ids)
        self.num_prompt_tokens = len(self.tokens)
        self.max_length = min(self.num_prompt_tokens + request.max_tokens, context_length)

        self.pages = array("i")
        self.page_keys = PageKeys(self.tokens, request.spans)
        self.shared_prompt: SharedPrompt | None = None
        self.num_computed = 0
        """Positions whose keys and values are known to be in the cache."""
        self.num_launched = 0
        """The same, with those of steps that are still running."""
        self.awaited_sample: int | None = None
        """Which sample of the latest running step gives the next token."""
        self.has_started = False
        self.is_finished = False

        self.matcher = request.new_matcher() if request.new_matcher else None
        self._seed = _mix(request.seed)
        self._history: Ints | None = None
        if request.sampling.has_penalties:
            self._history = np.empty(self.max_length, np.int32)
            self._history[: self.num_prompt_tokens] = self.tokens

    @property
    def length(self) -> int:
        """Counts a token that is still being sampled."""
        return len(self.tokens) + (self.awaited_sample is not None)

    @property
    def num_pending(self) -> int:
        return self.length - self.num_launched

    @property
    def is_decoding(self) -> bool:
        return self.num_pending == 1 and self.num_launched >= self.num_prompt_tokens

    @property
    def needs_last_token(self) -> bool:
        """Whether a sample can be described only once the token before it is known."""
        return self.matcher is not None or self._history is not None

    @property
    def unscored(self) -> range:
        """Prompt positions whose logits are still needed for `prompt_logprobs`."""
        if self.request.prompt_logprobs is None:
            return range(0)
        return range(len(self.generation.prompt_logprobs), self.num_prompt_tokens - 1)

    def scoring_sample(self, position: int) -> SamplingMetadata:
        forced = max(self.tokens[position + 1], 0)
        return SamplingMetadata(_UNTOUCHED, forced=forced, num_top=self.request.prompt_logprobs)

    def output_samples(self, draft: list[int]) -> list[SamplingMetadata]:
        """For the next token, and for the one after each drafted token."""
        length = self.length
        if self._history is not None and draft:
            self._history[length : length + len(draft)] = draft
        return [self._sample_at(position) for position in range(length, length + len(draft) + 1)]

    def append(self, token: Token) -> FinishReason | None:
        if token.id == NO_TOKEN:
            raise non_finite_error()
        if self._history is not None:
            self._history[len(self.tokens)] = token.id
        self.tokens.append(token.id)
        if token.id in self.request.end_token_ids:
            return "eos"
        if self.matcher:
            self.matcher.accept(token.id)
            if self.matcher.is_complete():
                return "eos"
        if len(self.tokens) < self.max_length:
            return None
        is_capped = len(self.tokens) - self.num_prompt_tokens == self.request.max_tokens
        return "length" if is_capped else "context"

    def _sample_at(self, position: int) -> SamplingMetadata:
        request = self.request
        index = position - self.num_prompt_tokens
        sample = SamplingMetadata(request.sampling, num_top=request.logprobs)
        if request.sampling.temperature:
            # A function of seed and index alone, so that no other request can shift it.
            sample.uniform = (_mix(self._seed + index * _GOLDEN_RATIO) >> 11) * 2.0**-53
        if self._history is not None:
            sample.history = self._history[:position]
            sample.num_prompt_tokens = self.num_prompt_tokens
        if self.matcher:
            sample.allowed = self.matcher.allowed()
        if index < request.min_tokens and not (self.matcher and self.matcher.is_complete()):
            sample.banned = request.end_token_ids
        return sample


def non_finite_error() -> RequestError:
    return RequestError(
        Code.ENGINE_ERROR,
        "The model's scores for the next token were not finite, or allowed no token. "
        "A retry with the same inputs is unlikely to help.",
    )


def _mix(value: int) -> int:
    """The SplitMix64 generator's output function."""
    value = (value + _GOLDEN_RATIO) & _MASK_64
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return value ^ (value >> 31)
