"""The operator's folder of adapters. It is read anew for each request, so it may change."""

import os
from contextlib import suppress
from pathlib import Path

from tokenmill.lora.config import CONFIG, WEIGHTS
from tokenmill.tokenizer.pretrained import TEMPLATE_FILES
from tokenmill.weights.side_files import GENERATION_CONFIG


def installed_names(directory: Path) -> list[str]:
    with suppress(OSError):
        names = (each.name for each in directory.iterdir())
        return sorted(name for name in names if is_installed(directory, name))
    return []


def is_installed(directory: Path, name: str) -> bool:
    folder = subfolder(directory, name)
    return folder is not None and os.path.isfile(folder / CONFIG)  # noqa: PTH113


def subfolder(directory: Path, name: str) -> Path | None:
    """A hidden folder does not count, so that an adapter can be copied there and then renamed."""
    is_plain = name.isprintable() and name[:1] not in ("", ".") and "/" not in name
    # Unlike pathlib, os.path raises nothing for a name that is too long.
    return directory / name if is_plain and os.path.isdir(directory / name) else None  # noqa: PTH112


def version_of(folder: Path) -> bytes:
    """Changes when a file does, even by a copy that keeps its size and date."""
    stamps = []
    for name in (CONFIG, WEIGHTS, GENERATION_CONFIG, "tokenizer.json", *TEMPLATE_FILES):
        with suppress(OSError):
            stat = (folder / name).stat()
            stamps.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return repr(stamps).encode()
