"""`tokenmill serve`."""

from typing import Annotated

import typer

from tokenmill.entrypoints.cli.model import ModelArgument
from tokenmill.entrypoints.cli.progress import loading


def serve(
    model: ModelArgument = None,
    host: Annotated[str, typer.Option(help="Cog's API has no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Of Cog's API.")] = 5000,
    openai_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Also serve the OpenAI API, on this port.")
    ] = None,
) -> None:
    """Run Cog's HTTP server, without Docker."""
    from tokenmill.entrypoints.cog import launcher
    from tokenmill.runtime.settings import read_settings

    launcher.serve(read_settings(model=model, openai_port=openai_port), host, port, loading)
