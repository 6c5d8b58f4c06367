"""The model that a command runs on."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.entrypoints.cli.progress import loading
from tokenmill.runtime.settings import read_settings

if TYPE_CHECKING:
    from tokenmill.runtime.service import Service

_HELP = "A Hugging Face model id, a folder or a GGUF file. Wins over TOKENMILL_MODEL."

ModelArgument = Annotated[str | None, typer.Argument(help=_HELP, show_default=False)]
ModelOption = Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_HELP)]


@contextmanager
def loaded(model: str | None) -> Iterator["Service"]:
    from tokenmill.hub.locate import find_model
    from tokenmill.hub.names import served_name
    from tokenmill.runtime.service import Service

    settings = read_settings(model=model)
    folder = find_model(settings.model)
    with loading(served_name(folder)):
        service = Service(folder, settings)
    with closing(service):
        yield service
