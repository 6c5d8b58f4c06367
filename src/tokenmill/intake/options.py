"""What several inputs decide together: token limits, sampling, and which may be combined."""

import secrets

from tokenmill.backends.step import SamplingParams
from tokenmill.errors import Code, RequestError
from tokenmill.intake.fields import invalid
from tokenmill.intake.inputs import Inputs

DEFAULT_MAX_TOKENS = 512
GREEDY_BELOW = 1e-5
"""Dividing logits by a lower temperature could overflow, and would pick the best token anyway."""
_LEAST_PROBABILITY = 1e-30
"""Float32 rounds much smaller numbers to zero."""

_CONSTRAINTS = ("json_schema", "regex", "choices")
_EXCLUSIVE = (
    ("prompt", "messages", "prompt_embeds"),
    ("prompt_template", "messages", "prompt_embeds"),
    _CONSTRAINTS,
    *(("prompt_embeds", name) for name in ("system_prompt", "image", "tools", "prompt_logprobs")),
)


def check_combinations(inputs: Inputs) -> None:
    def is_given(name: str) -> bool:
        return getattr(inputs, name) not in (None, "", [], False)

    exclusive = [*_EXCLUSIVE, *([("tools", *_CONSTRAINTS)] if inputs.tool_choice != "none" else [])]
    for names in exclusive:
        if len(given := list(filter(is_given, names))) > 1:
            raise invalid(f"{given[0]} and {given[1]} cannot be used together. Send one of them.")


def token_limits(inputs: Inputs) -> tuple[int, int]:
    """(minimum, maximum), after aliases and defaults."""
    maximums = {n for n in (inputs.max_tokens, inputs.max_new_tokens) if n is not None}
    if len(maximums) > 1:
        raise RequestError(
            Code.INVALID_MAX_TOKENS,
            f"max_tokens ({inputs.max_tokens}) and its alias max_new_tokens "
            f"({inputs.max_new_tokens}) disagree. Send only one of them.",
        )
    minimums = {max(n, 0) for n in (inputs.min_tokens, inputs.min_new_tokens) if n is not None}
    if len(minimums) > 1:
        raise RequestError(
            Code.INVALID_MIN_TOKENS,
            f"min_tokens ({inputs.min_tokens}) and its alias min_new_tokens "
            f"({inputs.min_new_tokens}) disagree. Send only one of them.",
        )
    minimum, maximum = max(minimums, default=0), max(maximums, default=DEFAULT_MAX_TOKENS)
    if minimum > maximum:
        raise RequestError(
            Code.INVALID_MIN_TOKENS,
            f"min_tokens ({minimum}) is above max_tokens ({maximum}"
            f"{'' if maximums else ', the default'}). Lower the first or raise the second.",
        )
    return minimum, maximum


def sampling_of(inputs: Inputs, vocab_size: int) -> SamplingParams:
    # Only the best token survives a top_p of 0.
    is_greedy = inputs.temperature < GREEDY_BELOW or inputs.top_p < _LEAST_PROBABILITY
    return SamplingParams(
        temperature=0.0 if is_greedy else inputs.temperature,
        top_p=1.0 if is_greedy else inputs.top_p,
        top_k=inputs.top_k if 0 < inputs.top_k < vocab_size else 0,
        min_p=inputs.min_p if inputs.min_p >= _LEAST_PROBABILITY else 0.0,
        presence_penalty=inputs.presence_penalty,
        frequency_penalty=inputs.frequency_penalty,
        repetition_penalty=inputs.repetition_penalty,
    )


def seed_of(inputs: Inputs) -> int:
    """A drawn seed is small enough for JavaScript's numbers and for 32-bit clients."""
    return secrets.randbits(31) if inputs.seed is None else inputs.seed
