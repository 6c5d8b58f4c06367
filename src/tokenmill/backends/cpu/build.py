"""Finds the kernels in an image or in a cache that only its user can write to, or compiles them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenmill.backends.cpu.paths import KernelPath
from tokenmill.backends.machine import file_in_memory
from tokenmill.errors import SetupError

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("kernels")
PREBUILT = Path(__file__).with_name("prebuilt")
"""Inside the package, so whoever can write a library here could change the source too."""
FLAGS = [
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
]
_COMPILE_SECONDS = 600


def load_library(path: KernelPath) -> ctypes.CDLL:
    if file := _find(PREBUILT, _stem(path)):
        return _open(file)
    compiler = _find_compiler()
    status = Path(compiler[0]).stat()
    stem = _stem(path, compiler, status.st_size, int(status.st_mtime))
    try:
        folder = _private_cache()
        return _open(_find(folder, stem) or _build(folder, stem, compiler, path))
    except (OSError, RuntimeError) as error:
        logger.warning("The kernel cache is not usable, so each start compiles: %s", error)
    try:
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
            return _open(_build(Path(scratch), stem, compiler, path))
    except OSError as error:
        raise SetupError(
            f"The C kernels could not be built and loaded: {error}. "
            "Point XDG_CACHE_HOME at a writable folder."
        ) from error


def prebuild(path: KernelPath) -> None:
    PREBUILT.mkdir(exist_ok=True)
    _build(PREBUILT, _stem(path), _find_compiler(), path)


def _find_compiler() -> list[str]:
    """Only CC is read. CFLAGS is not: Cog's image build sets it to flags that give no library."""
    named = shlex.split(os.environ.get("CC", ""))
    for program, *arguments in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(program):
            return [found, *arguments]
    raise SetupError(
        f"No C compiler was found{f' as CC={named[0]}' if named else ''}. "
        "Install one (on Debian, build-essential), or set CC."
    )


def _stem(path: KernelPath, *compiler_facts: object) -> str:
    facts = [FLAGS, path.compiler_flags, platform.machine(), *compiler_facts]
    sources = [file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))]
    key = _digest(b"\0".join([repr(facts).encode(), *sources]))
    return f"{path.name}-{key}"


def _private_cache() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenmill"
    for folder in (root, root / "kernels"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"other users can write to {folder}")
    return root / "kernels"


def _find(folder: Path, stem: str) -> Path | None:
    """A file's name ends in its own digest, since loading a damaged library can crash."""
    files = filter(Path.is_file, folder.glob(f"{stem}-*.so"))
    return next((file for file in files if file.stem.endswith(_digest(file.read_bytes()))), None)


def _build(folder: Path, stem: str, compiler: list[str], path: KernelPath) -> Path:
    logger.info("Compiling the C kernels for %s.", path.name)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        built = _compile([*compiler, *FLAGS, *path.compiler_flags], Path(work))
        # A rename is atomic, so processes that start together need no lock.
        return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")


def _open(file: Path) -> ctypes.CDLL:
    if not os.statvfs(file).f_flag & os.ST_NOEXEC:
        return ctypes.CDLL(str(file))
    # A hardened container can write only to mounts that cannot be mapped as code. The copy in
    # memory stays open, because the loader would take a reused path for the same library.
    copy = file_in_memory(file.name)
    copy.write_bytes(file.read_bytes())
    return ctypes.CDLL(str(copy))


def _compile(command: list[str], folder: Path) -> Path:
    def compile_file(source: Path) -> Path:
        result = folder / f"{source.stem}.o"
        _run([*command, "-c", source, "-o", result])
        return result

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(compile_file, sorted(SOURCES.glob("*.c"))))
    library = folder / "kernels.so"
    _run([*command, "-shared", *objects, "-lm", "-o", library])
    return library


def _run(command: list[str | Path]) -> None:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMPILE_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise SetupError(f"{command[0]} did not finish in {_COMPILE_SECONDS} seconds.") from error
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), " ".join(lines[-1:]))
        raise SetupError(
            f"{command[0]} could not compile the C kernels ({cause or 'it gave no reason'}). "
            "Set CC to GCC 10 or later, or to Clang."
        )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
