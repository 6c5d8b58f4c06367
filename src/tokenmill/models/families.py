"""The tuned families, by the names that checkpoints give them."""

from tokenmill.models import (
    bert,
    deepseek,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt2,
    gpt_oss,
    granite,
    granite4,
    lfm2,
    llama,
    minimax_m2,
    mistral,
    modernbert,
    mpnet,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
    qwen3_vl,
    smollm3,
)
from tokenmill.models.config import Config, UnsupportedError, remote_class
from tokenmill.models.family import Encoder, Family
from tokenmill.weights.gguf.reader import GgufReader

FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "mistral": mistral.Mistral,
    "mixtral": mistral.Mixtral,
    "ministral3": mistral.Ministral3,
    "smollm3": smollm3.SmolLM3,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "granitemoehybrid": granite4.Granite4,
    "nemotron_h": nemotron_h.NemotronH,
    "lfm2": lfm2.Lfm2,
    "lfm2_moe": lfm2.Lfm2Moe,
    "phi3": phi3.Phi3,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_moe": qwen3.Qwen3Moe,
    "qwen3_vl_text": qwen3_vl.Qwen3VL,
    "qwen3_vl_moe_text": qwen3_vl.Qwen3VLMoe,
    "qwen3_5_text": qwen3_5.Qwen35,
    "qwen3_5_moe_text": qwen3_5.Qwen35Moe,
    "qwen3_next": qwen3_next.Qwen3Next,
    "glm4_moe": glm4_moe.Glm4Moe,
    "minimax_m2": minimax_m2.MiniMaxM2,
    "gemma2": gemma2.Gemma2,
    "gemma3_text": gemma3.Gemma3,
    "gemma4_text": gemma4.Gemma4,
    "gemma4_unified_text": gemma4.Gemma4Unified,
    "deepseek_v2": deepseek.DeepseekV2,
    "deepseek_v3": deepseek.DeepseekV3,
    "glm4_moe_lite": glm4_moe_lite.Glm4MoeLite,
    "gpt2": gpt2.Gpt2,
    "gpt_oss": gpt_oss.GptOss,
}
"""The families, by `model_type`."""

ENCODERS: dict[str, type[Encoder]] = {
    "bert": bert.Bert,
    "roberta": bert.Roberta,
    "xlm-roberta": bert.XlmRoberta,
    "mpnet": mpnet.Mpnet,
    "modernbert": modernbert.ModernBert,
}
DECODER_EMBEDDERS = ("qwen3", "qwen2", "llama", "mistral")
"""Those of `FAMILIES` that need no more than `Backend.packed_attention` has."""

VISION_WRAPPERS = {
    **{name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")},
    **dict.fromkeys(("idefics3", "llava", "smolvlm"), "llama"),
    "mistral3": "mistral",
    "kimi_k25": "deepseek_v3",
}
"""Models that hold a plain language model, and its type where `text_config` names none."""

_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}
"""Types that only a checkpoint's own code knows, and that are one of ours."""
_WRAPPER_CLASSES = {"kimi_k25": "KimiK25ForConditionalGeneration"}
"""What a wrapper's `auto_map` may name, since transformers has taken that code in."""

GGUF_READERS: dict[str, type[GgufReader]] = {
    **dict.fromkeys(("llama", "mistral3"), llama.Gguf),
    "smollm3": smollm3.Gguf,
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), granite4.Gguf),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), nemotron_h.Gguf),
    **dict.fromkeys(("lfm2", "lfm2moe"), lfm2.Gguf),
    "phi3": phi3.Gguf,
    **dict.fromkeys(qwen2.GGUF_TYPES, qwen2.Gguf),
    **dict.fromkeys(("qwen35", "qwen35moe"), qwen3_5.Gguf),
    "qwen3next": qwen3_next.Gguf,
    "glm4moe": glm4_moe.Gguf,
    "minimax-m2": minimax_m2.Gguf,
    "gemma2": gemma2.Gguf,
    "gemma3": gemma3.Gguf,
    "gemma4": gemma4.Gguf,
    "deepseek2": deepseek.Gguf,
    "gpt2": gpt2.Gguf,
    "gpt-oss": gpt_oss.Gguf,
}
"""The readers of GGUF files, by `general.architecture`."""


def find_family(config: Config, with_encoders: bool = False) -> tuple[type[Family], Config]:
    """The family of the language model, and the part of `config` that describes it."""
    model_type = str(config.get("model_type"))
    if model_type in _OTHER_NAMES:
        return find_family({**config, "model_type": _OTHER_NAMES[model_type]})
    family = FAMILIES.get(model_type) or (ENCODERS.get(model_type) if with_encoders else None)
    if family is None and model_type not in VISION_WRAPPERS:
        raise UnsupportedError(f"{model_type!r} is not a tuned family")
    known_class = family.class_name if family else _WRAPPER_CLASSES.get(model_type)
    if remote_class(config) not in (None, known_class):
        raise UnsupportedError("it brings its own model code")
    if family:
        return family, config
    usual = VISION_WRAPPERS[model_type]
    return find_family({"model_type": usual} | FAMILIES[usual].text_config(config))
