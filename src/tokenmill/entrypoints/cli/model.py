"""The model that a command runs on."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.runtime.settings import Settings

if TYPE_CHECKING:
    from tokenmill.runtime.service import Service

_HELP = "A Hugging Face model id, a folder or a GGUF file. Wins over TOKENMILL_MODEL."

ModelArgument = Annotated[str | None, typer.Argument(help=_HELP, show_default=False)]
ModelOption = Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_HELP)]


@contextmanager
def loaded(settings: Settings, **options: Any) -> Iterator["Service"]:
    from tokenmill.hub.locate import find_model
    from tokenmill.hub.names import served_name
    from tokenmill.runtime.service import Service

    folder = find_model(settings.model)
    with loading(served_name(folder)):
        service = Service(folder, settings, **options)
    with closing(service):
        yield service


@contextmanager
def loading(model: object) -> Iterator[None]:
    """Shows a spinner on a terminal, and writes nothing to a file or a pipe."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        bar.add_task(f"Loading {model}")
        yield
