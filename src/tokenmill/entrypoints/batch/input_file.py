"""The lines of a batch's input, however the file was saved."""

import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from itertools import zip_longest
from pathlib import Path
from typing import Self

from tokenmill.errors import SetupError

MAX_LINE_CHARACTERS = 64 * 2**20
OPENAI_FIELDS = frozenset({"custom_id", "method", "url", "body"})


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    """Lines count from 1, as in an editor."""
    text: str
    """A byte that is not UTF-8 is a lone surrogate here. Cut off just past the limit."""
    is_in_openai_file: bool = False
    """Gives the format of the error for a line that cannot be read."""
    kept: tuple[str, ...] = ()
    """The columns that are carried to the output. They are part of what the line asks for."""

    @property
    def hash(self) -> str:
        content = "\n".join([f"{self.number} {self.text}", *self.kept]).encode(
            errors="surrogatepass"
        )
        return blake2b(content, digest_size=8).hexdigest()


@dataclass(frozen=True, slots=True)
class InputFile:
    """Iterating reads the file again, and skips blank lines. Raises `SetupError`."""

    path: Path
    hashes: Sequence[int]
    """The hash of each line as it was at the scan."""
    is_openai: bool
    kept: tuple[str, ...] = ()

    @classmethod
    def scan(cls, path: Path, kept: tuple[str, ...] = ()) -> Self:
        if path.exists() and not path.is_file():
            raise SetupError(f"The input {path} should be a file, not a folder or a pipe.")
        hashes, first, is_openai = array("Q"), "", None
        for number, text in _read(path):
            hashes.append(int(Line(number, text, kept=kept).hash, 16))
            first = first or text
            if is_openai is None:
                with suppress(ValueError, RecursionError, AttributeError):
                    is_openai = bool(json.loads(text).keys() & OPENAI_FIELDS.difference(kept))
        if first == "[" or (first.startswith("[{") and is_openai is None):
            raise SetupError(
                f"The input {path} is a JSON array. Write one object on each line, "
                "as `jq -c '.[]'` does."
            )
        if "\0" in first and is_openai is None:
            raise _not_text(path)
        return cls(path.absolute(), hashes, bool(is_openai), kept)

    @property
    def num_lines(self) -> int:
        return len(self.hashes)

    def __iter__(self) -> Iterator[Line]:
        lines = (Line(number, text, self.is_openai, self.kept) for number, text in _read(self.path))
        for line, scanned in zip_longest(lines, self.hashes):
            if line is None or int(line.hash, 16) != scanned:
                raise SetupError(f"The input {self.path} has changed during the run.")
            yield line

    def check_unchanged(self) -> None:
        for _ in self:
            pass


def _read(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            parts = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, text in enumerate(parts, 1):
                if len(text.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                    next((rest for rest in parts if rest.endswith("\n")), None)
                    yield number, text
                # Files that were joined have a byte-order mark where each began.
                elif text := text.lstrip("\ufeff").strip():
                    yield number, text
    except OSError as error:
        raise SetupError(f"The input {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise _not_text(path) from None


def _not_text(path: Path) -> SetupError:
    return SetupError(f"The input {path} cannot be read as text. Save it as JSON Lines in UTF-8.")
