"""A request's body as the predictor's inputs. Their values are for the input processor to judge."""

from dataclasses import dataclass
from typing import Any

from tokenmill.entrypoints.openai.errors import bad_field
from tokenmill.entrypoints.openai.spellings import (
    fields_of,
    read_other_names,
    refuse_others,
    take_flag,
)
from tokenmill.inputs.schema import ALIASES, MAX_ANSWERS, Inputs
from tokenmill.runtime.completions import Json

CHAT_PATH = "/v1/chat/completions"
TEXT_PATH = "/v1/completions"

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0}
_DEFAULT_TEXT_TOKENS = 16
MAX_CHOICES = 1024
"""The most that the number of prompts times `n` may be."""

_OWN_INPUTS = Inputs.model_fields.keys() - {"output_format", "prompt_template"}
_CHAT_INPUTS = _OWN_INPUTS - {"prompt", "prompt_embeds", "prompt_token_ids", "suffix"}
_TEXT_INPUTS = _OWN_INPUTS - {"messages", "system_prompt", "tools"}
_MAXIMUMS = [name for name in Inputs.model_fields if ALIASES.get(name, name) == "max_tokens"]


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    prompts: list[Json]
    """The inputs of one prediction for each prompt."""
    defaults: Json
    field_names: dict[str, str]
    """The body's name for each input that it calls otherwise."""
    stream: bool
    wants_last_chunk: bool
    echo: bool
    wants_prompt_logprobs: bool
    """Whether they are a field of the response. `echo` has them computed too."""


def translate(
    path: str, body: object, context_length: int, field_names: dict[str, str] | None = None
) -> CompletionRequest:
    """For `CHAT_PATH` or `TEXT_PATH`. Raises `ApiError`.

    For a body that was made from another API's, `field_names` has that API's names.
    """
    is_chat = path == CHAT_PATH
    fields = fields_of(body)
    stream = take_flag(fields, "stream")
    stream_options = fields.pop("stream_options", {})
    if not isinstance(stream_options, dict):
        raise bad_field("stream_options", "stream_options should be an object.")
    include_usage = take_flag(stream_options.copy(), "include_usage")
    wants_prompt_logprobs = fields.get("prompt_logprobs") is True
    wants_last_chunk = include_usage or wants_prompt_logprobs or fields.get("dry_run") is True

    names = read_other_names(fields)
    names |= {
        name: names.get(alias, alias)
        for alias, name in ALIASES.items()
        if alias in fields and name not in fields
    }
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    _read_ignore_eos(fields, None if is_chat else _DEFAULT_TEXT_TOKENS)
    defaults = _DEFAULTS | {"max_tokens": context_length if is_chat else _DEFAULT_TEXT_TOKENS}
    echo = not is_chat and take_flag(fields, "echo")
    if echo and fields.get("suffix"):
        raise bad_field("echo", "echo and suffix cannot be used together. Send one of them.")
    if echo and (fields.get("logprobs") is not None or fields.get("max_tokens") == 0):
        fields["prompt_logprobs"] = True
    prompts = [_chat_inputs(fields, names)] if is_chat else _prompt_inputs(fields, names)
    if wants_prompt_logprobs and len(prompts) > 1:
        raise bad_field(
            "prompt_logprobs", "prompt_logprobs is for one prompt. Use echo with logprobs."
        )
    refuse_others(fields, _CHAT_INPUTS if is_chat else _TEXT_INPUTS)
    if field_names:
        names = field_names | {ours: field_names.get(name, name) for ours, name in names.items()}
    inputs = [fields | prompt | {"output_format": "json"} for prompt in prompts]
    return CompletionRequest(
        inputs, defaults, names, stream, wants_last_chunk, echo, wants_prompt_logprobs
    )


def _read_ignore_eos(fields: Json, default: int | None) -> None:
    if not take_flag(fields, "ignore_eos"):
        return
    maximum = next((fields[name] for name in _MAXIMUMS if name in fields), None)
    if maximum is None:
        if default is None:
            raise bad_field("ignore_eos", "ignore_eos needs max_completion_tokens. Set it.")
        maximum = fields["max_tokens"] = default
    fields["min_tokens"] = maximum


def _chat_inputs(fields: Json, names: dict[str, str]) -> Json:
    if "messages" not in fields:
        raise bad_field(
            "messages", f"messages is missing. Add it, or send a prompt to {TEXT_PATH}."
        )
    names |= {"logprobs": "top_logprobs", "prompt": "messages"}
    if "image" not in fields:
        names["image"] = "messages"
    num_top = fields.pop("top_logprobs", 0)
    if take_flag(fields, "logprobs"):
        return {"logprobs": num_top}
    if num_top:
        raise bad_field("top_logprobs", "top_logprobs needs logprobs to be true. Set it.")
    return {}


def _prompt_inputs(fields: Json, names: dict[str, str]) -> list[Json]:
    prompt = fields.pop("prompt", "")
    if prompt == "":
        if fields.keys() & {"prompt_embeds", "prompt_token_ids"}:
            return [{}]
    elif "prompt_token_ids" in fields:
        raise bad_field("prompt", "prompt and prompt_token_ids cannot be used together.")
    names["prompt_token_ids"] = "prompt"
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [_one_prompt(prompt, fields)]
    n = fields.get("n", 1)
    if len(prompt) * (n if n in range(1, MAX_ANSWERS + 1) else 1) > MAX_CHOICES:
        raise bad_field(
            "prompt", f"prompt and n ask for more than {MAX_CHOICES} choices. Split the request."
        )
    return [_one_prompt(each, fields) for each in prompt]


def _one_prompt(prompt: Any, fields: Json) -> Json:
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    return {"prompt": prompt} | ({} if fields.get("suffix") else {"prompt_template": "{prompt}"})
