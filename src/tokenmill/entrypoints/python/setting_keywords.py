"""The settings that `LLM` takes, for type checkers. A test keeps them equal to `Settings`."""

import os
from datetime import date
from typing import Literal, TypedDict


class SettingKeywords(TypedDict, total=False):
    """docs/operations.md describes each. Those that only a server has are left out."""

    served_model_name: str | None
    chat_template: str | os.PathLike[str] | None
    template_date: date | str | None
    backend: Literal["auto", "cuda", "cpu", "reference"]
    quantize: Literal["int8", "int4", "none"] | None
    batch_invariant: bool
    threads: int | None
    tensor_parallel: int
    context_length: int | None
    max_input_tokens: int | None
    kv_cache_tokens: int | None
    kv_cache_dtype: Literal["auto", "int8"]
    prefix_cache: bool | Literal["on", "off", "shared"]
    prefix_cache_tokens: int | None
    speculation: bool
    draft_model: str | os.PathLike[str] | None
    base_model: str | os.PathLike[str] | None
    adapter: Literal["apply", "merged"] | None
    lora_dir: str | os.PathLike[str]
    max_loras: int
    max_lora_rank: int
    allow_remote_loras: bool
    max_image_bytes: int | str
    allow_private_urls: bool
    image_proxy: str | None
    enable_prompt_embeds: bool
