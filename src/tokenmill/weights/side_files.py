"""The text files beside a model's weights, as editors and shells on Windows save them."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenmill.errors import SetupError

_TEXT_FILES = ("*.json", "*.txt", "*.jinja")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with plain line ends."""
    try:
        return path.read_text(json.detect_encoding(_start(path)))
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}).") from error
    except UnicodeError as error:
        raise SetupError(f"{path} is not in UTF-8 ({error}). Save it as UTF-8.") from error


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it, for libraries that fail on a byte-order mark."""
    marked = [path for kind in _TEXT_FILES for path in folder.glob(kind) if _has_mark(path)]
    if not marked:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path in marked:
                Path(scratch, path.name).write_text(read_text(path), "utf-8")
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def _has_mark(path: Path) -> bool:
    try:
        return _start(path).startswith(_MARKS)
    except OSError:  # Whatever needs the file will say so.
        return False


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)
