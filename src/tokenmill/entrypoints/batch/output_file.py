"""A batch's output, which is also the only record of how far the job has come."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tokenmill.entrypoints.batch.formats import Answer, is_cut_off_answer, read_answer
from tokenmill.entrypoints.batch.input_file import InputFile
from tokenmill.entrypoints.batch.provenance import MadeBy, Provenance
from tokenmill.errors import SetupError


class OutputFile:
    """Holds the answers to the input's first `num_lines` lines. Raises `SetupError`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.num_lines = 0
        self.num_errors = 0
        self._makers: dict[str, MadeBy] = {}
        """Each distinct `made_by` of the lines that were there."""
        self._cut_off_at: int | None = None
        self._provenance: Provenance | None = None

    def resume(self, source: InputFile) -> None:
        """Changes nothing. A last line that was cut off is dropped by the next write."""
        lines = iter(source)
        self._file.seek(0)
        for content in self._file:
            if (line := next(lines, None)) is None:
                raise self._not_ours(f"it has more lines than {source.path.name}")
            if not content.endswith(b"\n") and is_cut_off_answer(content, line):
                self._cut_off_at = self._file.tell() - len(content)
            elif content.endswith(b"\n") and (answer := read_answer(content, line)):
                is_error, made_by = answer
                self._count(is_error)
                if made_by:
                    self._makers[repr(made_by)] = made_by
            else:
                raise self._not_ours(
                    f"its line {self.num_lines + 1} is not the answer to "
                    f"line {line.number} of {source.path.name} as that is now"
                )

    def go_on_with(self, provenance: Provenance) -> None:
        """Refuses unless the same made the lines so far. New lines record it."""
        for made_by in self._makers.values():
            if difference := provenance.difference(made_by):
                raise SetupError(
                    f"The output {self._path} was made with {difference}. Use the same, "
                    "name another output, or delete this one to start again."
                )
        self._provenance = provenance

    def write(self, answer: Answer) -> None:
        text = answer.text
        if self._provenance:
            made_by = json.dumps(self._provenance.of_line(answer.lora))
            text = text.removesuffix("}\n") + f', "made_by": {made_by}}}\n'
        with _naming_faults(self._path):
            if self._cut_off_at is not None:
                self._file.truncate(self._cut_off_at)
                self._cut_off_at = None
            self._file.write(text.encode())
            self._file.flush()
        self._count(answer.is_error)

    def _count(self, is_error: bool) -> None:
        self.num_lines += 1
        self.num_errors += is_error

    def _not_ours(self, reason: str) -> SetupError:
        return SetupError(
            f"The output {self._path} belongs to another input: {reason}. "
            "Name another output, or delete this one to start again."
        )


@contextmanager
def open_output(path: Path, source: InputFile) -> Iterator[OutputFile]:
    with _naming_faults(path):
        if path.exists() and path.samefile(source.path):
            raise SetupError(f"{path} is both the input and the output. Name another output.")
        if path.exists() and not path.is_file():
            raise SetupError(f"The output {path} should be a file, not a folder or a pipe.")
        file = path.open("a+b")
    try:
        output = OutputFile(path, file)
        with _naming_faults(path):
            # The system lets go of this lock however the process ends.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            output.resume(source)
        yield output
    finally:
        with _naming_faults(path), file:
            os.fsync(file.fileno())


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise SetupError(
            f"Another run is writing to {path}. Wait for it to end, or name another output."
        ) from None
    except OSError as error:
        raise SetupError(f"The output {path} cannot be written: {error.strerror}.") from None
