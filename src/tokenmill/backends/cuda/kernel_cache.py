"""Triton's cache, with the kernels that an image holds behind it. Either may be read-only."""

import json
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from tempfile import TemporaryDirectory
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager
from triton.runtime.jit import JITCallable

from tokenmill.backends.cuda import kernels
from tokenmill.backends.machine import file_in_memory

PREBUILT = Path(__file__).with_name("prebuilt")

_spilled: dict[tuple[str, str], TemporaryDirectory[str]] = {}
"""By key and name, the folder of each file that the cache would not take."""


def use_portable_cache(only: Path | None = None) -> None:
    """Comes before any kernel is launched or compiled. With `only`, no other folder is used."""
    _PortableCache.prebuilt = only or PREBUILT
    is_placed = {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys()
    if only:
        triton.knobs.cache.dir = str(only.absolute())
    elif (caches := os.environ.get("XDG_CACHE_HOME")) and not is_placed:
        triton.knobs.cache.dir = str(Path(caches, "tokenmill", "triton").absolute())
    triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or _PortableCache
    # A kernel's key takes in the constants of only those helpers that were hashed before it, so
    # two processes agree on it only if they hash in the same order.
    for module in iter_modules(kernels.__path__, f"{kernels.__name__}."):
        for function in vars(import_module(module.name)).values():
            if isinstance(function, JITCallable):
                hash(function)


class _PortableCache(FileCacheManager):  # type: ignore[misc]
    prebuilt = PREBUILT

    def __init__(self, key: str, **purpose: bool) -> None:
        with suppress(OSError):  # Triton makes a key's folder before it looks into it.
            super().__init__(key, **purpose)

    def get_file(self, filename: str) -> str | None:
        spilled = _spilled.get((self.key, filename))
        folders = [spilled.name] if spilled else [self.cache_dir, self.prebuilt / self.key]
        paths = (str(Path(folder, filename)) for folder in folders)
        return next((path for path in paths if os.access(path, os.R_OK)), None)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Triton lists a kernel's files by their whole paths, which a move would break."""
        if not (listing := self.get_file(f"__grp__{filename}")):
            return None
        names = json.loads(Path(listing).read_text())["child_paths"]
        paths = {name: path for name in names if (path := self.get_file(name))}
        return paths if len(paths) == len(names) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        with suppress(OSError):
            return str(super().put(data, filename, binary))
        folder = TemporaryDirectory(prefix="tokenmill-triton-")
        path = Path(folder.name, filename)
        if path.suffix == ".so":
            # A hardened container cannot load code from its temporary folder, but can from memory.
            path.symlink_to(file_in_memory(filename))
        path.write_bytes(data if isinstance(data, bytes) else str(data).encode())
        return str(Path(_spilled.setdefault((self.key, filename), folder).name, filename))
