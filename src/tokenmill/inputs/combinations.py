"""What several inputs decide together: token limits, sampling, and which may be combined."""

import secrets
from collections.abc import Iterable

from tokenmill.backends.step import SamplingParams
from tokenmill.errors import Code, RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.schema import Inputs

DEFAULT_MAX_TOKENS = 512
GREEDY_BELOW = 1e-5
"""Dividing logits by a lower temperature could overflow, and would pick the best token anyway."""
_LEAST_PROBABILITY = 1e-30
"""Float32 rounds much smaller numbers to zero."""

_MAXIMUMS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
_CONSTRAINTS = ("json_schema", "regex", "choices")
_EXCLUSIVE = (
    ("prompt", "messages", "prompt_embeds", "prompt_token_ids"),
    ("prompt_template", "messages", "prompt_embeds", "prompt_token_ids"),
    *(("prompt_token_ids", name) for name in ("system_prompt", "image", "tools")),
    _CONSTRAINTS,
    *(("prompt_embeds", name) for name in ("system_prompt", "image", "tools", "prompt_logprobs")),
)


def check_combinations(inputs: Inputs) -> None:
    def is_given(name: str) -> bool:
        return getattr(inputs, name) not in (None, "", [], False)

    with_tools = [("tools", "regex", "choices")] if inputs.tool_choice != "none" else []
    for names in (*_EXCLUSIVE, *with_tools):
        if len(given := list(filter(is_given, names))) > 1:
            raise invalid(f"{given[0]} and {given[1]} cannot be used together. Send one of them.")
    if inputs.continue_final_message and not inputs.messages:
        raise invalid("continue_final_message needs messages that end with the assistant's.")
    if inputs.n > 1 and inputs.output_format == "text":
        raise invalid("n above 1 needs the output_format json or jsonl, to keep the answers apart.")


def token_limits(inputs: Inputs) -> tuple[int, int]:
    """(minimum, maximum), after aliases and defaults."""
    maximums = {name: n for name in _MAXIMUMS if (n := getattr(inputs, name)) is not None}
    if len(set(maximums.values())) > 1:
        named = " and its alias ".join(f"{name} ({n})" for name, n in maximums.items())
        raise RequestError(Code.INVALID_MAX_TOKENS, f"{named} disagree. Send only one of them.")
    if 0 in maximums.values() and not inputs.prompt_logprobs:
        raise invalid(
            f"{next(iter(maximums))} should be greater than or equal to 1, but is 0. "
            "Raise it, or set prompt_logprobs to score the prompt alone."
        )
    minimums = {max(n, 0) for n in (inputs.min_tokens, inputs.min_new_tokens) if n is not None}
    if len(minimums) > 1:
        raise RequestError(
            Code.INVALID_MIN_TOKENS,
            f"min_tokens ({inputs.min_tokens}) and its alias min_new_tokens "
            f"({inputs.min_new_tokens}) disagree. Send only one of them.",
        )
    minimum = max(minimums, default=0)
    maximum = max(maximums.values(), default=DEFAULT_MAX_TOKENS)
    if minimum > maximum:
        raise RequestError(
            Code.INVALID_MIN_TOKENS,
            f"min_tokens ({minimum}) is above max_tokens ({maximum}"
            f"{'' if maximums else ', the default'}). Lower the first or raise the second.",
        )
    return minimum, maximum


def sampling_of(inputs: Inputs, vocab_size: int) -> SamplingParams:
    check_token_ids("logit_bias", inputs.logit_bias, vocab_size)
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
        logit_bias=tuple(sorted((i, bias) for i, bias in inputs.logit_bias.items() if bias)),
    )


def check_token_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if max(token_ids, default=0) >= vocab_size:
        raise invalid(
            f"{name} holds a token id past this model's last, {vocab_size - 1}. Leave it out."
        )


def seed_of(inputs: Inputs) -> int:
    """A drawn seed is small enough for JavaScript's numbers and for 32-bit clients."""
    return secrets.randbits(31) if inputs.seed is None else inputs.seed
