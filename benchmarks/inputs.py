"""Models and English text for the benchmarks."""

import random
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from tests.support import hub

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
_LATENT = {"hidden_size": 2048, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_group": 1}
_LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
_LATENT |= {"topk_group": 1, "first_k_dense_replace": 0, "rope_parameters": None}
_LATENT |= {"tie_word_embeddings": True, "max_position_embeddings": 16_384}
RANDOM_MODELS = {
    "latent-20": (
        "deepseek_v3",
        _LATENT
        | {"num_hidden_layers": 4, "num_attention_heads": 20, "num_key_value_heads": 20}
        | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    ),
    "latent-128": (
        "deepseek_v3",
        _LATENT
        | {"num_hidden_layers": 1, "num_attention_heads": 128, "num_key_value_heads": 128}
        | {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128},
    ),
    "mamba": (
        "nemotron_h",
        {"hidden_size": 2688, "hybrid_override_pattern": "MEM*ME", "head_dim": 128}
        | {"num_attention_heads": 32, "max_position_embeddings": 16_384}
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
        | {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 1856}
        | {"moe_latent_size": None, "moe_shared_expert_intermediate_size": 3712},
    ),
    "short-conv": (
        "lfm2",
        {"hidden_size": 2048, "intermediate_size": 12_288, "block_multiple_of": 256}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 16_384},
    ),
}
"""Changes to a tiny model. In turn, these have GLM-4.7-Flash's widths, DeepSeek V3's heads, and the
widths of Nemotron 3 Nano and of LFM2-1.2B."""
SMALL_MODELS = ["135M", "360M", "gpt2"]
QUESTIONS = [
    "Why is the sky blue?",
    "How do I prepare for a job interview?",
    "What caused the fall of the Roman Empire?",
    "Write a short story about a lighthouse keeper.",
    "What is the difference between a process and a thread?",
    "Should a city build more roads or more railways?",
    "Explain how vaccines work.",
    "What makes a good friend?",
]
ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "build" / "benchmarks"


def model_folder(model: str) -> Path:
    if model not in RANDOM_MODELS:
        return hub.model_folder(MODELS[model])
    if not (folder := RESULTS / model / "model").exists():
        import torch

        from tests.support.tiny_models import save_tiny_model

        (name, changes), tokens = RANDOM_MODELS[model], model_folder("135M")
        part = folder.with_suffix(".part")
        save_tiny_model(part, name, dtype=torch.bfloat16, tokenizer_from=tokens, **changes)
        part.rename(folder)
    return folder


@cache
def english() -> str:
    """The Python language reference, which every Python installation holds."""
    return "\n\n".join(" ".join(topics[name].split()) for name in sorted(topics))


@cache
def tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))


@cache
def english_tokens(model: str) -> list[int]:
    return tokenizer(model).encode(english()).ids


def passages(model: str, count: int, length: int, seed: int = 0) -> list[list[int]]:
    tokens = english_tokens(model)
    starts = random.Random(seed).sample(range(len(tokens) - length), count)
    return [tokens[start : start + length] for start in starts]


def question(model: str, index: int) -> list[int]:
    """An open question in the model's chat template."""
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": QUESTIONS[index % len(QUESTIONS)]}]
    template = AutoTokenizer.from_pretrained(model_folder(model)).apply_chat_template
    return template(messages, add_generation_prompt=True, return_dict=False)
