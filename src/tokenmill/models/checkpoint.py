"""Opens a model's folder or GGUF file. Only its family can read the latter."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.config import UnsupportedError
from tokenmill.models.families import GGUF_READERS
from tokenmill.weights import checkpoint as folders
from tokenmill.weights.gguf.checkpoint import GgufCheckpoint, config_of
from tokenmill.weights.gguf.header import is_gguf, read_header
from tokenmill.weights.gguf.metadata import Metadata
from tokenmill.weights.gguf.mmproj import find_mmproj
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
        return _with_sight(path, read_text_config(path))
    return folders.read_config(path)


def open_checkpoint(path: Path, overlay: Overlay | None = None) -> Checkpoint:
    if overlay:
        return overlay.checkpoint(open_checkpoint(path))
    if is_gguf(path):
        checkpoint = GgufCheckpoint(path, GGUF_READERS)
        checkpoint.config = _with_sight(path, checkpoint.config)
        return checkpoint
    return folders.SafetensorsCheckpoint(path, folders.read_config(path))


def read_text_config(file: Path) -> dict[str, Any]:
    """The config of a GGUF file by itself."""
    return config_of(Metadata(read_header(file)), GGUF_READERS)


def _with_sight(file: Path, text: dict[str, Any]) -> dict[str, Any]:
    """A language model that is to take images has layers for them. The tower's loader says why an
    mmproj file is not used."""
    with suppress(SetupError, UnsupportedError):
        if mmproj := find_mmproj(file, text):
            read_architecture(mmproj.config)
            return mmproj.config
    return text
