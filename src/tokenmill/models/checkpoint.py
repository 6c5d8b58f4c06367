"""Opens a model's folder or GGUF file. Only its family can read the latter."""

from pathlib import Path
from typing import Any

from tokenmill.models.families import GGUF_READERS
from tokenmill.weights import checkpoint as folders
from tokenmill.weights.gguf.checkpoint import GgufCheckpoint, config_of
from tokenmill.weights.gguf.header import is_gguf, read_header
from tokenmill.weights.gguf.metadata import Metadata
from tokenmill.weights.protocol import Checkpoint


def read_config(path: Path) -> dict[str, Any]:
    """Gives the config, with transformers' keys. Raises `SetupError`."""
    if is_gguf(path):
        return config_of(Metadata(read_header(path)), GGUF_READERS)
    return folders.read_config(path)


def open_checkpoint(path: Path) -> Checkpoint:
    if is_gguf(path):
        return GgufCheckpoint(path, GGUF_READERS)
    return folders.SafetensorsCheckpoint(path, folders.read_config(path))
