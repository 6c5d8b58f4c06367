"""Which of a folder's or a repository's GGUF files a name such as `org/repo:Q4_K_M` asks for."""

import re
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.companions import gguf_models
from tokenmill.weights.gguf.header import part_names

DEFAULT_TAG = "Q4_K_M"
"""The type that llama.cpp takes when none is named."""

_ENDING = r"(-\d{5}-of-\d{5})?\.gguf"


def split_tag(model: str) -> tuple[str, str | None]:
    name, colon, tag = model.rpartition(":")
    return (name, tag or None) if colon else (model, None)


def files_in(folder: Path) -> list[str]:
    """Repositories keep each split model in a folder of its own."""
    paths = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths]


def choose_gguf(names: list[str], tag: str | None, place: object) -> list[str]:
    """All the parts of the one model whose name has `tag`, best at its end, or is `tag`."""
    models = gguf_models(names)
    if not models:
        raise SetupError(f"{place} has no GGUF file, so leave out `:{tag}`.")
    found = models if tag is None and len(models) == 1 else _tagged(models, tag or DEFAULT_TAG)
    if len(found) != 1:
        problem = f"{len(found) or 'no'} GGUF file{'s' * bool(found)} for {tag or DEFAULT_TAG}"
        raise SetupError(
            f"{place} has {problem}. Choose with `{place}:TYPE` or `{place}:FILE` among "
            f"{', '.join((found or models)[:40])}."
        )
    parts = part_names(found[0])
    if missing := [name for name in parts if name not in names]:
        raise SetupError(f"{place} lacks {missing[0]}, a part of the model.")
    return parts


def _tagged(models: list[str], tag: str) -> list[str]:
    if tag.endswith(".gguf"):
        first = part_names(tag)[0]
        return [name for name in models if first in (name, name.rpartition("/")[2])]

    def followed_by(rest: str) -> list[str]:
        pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}{rest}$", re.IGNORECASE)
        return [name for name in models if pattern.search(name)]

    found = followed_by(_ENDING) or followed_by("[-.][^/]*")
    # Unsloth offers UD-Q4_K_M beside Q4_K_M, and Qwen some models both whole and split.
    found = [name for name in found if f"ud-{tag.lower()}" not in name.lower()] or found
    if len({re.sub(_ENDING, "", name) for name in found}) == 1:
        return [min(found, key=len)]
    return found
