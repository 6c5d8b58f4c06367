"""What makes a batch's answers. Each line records it, so that no rerun mixes in another's."""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenmill.errors import SetupError
from tokenmill.hub.files import ADAPTER_CONFIG, POOLING_CONFIGS, SMALL_FILES, TEKKEN, matching
from tokenmill.hub.locate import find_model
from tokenmill.hub.names import served_name
from tokenmill.lora.directory import is_installed
from tokenmill.runtime.model_files import ModelFiles, find_extras
from tokenmill.runtime.settings import PREFIX, Settings
from tokenmill.weights.gguf.companions import (
    IMAGE_SETTINGS,
    TEMPLATE,
    companions_of,
    ollama_projector,
)
from tokenmill.weights.gguf.header import part_names

MadeBy = dict[str, Any]

_SETTINGS = {
    *("adapter", "backend", "batch_invariant", "context_length", "kv_cache_dtype"),
    *("max_input_tokens", "quantize", "template_date", "tensor_parallel"),
}
"""The settings that can change an answer."""
_FILES = [*SMALL_FILES, TEKKEN, ADAPTER_CONFIG, "*.safetensors", "*.jinja"]
_BESIDE_GGUF = ["*.jinja", "*mmproj*.gguf"]


class Provenance:
    """Names files by their content, so a job can move to another machine. Raises `SetupError`."""

    def __init__(self, settings: Settings, is_elsewhere: bool = False) -> None:
        """A model that only a cluster has is known by its name alone."""
        chosen = settings.model_dump(mode="json", include=_SETTINGS, exclude_defaults=True)
        if settings.chat_template:
            chosen["chat_template"] = _sha256(settings.chat_template)[:16]
        self._made_by: MadeBy = {"model": settings.model}
        if not is_elsewhere:
            folder = find_model(settings.model)
            files = ModelFiles.find(folder, settings)
            paths = filter(
                None, [files.weights, files.adapter, *find_extras(folder, settings).values()]
            )
            self._made_by = {"model": served_name(folder), "files": _digest(paths)}
        self._made_by["settings"] = chosen
        self._lora_dir = settings.lora_dir
        self._loras: dict[str, str] = {}

    def of_line(self, lora: object) -> MadeBy:
        """`lora` is whatever the line names as its adapter."""
        if not isinstance(lora, str) or not is_installed(self._lora_dir, lora):
            return self._made_by
        if lora not in self._loras:
            self._loras[lora] = _digest([self._lora_dir / lora])
        return self._made_by | {"lora": lora, "lora_files": self._loras[lora]}

    def difference(self, recorded: MadeBy) -> str | None:
        """Completes "it was made with ..."."""
        now = self.of_line(recorded.get("lora"))
        key = "files" if "files" in recorded and "files" in now else "model"
        if recorded.get(key) != now[key]:
            is_namesake = recorded.get("model") == now["model"]
            return f"{'other files of ' if is_namesake else 'the model '}{recorded.get('model')}"
        if recorded.get("lora_files") != now.get("lora_files"):
            return f"other files of the adapter {recorded.get('lora')}"
        before = recorded.get("settings", {})
        for name in sorted(before.keys() | now["settings"].keys()):
            if before.get(name) != now["settings"].get(name):
                return f"{PREFIX}{name.upper()} {before.get(name, 'unset')}"
        return None


def _digest(models: Iterable[Path]) -> str:
    files = [file for model in models for file in _files_of(model)]
    with ThreadPoolExecutor(8) as threads:
        return hashlib.sha256(" ".join(threads.map(_sha256, files)).encode()).hexdigest()[:16]


def _files_of(model: Path) -> list[Path]:
    folder = model if model.is_dir() else model.parent
    names = sorted(each.name for each in folder.iterdir() if each.is_file())
    if model.is_dir():
        pooling = (each for name in POOLING_CONFIGS for each in sorted(folder.glob(name)))
        return [*(folder / name for name in matching(names, _FILES)), *pooling]
    own = [folder / name for name in part_names(model.name) + matching(names, _BESIDE_GGUF)]
    top, near = companions_of(model)
    others = [*near.mmprojs, near.find(TEMPLATE), near.mmprojs and near.find(IMAGE_SETTINGS)]
    paths = [*(top / name for name in others if name), *filter(None, [ollama_projector(model)])]
    return list(dict.fromkeys(each.absolute() for each in own + paths if each.is_file()))


def _sha256(file: Path) -> str:
    blob = file.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # The Hub's cache names a large file by this very hash.
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError as error:
        raise SetupError(f"{file} cannot be read ({error.strerror}).") from None
