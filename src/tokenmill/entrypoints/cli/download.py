"""`tokenmill download`."""

import os
from typing import Annotated

import typer


def download(
    model: Annotated[str, typer.Argument(help="As org/repo, or org/repo:Q4_K_M@main.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    base_model: Annotated[
        str | None,
        typer.Option(help="For a LoRA adapter: another copy of the model that it adapts."),
    ] = None,
    draft_model: Annotated[
        str | None,
        typer.Option(help="A smaller model, for speculation. Wins over TOKENMILL_DRAFT_MODEL."),
    ] = None,
) -> None:
    """Fill weights/ with a model. Run it again to resume."""
    from tokenmill.hub.download import download
    from tokenmill.hub.locate import WEIGHTS, folder_or_hub_id
    from tokenmill.runtime.model_files import NO_DRAFT, check_adapter

    named = os.environ.get("TOKENMILL_DRAFT_MODEL")
    if not draft_model and named and named != NO_DRAFT:
        is_hub_id = isinstance(folder_or_hub_id(named, "TOKENMILL_DRAFT_MODEL"), str)
        draft_model = named if is_hub_id else None
    download(model, revision, WEIGHTS, base_model, draft_model, check_adapter)
    print(f"{model} is in {WEIGHTS.absolute()}.")
    if draft_model:
        print(f"It will be served with {draft_model} as its draft model.")
