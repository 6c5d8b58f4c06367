"""Opens a model's folder or GGUF file. Only its family can read the latter."""

from pathlib import Path
from typing import Any, Protocol

from tokenmill.models.families import GGUF_READERS
from tokenmill.weights import checkpoint as folders
from tokenmill.weights.gguf.checkpoint import GgufCheckpoint, config_of
from tokenmill.weights.gguf.header import is_gguf, read_header
from tokenmill.weights.gguf.metadata import Metadata
from tokenmill.weights.protocol import Checkpoint


class Overlay(Protocol):
    """Changes a model as it is read, as an adapter that is served as the model may."""

    def config(self, base: dict[str, Any]) -> dict[str, Any]: ...

    def checkpoint(self, base: Checkpoint) -> Checkpoint: ...


def read_config(path: Path, overlay: Overlay | None = None) -> dict[str, Any]:
    """Gives the config, with transformers' keys. Raises `SetupError`."""
    if overlay:
        return overlay.config(read_config(path))
    if is_gguf(path):
        return config_of(Metadata(read_header(path)), GGUF_READERS)
    return folders.read_config(path)


def open_checkpoint(path: Path, overlay: Overlay | None = None) -> Checkpoint:
    if overlay:
        return overlay.checkpoint(open_checkpoint(path))
    if is_gguf(path):
        return GgufCheckpoint(path, GGUF_READERS)
    return folders.SafetensorsCheckpoint(path, folders.read_config(path))
