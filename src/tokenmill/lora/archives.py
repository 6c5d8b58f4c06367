"""Takes an adapter's two files out of an archive. No name in it is ever used as a path."""

import gzip
import io
import math
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from tokenmill.lora.config import CONFIG, WEIGHTS, LoraError, quoted

Copy = Callable[[IO[bytes] | gzip.GzipFile, str], Path]
"""Writes a stream to a file of the given name, within the download's limits."""

_MAX_MEMBERS = 10_000
_MAX_LISTING_BYTES = 8 * 2**20
_MAX_TAR_HEADER_BYTES = 8192
"""Some versions of Python take quadratic time over a PAX header, and hold the GIL."""
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""Python unpacks the others without a limit on memory."""
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error)
_UNREADABLE = (EOFError, ValueError, RuntimeError, OverflowError)


class _MeteredFile(io.FileIO):
    """Limits what is read to list an archive. Python would make an object of every entry."""

    def __init__(self, path: Path, largest_read: int) -> None:
        super().__init__(path)
        self._left: float = _MAX_LISTING_BYTES
        self._largest_read: float = largest_read

    def read(self, size: int | None = -1, /) -> bytes:
        size = -1 if size is None else size
        self._left -= max(size, 0)
        if self._left < 0 or size > self._largest_read:
            raise LoraError("is an archive whose list of files is too long.")
        return super().read(size)

    def lift_limits(self) -> None:
        self._left = self._largest_read = math.inf


def unpack(archive: Path, copy: Copy) -> None:
    with archive.open("rb") as file:
        magic = file.read(2)
    try:
        if magic == b"PK":
            return _unpack_zip(archive, copy)
        if magic == b"\x1f\x8b":
            # All of it first, so that what is skipped counts towards the limit too.
            with gzip.open(archive) as stream:
                archive = copy(stream, "archive.tar")
        return _unpack_tar(archive, copy)
    except (*_DAMAGE, *_UNREADABLE):
        raise LoraError(
            "is not a whole .zip, .tar or .tar.gz archive. Give the URL of one, of "
            f"{WEIGHTS}, or of its folder with a final slash."
        ) from None


def _unpack_zip(path: Path, copy: Copy) -> None:
    with _MeteredFile(path, _MAX_LISTING_BYTES) as file, zipfile.ZipFile(file) as archive:
        file.lift_limits()
        for name, member in _wanted(archive.namelist()).items():
            if archive.getinfo(member).compress_type not in _BOUNDED_METHODS:
                raise LoraError("is a .zip file that is not compressed with deflate.")
            with archive.open(member) as stream:
                copy(stream, name)


def _unpack_tar(path: Path, copy: Copy) -> None:
    with (
        _MeteredFile(path, _MAX_TAR_HEADER_BYTES) as file,
        tarfile.TarFile(fileobj=file) as archive,
    ):
        members = {each.name: each for each in islice(archive, _MAX_MEMBERS + 1)}
        file.lift_limits()
        for name, member in _wanted(members).items():
            if not (members[member].isfile() and (stream := archive.extractfile(members[member]))):
                raise LoraError(f"has a link in place of {name}. Put the file itself in it.")
            copy(stream, name)


def _wanted(names: Iterable[str]) -> dict[str, str]:
    """The member for each file. The outermost adapter wins, over a trainer's checkpoints."""
    members = {PurePosixPath(name.replace("\\", "/")): name for name in names}
    if len(members) > _MAX_MEMBERS:
        raise LoraError(f"is an archive of more than {_MAX_MEMBERS} files.")
    if outside := [path for path in members if path.is_absolute() or ".." in path.parts]:
        raise LoraError(f"holds {quoted(outside[0])}, which is outside the archive's folder.")
    folders = sorted((p.parent for p in members if p.name == CONFIG), key=lambda p: len(p.parts))
    if folders[1:] and len(folders[0].parts) == len(folders[1].parts):
        raise LoraError("is an archive of several adapters. Put one in each.")
    paths = [folder / name for folder in folders[:1] for name in (CONFIG, WEIGHTS)]
    return {path.name: members[path] for path in paths if path in members}
