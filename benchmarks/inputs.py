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
