"""What the operator sees on stderr, and callers do not: the log, and a spinner while loading."""

import contextvars
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def configure_logging(level: int) -> None:
    logger = logging.getLogger("tokenmill")
    logger.handlers = [_ServerHandler()]
    logger.propagate = False
    logger.setLevel(level)


class _ServerHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            label = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
            # Cog gives the caller whatever is written in a prediction's context.
            contextvars.Context().run(sys.stderr.write, f"{label}{self.format(record)}\n")
        except Exception:
            self.handleError(record)


@contextmanager
def loading(model: object) -> Iterator[None]:
    """Shows a spinner on a terminal, and writes nothing to a file or a pipe."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        bar.add_task(f"Loading {model}")
        yield
