"""The files that go with a GGUF model, as far as their names tell. A name may have a folder."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tokenmill.weights.gguf.header import part_names

TEMPLATE, IMAGE_SETTINGS = "chat_template.jinja", "preprocessor_config.json"

_MMPROJ = re.compile(r"(^|[-._/])mmproj[-._]", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"(^|/)(mtp-|\.)|^(loras|draft)/|^(?!.*[-._/]i?q\d)(.*[-._/])?imatrix[-._]", re.IGNORECASE
)
"""A draft model, a hidden file, an adapter, or a quantizer's statistics. A model that was made with
those may be named after them too, but has a type in its name."""
_TYPE = re.compile(
    r"(?<![a-z0-9])(ud-)?([it]?q\d(_[0-9ksmlxnp]+)*|b?fp?(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])"
)
_FILLER = re.compile(r"\d{5}-of-\d{5}|(?<![a-z0-9])(mmproj|model|gguf|i1|imat(rix)?)(?![a-z0-9])")
_BEST_FIRST = ("bf16", "f16", "fp16", "f32", "fp32", "q8_0")
"""Towers are trained in bfloat16, and always run in floats."""
_OLLAMA_LAYER = "application/vnd.ollama.image."


def gguf_models(names: Iterable[str]) -> list[str]:
    """Gives the first file of each model among these files."""
    files = [name for name in _ggufs(names) if not _MMPROJ.search(name)]
    return sorted({part_names(name)[0] for name in files})


def label(name: str) -> str:
    """What is left of a name without its type and spelling: `gemma34bit`, or nothing."""
    words = _FILLER.sub("", _TYPE.sub("", name.rpartition("/")[2].lower()))
    return re.sub(r"[\W_]", "", words)


class Companions:
    """Among `names`, those in the model's folder, and in the one above a folder for one type."""

    def __init__(self, names: list[str], model: str) -> None:
        folders = _folders(PurePosixPath(model))
        near = [name for name in sorted(names) if PurePosixPath(name).parent in folders]
        self._near = sorted(near, key=lambda name: folders.index(PurePosixPath(name).parent))
        sharing = (each for each in names if _folders(PurePosixPath(each))[-1] == folders[-1])
        others = set(map(label, gguf_models([*near, *sharing]))) - {label(model)}
        self.is_alone = not others
        """Whether no other model is there or in a folder for a type, though this one may be."""
        towers = (name for name in _ggufs(self._near) if _MMPROJ.search(name))
        own = [name for name in towers if label(name) not in others - {""}]
        self.mmprojs = sorted(own, key=lambda name: (label(name) != label(model), _rank(name)))
        """Those that are not named after another model there, best first."""

    def find(self, file_name: str) -> str | None:
        return next((name for name in self._near if name.rpartition("/")[2] == file_name), None)


def companions_of(model: Path) -> tuple[Path, Companions]:
    """Gives the folder in which the names start, too."""
    folders = [Path(each) for each in _folders(PurePosixPath(model.absolute()))]
    typed = (each for each in folders[-1].glob("*") if _TYPE.search(each.name.lower()))
    # Unlike pathlib's tests, these do not raise for a stranger's link that cannot be followed.
    places = {*folders, *filter(os.path.isdir, typed)}
    paths = (path for folder in places for path in folder.glob("*") if os.path.isfile(path))  # noqa: PTH113
    names = [path.relative_to(folders[-1]).as_posix() for path in paths]
    return folders[-1], Companions(names, model.absolute().relative_to(folders[-1]).as_posix())


def ollama_projector(blob: Path) -> Path | None:
    """Ollama names files by their digests, and its manifests say which go together."""
    is_blob = blob.parent.name == "blobs" and blob.name.startswith("sha256-")
    for manifest in sorted(blob.parent.parent.glob("manifests/*/*/*/*")) if is_blob else ():
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            layers = json.loads(manifest.read_bytes())["layers"]
            names = {each["mediaType"]: each["digest"].replace(":", "-") for each in layers}
            if names[f"{_OLLAMA_LAYER}model"] == blob.name:
                return blob.with_name(names[f"{_OLLAMA_LAYER}projector"])
    return None


def _ggufs(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name)]


def _folders(model: PurePosixPath) -> list[PurePosixPath]:
    name = model.parent.name
    is_for_a_type = _TYPE.search(name.lower()) and label(name) in ("", label(model.name))
    return [model.parent, model.parent.parent] if is_for_a_type else [model.parent]


def _rank(name: str) -> int:
    kind = match[0] if (match := _TYPE.search(name.rpartition("/")[2].lower())) else "f16"
    return _BEST_FIRST.index(kind) if kind in _BEST_FIRST else len(_BEST_FIRST)
