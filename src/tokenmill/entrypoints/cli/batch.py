"""`tokenmill batch`."""

import os
import signal
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tokenmill.entrypoints.batch.formats import Answer
from tokenmill.entrypoints.batch.input_file import InputFile
from tokenmill.entrypoints.batch.output_file import OutputFile, open_output
from tokenmill.entrypoints.batch.provenance import Provenance
from tokenmill.entrypoints.batch.runner import answer_lines
from tokenmill.entrypoints.cli.model import loaded
from tokenmill.entrypoints.ray import require_ray
from tokenmill.errors import SetupError
from tokenmill.runtime.settings import Settings, read_settings

_LOG_SECONDS = 30.0
_GO_ON = "Run the same command again to go on."


def batch(
    input_path: Path,
    output_path: Path,
    model: str | None = None,
    replicas: int | None = None,
    ray_address: str | None = None,
    keep: Iterable[str] = (),
) -> None:
    source = InputFile.scan(input_path, tuple(sorted(set(keep))))
    with open_output(output_path, source) as output:
        settings, num_kept = read_settings(model=model), output.num_lines
        is_elsewhere = False
        if replicas or ray_address:
            require_ray()
            from tokenmill.entrypoints.ray.data import answer_on_ray

            address = ray_address or os.environ.get("RAY_ADDRESS") or None
            is_elsewhere = (
                address not in (None, "local") and not Path(settings.model or ".").exists()
            )
            answers = answer_on_ray(source, num_kept, settings, replicas or 1, address)
        else:
            answers = _in_process(source, num_kept, settings)
        output.go_on_with(Provenance(settings, is_elsewhere))
        if num_kept:
            _say(f"{output_path} has {num_kept} of the answers already.")
        try:
            with closing(answers):
                if num_kept < source.num_lines:
                    _write(answers, source, output)
            source.check_unchanged()
        except KeyboardInterrupt:
            _say(f"Interrupted. {_status(source, output)} {_GO_ON}")
            raise typer.Exit(130) from None
        except SetupError as error:
            if not output.num_lines:
                raise
            raise SetupError(f"{error}\n{_status(source, output)} {_GO_ON}") from None
    _say(_status(source, output))


def _in_process(source: InputFile, start: int, settings: Settings) -> Generator[Answer, None, None]:
    # The window bounds the queue, and a line with many prompts must not find it full.
    with loaded(settings, max_queue=sys.maxsize) as service:
        yield from answer_lines(service, islice(source, start, None))


def _write(answers: Generator[Answer, None, None], source: InputFile, output: OutputFile) -> None:
    """A terminal gets a bar, and a log gets a line now and then."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    is_log, console = not sys.stderr.isatty(), Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=is_log)
    task = bar.add_task("Answering", total=source.num_lines, completed=output.num_lines)
    logged_at = time.monotonic()
    with bar:
        for answer in answers:
            with _interrupts_put_off():
                output.write(answer)
            bar.advance(task)
            if is_log and time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                _say(_status(source, output))


@contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """Otherwise a line could be written and not counted."""
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        signal.raise_signal(signal.SIGINT)


def _status(source: InputFile, output: OutputFile) -> str:
    return (
        f"{output.num_lines} of {source.num_lines} lines are done, "
        f"{output.num_errors} with an error."
    )


def _say(sentence: str) -> None:
    print(sentence, file=sys.stderr)
