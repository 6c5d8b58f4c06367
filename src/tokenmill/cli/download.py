"""`tokenmill download`."""

from typing import Annotated

import typer


def download(
    model: Annotated[str, typer.Argument(help="A Hugging Face model id.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
) -> None:
    """Fill weights/ with a model. Run it again to resume."""
    from tokenmill.hub.download import download
    from tokenmill.hub.locate import WEIGHTS

    download(model, revision, WEIGHTS)
    print(f"{model} is in {WEIGHTS.absolute()}.")
