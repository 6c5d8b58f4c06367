"""The keyword arguments of `LLM`, for type checkers and editors."""

import os
from datetime import date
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
    truncate: Literal["off", "left", "right"] | None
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
    suffix: str | None
    cache_salt: str | None
    texts: str | list[str] | None
    query: str | None
    dimensions: int | None
    prompt_name: str | None
    max_new_tokens: int | None
    max_completion_tokens: int | None
    min_new_tokens: int | None
    stop: str | list[str] | None
    response_format: str | dict[Any, Any] | None


class SettingKeywords(TypedDict, total=False):
    """docs/operations.md describes each. Those that only a server has are left out."""

    # Written by `python -m scripts.write_signatures`, from runtime/settings.py.
    served_model_name: str | None
    extra_models: str | list[str | os.PathLike[str]] | None
    chat_template: str | os.PathLike[str] | None
    template_date: date | str | None
    backend: Literal["auto", "cuda", "cpu", "reference"] | None
    quantize: Literal["int8", "int4"] | Literal["none"] | None
    batch_invariant: bool | None
    threads: int | None
    tensor_parallel: int | None
    context_length: int | None
    max_input_tokens: int | None
    kv_cache_tokens: int | None
    kv_cache_dtype: Literal["auto", "int8"] | None
    prefix_cache: Literal["on", "off", "shared"] | bool | None
    prefix_cache_tokens: int | None
    speculation: bool | None
    draft_model: str | os.PathLike[str] | None
    base_model: str | os.PathLike[str] | None
    adapter: Literal["apply", "merged"] | None
    lora_dir: str | os.PathLike[str] | None
    max_loras: int | None
    max_lora_rank: int | None
    allow_remote_loras: bool | None
    max_image_bytes: int | str | None
    allow_private_urls: bool | None
    image_proxy: str | None
    enable_prompt_embeds: bool | None
