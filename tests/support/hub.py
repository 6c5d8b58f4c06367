"""Real checkpoints for tests, downloaded once into the Hugging Face cache."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = ["*.json", "*.txt", "*.jinja", "model.safetensors"]


@cache
def model_folder(name=SMOL):
    return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
