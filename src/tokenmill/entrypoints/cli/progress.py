"""Shows a person at a terminal that a slow step is under way."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading(model: object) -> Iterator[None]:
    """Leaves nothing behind, and writes nothing to a file or a pipe."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        bar.add_task(f"Loading {model}")
        yield
