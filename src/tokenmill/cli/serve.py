"""`tokenmill serve`."""

from typing import Annotated

import typer


def serve(
    host: Annotated[str, typer.Option(help="Cog's API has no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Run Cog's HTTP server, without Docker."""
    from tokenmill.cog import launcher

    launcher.serve(host, port)
