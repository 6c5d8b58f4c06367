"""Every setting as a flag, made from its definition."""

import inspect
import json
import os
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from tokenmill.runtime.settings import PREFIX, SERVER_SETTINGS, Settings

_LISTS = {"api_key": json.dumps, "cors_origins": ",".join}


def with_settings(command: Callable[..., None], is_server: bool = False) -> Callable[..., None]:
    """A flag sets its variable, so it reaches `read_settings` here and in any child process."""
    signature = inspect.signature(command)
    left_out = {"model", *signature.parameters, *(() if is_server else SERVER_SETTINGS)}
    names = [name for name in Settings.model_fields if name not in left_out]

    @wraps(command)
    def run(**options: Any) -> None:
        for name in names:
            if (value := options.pop(name)) not in (None, []):
                os.environ[PREFIX + name.upper()] = _LISTS.get(name, str)(value)
        command(**options)

    parameters = [*signature.parameters.values(), *map(_flag, names)]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _flag(name: str) -> inspect.Parameter:
    """Its value stays text, so that a flag and a variable are read by the same rules."""
    field = Settings.model_fields[name]
    kind: Any = list[str] if name in _LISTS else bool if field.annotation is bool else str
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [word for each in kinds if get_origin(each) is Literal for word in get_args(each)]
    option = typer.Option(
        help=field.description,
        metavar="|".join(choices) or (None if kind is bool else "VALUE"),
        show_default=False,
        rich_help_panel="Settings",
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )
