"""A model's id, as in `org/repo:Q4_K_M@main`, and the name under which it is served."""

import json
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

from tokenmill.errors import SetupError
from tokenmill.hub.files import RECEIPT
from tokenmill.hub.gguf_files import split_tag


class ModelId(NamedTuple):
    repository: str
    tag: str | None
    """The type or file name that chooses among GGUF files."""
    revision: str | None
    alone: bool = False
    """Whether a GGUF model is wanted without its mmproj file and template, as a draft model is."""

    @classmethod
    def parse(cls, model: str, revision: str | None = None, alone: bool = False) -> Self:
        name, _, own = model.partition("@")
        if own and revision and own != revision:
            raise SetupError(f"{model} names a revision, so leave out --revision.")
        return cls(*split_tag(name), own or revision, alone)

    def __str__(self) -> str:
        """Gives the id without its revision."""
        return f"{self.repository}:{self.tag}" if self.tag else self.repository


class Receipt(TypedDict):
    """What `tokenmill download` put into a folder."""

    model: str
    commit: str
    files: list[str]


def read_receipt(folder: Path) -> Receipt | None:
    if not (path := folder / RECEIPT).exists():
        return None
    try:
        given = json.loads(path.read_bytes())
        names = [str(name) for name in given["files"]]
        if any(name.startswith("/") or ".." in name.split("/") for name in names):
            raise ValueError("A later download would delete a file outside the folder.")
        return {"model": str(given["model"]), "commit": str(given["commit"]), "files": names}
    except (OSError, ValueError, LookupError, TypeError):
        raise SetupError(f"{path} is damaged or cannot be read. Delete it.") from None


def served_name(model: Path) -> str:
    """The model's id on the Hub, or its folder's name. A path would tell callers too much."""
    is_file = model.is_file()
    # A GGUF file lies in the download's folder, or in a subfolder if it is split.
    for folder in model.parents[:2] if is_file else [model]:
        if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
            repository = folder.parents[1].name.removeprefix("models--").replace("--", "/")
            return f"{repository}:{model.stem}" if is_file else repository
        if receipt := read_receipt(folder):
            paths = [folder / name for name in receipt["files"]]
            # A receipt can outlive its model, if another was copied in by hand.
            if all(path.exists() for path in paths) and (model in paths or not is_file):
                return str(ModelId.parse(receipt["model"]))
    return model.stem if is_file else model.name
