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
    return hub.model_folder(MODELS[model])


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
