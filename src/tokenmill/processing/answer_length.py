"""How long an answer and its thinking may be, given the inputs, the checkpoint and the prompt."""

from dataclasses import dataclass

from tokenmill.errors import Code, RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.schema import Inputs
from tokenmill.output.reasoning import ReasoningOptions
from tokenmill.processing.generation_config import GenerationConfig

DEFAULT_MAX_TOKENS = 512
DEFAULT_THINKING_TOKENS = 8192
_MAX_KEPT_FOR_ANSWER = 2048
MAX_REPORTED_TOKENS = 500_000
"""Tokens and alternatives that one reply describes. Each takes about 500 bytes until it is sent."""


@dataclass(frozen=True, slots=True)
class Lengths:
    min_tokens: int
    max_tokens: int
    max_thinking: int | None
    num_reported: int
    """The most that the request can count towards `MAX_REPORTED_TOKENS`."""


class AnswerLength:
    """Raises `RequestError` for a limit that the caller set and that cannot be kept."""

    def __init__(
        self, inputs: Inputs, config: GenerationConfig, context: int, default: int
    ) -> None:
        """`default` is the entrypoint's `max_tokens`, which gives way to the checkpoint's."""
        self._inputs, self._config, self._context = inputs, config, context
        self._is_given = inputs.max_tokens is not None
        default = config.max_new_tokens or default
        self._minimum = inputs.min_tokens or 0
        self._maximum = default if inputs.max_tokens is None else inputs.max_tokens
        if self._minimum > self._maximum:
            raise RequestError(
                Code.INVALID_MIN_TOKENS,
                f"min_tokens ({self._minimum}) is above max_tokens ({self._maximum}"
                f"{'' if self._is_given else ', the default'}). "
                "Lower the first or raise the second.",
            )

    @property
    def longest_cut_prompt(self) -> int:
        """A prompt that is cut anyway leaves room for the answer, up to half of the context."""
        return self._context - max(self._minimum, min(self._maximum, self._context // 2))

    def room_after(self, num_prompt_tokens: int) -> int:
        if self._minimum > (room := self._context - num_prompt_tokens):
            raise RequestError(
                Code.INVALID_MIN_TOKENS,
                f"min_tokens ({self._minimum}) is above the {room} tokens that the prompt "
                f"({num_prompt_tokens}) leaves of the context ({self._context}). "
                "Lower it or shorten the prompt.",
            )
        return room

    def settle(
        self, num_prompt_tokens: int, reasoning: ReasoningOptions | None, budget: int | None
    ) -> Lengths:
        """`budget` is for the thinking, as the inputs ask for it."""
        inputs, config, room = self._inputs, self._config, self.room_after(num_prompt_tokens)
        thinks = reasoning is not None and reasoning.may_think and reasoning.is_expected
        width = 1 + (inputs.logprobs or 0)
        of_prompt = width * num_prompt_tokens if inputs.prompt_logprobs else 0
        for_each_token = 0 if inputs.logprobs is None else width * inputs.n

        total = self._maximum
        if not self._is_given:
            if thinks:
                total += DEFAULT_THINKING_TOKENS if budget is None else budget
            if config.max_length and config.max_length > num_prompt_tokens:
                total = min(total, config.max_length - num_prompt_tokens)
            if for_each_token:
                total = min(total, (MAX_REPORTED_TOKENS - of_prompt) // for_each_token)
            total = max(total, self._minimum, 1)
        if config.forced_eos_token_id is not None and total > max(self._minimum, 1):
            total -= 1
        fitting = min(total, room)
        num_reported = of_prompt + for_each_token * fitting
        check_reported(num_reported)

        latest = None
        if thinks and not self._is_given:
            latest = fitting - min(self._maximum, fitting // 2, _MAX_KEPT_FOR_ANSWER)
        elif reasoning and reasoning.is_constrained and inputs.max_reasoning_tokens is None:
            latest = fitting // 2  # Output that ends inside the thinking obeys no constraint.
        minimum = self._minimum
        if inputs.min_tokens is None:
            minimum = min(max(config.min_new_tokens, config.min_length - num_prompt_tokens), total)
        budget = min((each for each in (budget, latest) if each is not None), default=None)
        return Lengths(minimum, min(total, self._context), budget, num_reported)


def check_reported(num_reported: int) -> None:
    if num_reported > MAX_REPORTED_TOKENS:
        raise invalid(
            f"The reply could describe more than {MAX_REPORTED_TOKENS} tokens, counting every "
            "prompt, answer, echo and alternative. Lower logprobs, max_tokens or n, or split the "
            "request."
        )
