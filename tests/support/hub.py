"""Real checkpoints for tests, downloaded once into the Hugging Face cache."""

import os
import warnings
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from tokenmill.errors import SetupError

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK = "HuggingFaceTB/SmolLM2-360M-Instruct"

SMOL = "chat-model"
"""Stands for the tests' chat model in `model_folder`, so that collecting tests needs no network."""

_FILES = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]


@cache
def model_name():
    """The hub id of the tests' chat model: TEST_MODEL, or the smallest SmolLM2 that can be had."""
    if name := os.environ.get("TEST_MODEL"):
        return name
    reasons = []
    for name in (SMALLEST, FALLBACK):
        try:
            model_folder(name)
        except SetupError as reason:
            reasons.append(str(reason))
            continue
        if reasons:
            warnings.warn(f"Testing with {name}. {reasons[0]}", stacklevel=1)
        return name
    raise SetupError(
        f"The tests need {SMALLEST} or {FALLBACK}. Set TEST_MODEL to another SmolLM2 Instruct "
        f"model, or to a copy of one. {' '.join(reasons)}"
    )


@cache
def model_folder(name=SMOL):
    name = model_name() if name == SMOL else name
    if Path(name).is_dir():
        return Path(name).absolute()
    # Every test loads this module, and the GPU tests run where the downloader's needs are missing.
    from tokenmill.hub.failures import explaining_failures

    with explaining_failures(name):
        # A mirror's page for a model can name a commit that it lacks. A file names one it has.
        commit = Path(hf_hub_download(name, "config.json")).parent.name
        # Of the subfolders, only an embedder's numbered modules are wanted.
        patterns = {"allow_patterns": _FILES, "ignore_patterns": ["[!0-9]*/*"]}
        return Path(snapshot_download(name, revision=commit, **patterns))
