"""Compiles what a container would at its start. `make push` runs it in the image's environment."""

import compileall
import logging
import os
import sys
from pathlib import Path
from py_compile import PycInvalidationMode

from tokenmill.backends.cpu import build
from tokenmill.backends.cpu.paths import PATHS
from tokenmill.runtime.logs import configure_logging


def prebuild(config: Path) -> None:
    for path in PATHS:
        # Cog builds for x86-64 alone, and nothing in service there lacks AVX2.
        if "avx2" in path.features:
            build.prebuild(path)
    # By hash, so that the bytecode holds whatever times Docker gives the files.
    mode = PycInvalidationMode.CHECKED_HASH
    compileall.compile_dir("src", force=True, quiet=1, invalidation_mode=mode)


def _hand_back(folder: Path) -> None:
    """The container runs as root, and whoever ran `make push` must be able to delete its files."""
    owner = Path.cwd().stat()
    for path in (folder, *folder.rglob("*")):
        os.chown(path, owner.st_uid, owner.st_gid)


if __name__ == "__main__":
    configure_logging(logging.INFO)
    try:
        prebuild(Path(sys.argv[1]))
    finally:
        _hand_back(Path("src"))
