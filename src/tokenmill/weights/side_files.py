"""The text files beside a model's weights, however they were saved, and the errors of any file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenmill.errors import SetupError

DOWNLOAD_AGAIN = "Download the model again, for example with `tokenmill download`."
GENERATION_CONFIG = "generation_config.json"
_MEND = "Mend it, or download the model again."
_TEXT_FILES = ("*.json", "*.txt", "*.jinja")


def read_text(path: Path) -> str:
    """Reads UTF-8, 16 or 32, and gives the text with no byte-order mark and plain line ends."""
    try:
        return path.read_text(_encoding_of(path))
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeError as error:
        raise SetupError(f"{path} is not in UTF-8 ({error}). Save it as UTF-8.") from error


def unreadable(path: object, error: OSError) -> SetupError:
    return SetupError(f"{path} cannot be read ({error.strerror}). Check its permissions.")


def damaged(path: Path, how: str) -> SetupError:
    return SetupError(f"{path} is damaged: {how}. {DOWNLOAD_AGAIN}")


def truncated(path: Path, size: int, needed: int) -> SetupError:
    return SetupError(
        f"{path} is truncated, or its header is wrong: it has {size:,} bytes and declares at "
        f"least {needed:,}. {DOWNLOAD_AGAIN}"
    )


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := _parse(path), dict):
        raise SetupError(f"{path} is damaged: it holds no JSON object. {_MEND}")
    return content


def read_json_list(path: Path) -> list[dict[str, Any]]:
    content = _parse(path)
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        raise SetupError(f"{path} is damaged: it holds no list of JSON objects. {_MEND}")
    return content


def _parse(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is damaged: it is not valid JSON ({error}). {_MEND}") from error


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it, for libraries that fail on a byte-order mark."""
    texts = (path for kind in _TEXT_FILES for path in folder.glob(kind) if os.access(path, os.R_OK))
    marked = [path for path in texts if path.is_file() and _encoding_of(path) != "utf-8"]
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


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
