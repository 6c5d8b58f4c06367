"""A checkpoint's bans and biases of tokens, as additions to a request's `logit_bias`.

A ban is a huge bias and no mask, so it gives way where a constraint allows nothing else.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from tokenmill.backends.step import SamplingParams
from tokenmill.processing.generation_config import GenerationConfig

_BAN = -1e9
"""Stays inside float32 after any penalty and temperature."""

_Biases = list[tuple[int, float]]
NextSampling = Callable[[list[int]], SamplingParams]


class TokenRules:
    def __init__(self, config: GenerationConfig, vocab_size: int, end_ids: Sequence[int]) -> None:
        self.config, self._vocab_size = config, vocab_size
        ends = {(token_id,) for token_id in end_ids}
        banned = [words for words in config.bad_words_ids if words not in ends]
        banned += [(token_id,) for token_id in config.suppress_tokens]
        self.after: dict[tuple[int, ...], _Biases] = defaultdict(list)
        """The biases of the token that follows these."""
        for words, bias in (*config.sequence_bias, *((words, _BAN) for words in banned)):
            self.after[words[:-1]].append((words[-1], min(max(bias, _BAN), -_BAN)))
        self._always = self.after.pop((), [])
        self.lengths = {len(before) for before in self.after}

    def apply(
        self, sampling: SamplingParams, prompt: Sequence[int]
    ) -> tuple[SamplingParams, Callable[[], NextSampling] | None]:
        """The request's `sampling` and `new_sampling`."""
        config = self.config
        sampling = self.with_biases(sampling, self._always)
        depends_on_tokens = (
            self.after
            or config.begin_suppress_tokens
            or config.no_repeat_ngram_size
            or config.encoder_no_repeat_ngram_size
            or (config.forced_bos_token_id is not None and len(prompt) == 1)
        )
        return sampling, partial(_Answer, self, sampling, prompt) if depends_on_tokens else None

    def with_biases(self, sampling: SamplingParams, added: _Biases) -> SamplingParams:
        if not added:
            return sampling
        biases = defaultdict(float, sampling.logit_bias)
        for token_id, bias in added:
            if 0 <= token_id < self._vocab_size:
                biases[token_id] += bias
        return replace(sampling, logit_bias=tuple(sorted(biases.items())))


class _Answer:
    """Gives the sampling for one answer's next token, from all its tokens so far."""

    def __init__(self, rules: TokenRules, sampling: SamplingParams, prompt: Sequence[int]) -> None:
        config = rules.config
        self._rules, self._sampling = rules, sampling
        self._prompt_length = len(prompt)
        self._forced = config.forced_bos_token_id if len(prompt) == 1 else None
        self._ngrams = _Ngrams(config.no_repeat_ngram_size, prompt)
        self._prompt_ngrams = _Ngrams(config.encoder_no_repeat_ngram_size, prompt)

    def __call__(self, tokens: list[int]) -> SamplingParams:
        rules, index = self._rules, len(tokens) - self._prompt_length
        if self._forced is not None and index == 0:
            return rules.with_biases(self._sampling, [(self._forced, -_BAN)])
        self._ngrams.extend(tokens)
        banned = [*self._ngrams.completing(tokens), *self._prompt_ngrams.completing(tokens)]
        if index == (self._forced is not None):
            banned += rules.config.begin_suppress_tokens
        biases = [each for n in rules.lengths for each in rules.after.get(tuple(tokens[-n:]), ())]
        return rules.with_biases(self._sampling, biases + [(i, _BAN) for i in banned])


class _Ngrams:
    """The n-grams of a growing sequence. A size of 0 has none."""

    def __init__(self, size: int, tokens: Sequence[int]) -> None:
        self._size, self._next_start = size, 0
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        while self._size and (end := self._next_start + self._size) <= len(tokens):
            self._last_tokens[tuple(tokens[self._next_start : end - 1])].append(tokens[end - 1])
            self._next_start += 1

    def completing(self, tokens: Sequence[int]) -> Iterable[int]:
        return set(self._last_tokens.get(tuple(tokens[len(tokens) + 1 - self._size :]), ()))
