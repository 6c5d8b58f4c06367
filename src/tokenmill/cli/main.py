"""The `tokenmill` command. Each subcommand imports what it needs, so that all start quickly."""

import logging
import sys

import typer

from tokenmill.cli.check import check
from tokenmill.cli.download import download
from tokenmill.cli.predict import predict
from tokenmill.cli.serve import serve
from tokenmill.errors import RequestError, SetupError
from tokenmill.runtime.logs import configure_logging

app = typer.Typer(
    help="Serve a language model with Cog. Settings are TOKENMILL_* environment variables.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (predict, serve, download, check):
    app.command()(command)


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
