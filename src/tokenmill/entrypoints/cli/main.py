"""The `tokenmill` command. Each subcommand imports what it needs, so that all start quickly."""

import logging
import sys
from typing import Annotated

import typer

from tokenmill.entrypoints.cli.batch import batch
from tokenmill.entrypoints.cli.chat import chat
from tokenmill.entrypoints.cli.check import check
from tokenmill.entrypoints.cli.download import download
from tokenmill.entrypoints.cli.flags import with_settings
from tokenmill.entrypoints.cli.inspect import inspect
from tokenmill.entrypoints.cli.predict import PredictCommand, predict
from tokenmill.entrypoints.cli.serve import serve
from tokenmill.errors import RequestError, SetupError
from tokenmill.runtime.logs import configure_logging

app = typer.Typer(
    help="Run and serve language models. Each setting is a flag, or a TOKENMILL_* variable.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(cls=PredictCommand)(with_settings(predict))
for command in (chat, serve, batch, download, inspect, check):
    app.command()(with_settings(command, is_server=command is serve))


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"tokenmill {version('tokenmill')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    configure_logging(logging.WARNING)
    # A model writes in any script, whatever the locale can encode.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except (RequestError, SetupError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
