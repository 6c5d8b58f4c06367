"""How each tuned family differs from Llama, as data."""

from collections.abc import Mapping

from tokenmill.models.families import gemma, gpt, llama, qwen
from tokenmill.models.families.family import NEUTRAL, Family, UnsupportedError

__all__ = [
    "FAMILIES",
    "NEUTRAL",
    "OVERFLOWS_FLOAT16",
    "VISION_WRAPPERS",
    "Family",
    "UnsupportedError",
]

FAMILIES: Mapping[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "ministral3": llama.MINISTRAL3,
    "smollm3": llama.SMOLLM3,
    "granite": llama.GRANITE,
    "granitemoe": llama.GRANITE_MOE,
    "phi3": llama.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_vl_text": qwen.QWEN3_VL,
    "qwen3_vl_moe_text": qwen.QWEN3_VL_MOE,
    "qwen3_5_text": qwen.QWEN3_5,
    "qwen3_5_moe_text": qwen.QWEN3_5_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED,
    "gpt2": gpt.GPT2,
    "gpt_oss": gpt.GPT_OSS,
}
"""By `model_type`."""

OVERFLOWS_FLOAT16 = ("gemma3", "gemma3_text")

VISION_WRAPPERS: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
"""Models that hold a plain language model, and its type where `text_config` names none."""
