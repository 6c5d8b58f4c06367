"""The keyword arguments of `LLM`, for type checkers and editors."""

from typing import Any, Literal, TypedDict

_Object = dict[str, Any]


class InputKeywords(TypedDict, total=False):
    """docs/api.md describes each. None takes the default."""

    prompt: str | None
    system_prompt: str | None
    prompt_template: str | None
    messages: str | list[Any] | None
    image: str | list[str] | None
    prompt_embeds: str | None
    prompt_token_ids: str | list[int] | None
    continue_final_message: bool | None
    chat_template_kwargs: str | _Object | None
    reasoning_effort: Literal["none", "low", "medium", "high"] | None
    max_reasoning_tokens: int | None
    lora: str | None
    lora_scale: float | None
    max_tokens: int | None
    max_new_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: str | dict[Any, Any] | None
    seed: int | None
    n: int | None
    stop_sequences: str | list[str] | None
    stop: str | list[str] | None
    include_stop_sequence: bool | None
    output_special_tokens: bool | None
    truncate: Literal["off", "left"] | None
    time_limit: float | None
    json_schema: str | _Object | None
    response_format: str | _Object | None
    regex: str | None
    choices: str | list[str] | None
    tools: str | list[Any] | None
    tool_choice: str | _Object | None
    parallel_tool_calls: bool | None
    output_format: Literal["text", "json", "jsonl"] | None
    logprobs: int | None
    prompt_logprobs: bool | None
    dry_run: bool | None
    stop_token_ids: str | list[int] | None
    cache_salt: str | None
