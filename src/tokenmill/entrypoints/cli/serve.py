"""`tokenmill serve`."""

from typing import Annotated

import typer

from tokenmill.entrypoints.cli.model import ModelArgument, loading
from tokenmill.runtime.settings import read_settings


def serve(
    model: ModelArgument = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of every API.")] = 5000,
) -> None:
    """Serve OpenAI's API and Cog's on one port, without Docker."""
    from tokenmill.entrypoints.cog import launcher

    launcher.serve(read_settings(model=model), host, port, loading)
