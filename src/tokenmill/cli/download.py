"""`tokenmill download`."""

from typing import Annotated

import typer


def download(
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or org/repo:Q4_K_M.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    base_model: Annotated[
        str | None,
        typer.Option(help="For a LoRA adapter: another copy of the model that it adapts."),
    ] = None,
) -> None:
    """Fill weights/ with a model. Run it again to resume."""
    from tokenmill.hub.download import download
    from tokenmill.hub.locate import WEIGHTS

    download(model, revision, WEIGHTS, base_model)
    print(f"{model} is in {WEIGHTS.absolute()}.")
