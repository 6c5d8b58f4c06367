"""The keyword arguments of `LLM`, for type checkers and editors."""

from typing import Any, Literal, TypedDict


class InputKeywords(TypedDict, total=False):
    """docs/api.md describes each. None takes the default."""

    # Written by `python -m scripts.write_signatures`, from inputs/schema.py.
    prompt: str | None
    system_prompt: str | None
    prompt_template: str | None
    messages: str | list[Any] | None
    image: str | list[str] | None
    prompt_embeds: str | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    stop_sequences: str | list[str] | None
    include_stop_sequence: bool | None
    output_special_tokens: bool | None
    seed: int | None
    truncate: Literal["off", "left"] | None
    time_limit: float | None
    json_schema: str | dict[Any, Any] | None
    regex: str | None
    choices: str | list[str] | None
    tools: str | list[Any] | None
    tool_choice: str | dict[Any, Any] | None
    logprobs: int | None
    prompt_logprobs: bool | None
    dry_run: bool | None
    output_format: Literal["text", "json", "jsonl"] | None
    n: int | None
    logit_bias: str | dict[Any, Any] | None
    stop_token_ids: str | list[int] | None
    prompt_token_ids: str | list[int] | None
    continue_final_message: bool | None
    parallel_tool_calls: bool | None
    reasoning_effort: Literal["none", "low", "medium", "high"] | None
    max_reasoning_tokens: int | None
    chat_template_kwargs: str | dict[Any, Any] | None
    lora: str | None
    lora_scale: float | None
    cache_salt: str | None
    max_new_tokens: int | None
    max_completion_tokens: int | None
    min_new_tokens: int | None
    stop: str | list[str] | None
    response_format: str | dict[Any, Any] | None
