"""What several inputs decide together: aliases, defaults, sampling, and which may be combined."""

import secrets
from collections.abc import Iterable, Mapping

from tokenmill.backends.step import SamplingParams
from tokenmill.errors import Code, RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.schema import ALIASES, TEXT_INPUTS, Inputs

GREEDY_BELOW = 1e-5
"""Dividing logits by a lower temperature could overflow, and would pick the best token anyway."""
_LEAST_PROBABILITY = 1e-30
"""Float32 rounds much smaller numbers to zero."""

_ALIAS_CODES = {"max_tokens": Code.INVALID_MAX_TOKENS, "min_tokens": Code.INVALID_MIN_TOKENS}
_CONSTRAINTS = ("json_schema", "regex", "choices")
_EXCLUSIVE = (
    ("prompt", "messages", "prompt_embeds", "prompt_token_ids"),
    ("prompt_template", "messages", "prompt_embeds", "prompt_token_ids"),
    *(("prompt_token_ids", name) for name in ("system_prompt", "image", "tools")),
    ("suffix", "prompt_template", "messages", "prompt_embeds", "prompt_token_ids"),
    *(("suffix", name) for name in ("system_prompt", "image", "tools")),
    _CONSTRAINTS,
    *(("prompt_embeds", name) for name in ("system_prompt", "image", "tools", "prompt_logprobs")),
)


def resolve(inputs: Inputs, defaults: Mapping[str, object]) -> Inputs:
    """Moves each alias's value to its input, and fills those that were not given."""
    update = {name: v for name, v in defaults.items() if name not in inputs.model_fields_set}
    spelled: dict[str, str] = {}
    for spelling in (*ALIASES.values(), *ALIASES):
        if (value := getattr(inputs, spelling)) in (None, []):
            continue
        name = ALIASES.get(spelling, spelling)
        first = spelled.setdefault(name, spelling)
        if (other := getattr(inputs, first)) != value:
            own, its = (f" ({n})" if isinstance(n, int) else "" for n in (other, value))
            raise RequestError(
                _ALIAS_CODES.get(name, Code.INVALID_ARGUMENT),
                f"{first}{own} and its alias {spelling}{its} disagree. Send only one of them.",
            )
        update[name] = value
    if update.get("max_tokens") == 0 and not inputs.prompt_logprobs:
        raise invalid(
            f"{spelled['max_tokens']} should be greater than or equal to 1, but is 0. "
            "Raise it, or set prompt_logprobs to score the prompt alone."
        )
    return inputs.model_copy(update=update)


def check_combinations(inputs: Inputs) -> None:
    def is_given(name: str) -> bool:
        return getattr(inputs, name) not in (None, "", [], False)

    if for_texts := sorted(filter(is_given, TEXT_INPUTS)):
        raise invalid(
            f"{for_texts[0]} is for embedding or reranking, not for generating. Leave it out."
        )
    if inputs.truncate == "right":
        raise invalid("truncate should be off or left for a prompt, whose end is what is answered.")
    with_tools = [("tools", "regex", "choices")] if inputs.tool_choice != "none" else []
    for names in (*_EXCLUSIVE, *with_tools):
        if len(given := list(filter(is_given, names))) > 1:
            raise invalid(f"{given[0]} and {given[1]} cannot be used together. Send one of them.")
    if inputs.continue_final_message and not inputs.messages:
        raise invalid("continue_final_message needs messages that end with the assistant's.")
    if inputs.n > 1 and inputs.output_format == "text":
        raise invalid("n above 1 needs the output_format json or jsonl, to keep the answers apart.")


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
