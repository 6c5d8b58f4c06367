"""What to tell someone who writes a setting as vLLM names it."""

from collections.abc import Callable

RENAMED = {
    "max_model_len": "context_length",
    "tensor_parallel_size": "tensor_parallel",
    "tp": "tensor_parallel",
    "quantization": "quantize",
    "device": "backend",
    "gpu_memory_utilization": "kv_cache_tokens",
    "kv_cache_memory_bytes": "kv_cache_tokens",
    "enable_prefix_caching": "prefix_cache",
    "speculative_config": "draft_model",
    "lora_modules": "lora_dir",
    "enable_lora": "lora_dir",
    "allowed_origins": "cors_origins",
}
"""Ours does the same job, though its value may be of another kind."""

_FROM_TEMPLATE = "Tool calls and thinking are always read, in the format of the chat template."
_FROM_SPEED = "The size of a step follows from the machine's measured speed and memory."
_FROM_FILES = "The model's own files say whether it generates, embeds or reranks, and how it pools."
_NEEDLESS = {
    **dict.fromkeys(
        ("enable_auto_tool_choice", "tool_call_parser", "reasoning_parser"), _FROM_TEMPLATE
    ),
    **dict.fromkeys(
        ("max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill"), _FROM_SPEED
    ),
    **dict.fromkeys(("task", "runner", "convert", "pooler_config"), _FROM_FILES),
    "hf_overrides": "Edit config.json in a copy of the model's folder.",
    **dict.fromkeys(
        ("tokenizer", "tokenizer_mode"), "The tokenizer is the one in the model's files."
    ),
    "dtype": "Each back end chooses its own number format.",
    "enforce_eager": "Every forward pass is recorded once and replayed.",
    "generation_config": "The model's own values are always the defaults.",
    "trust_remote_code": "A checkpoint's code is never run.",
    "revision": "End the model's id with @REVISION.",
    "download_dir": "Set HF_HOME.",
    "seed": "Send a seed with each request.",
    "data_parallel_size": "For several replicas, use Ray.",
}


def advice_for(name: str, spell: Callable[[str], str]) -> str | None:
    """None unless it is vLLM's. `spell` writes a name as a flag, a variable or an argument."""
    if name in RENAMED:
        return f"{spell(name)} is vLLM's name. Use {spell(RENAMED[name])}."
    if name in _NEEDLESS:
        return f"{spell(name)} is vLLM's, and is not needed. {_NEEDLESS[name]}"
    return None
