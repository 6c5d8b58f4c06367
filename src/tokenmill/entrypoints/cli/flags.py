"""Every setting as a flag, made from its definition."""

import inspect
import json
import os
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ByteSize
from typer.core import TyperCommand

from tokenmill.runtime.settings import PREFIX, SERVER_SETTINGS, Settings
from tokenmill.runtime.vllm_names import RENAMED, advice_for

_LISTS = {"api_key": json.dumps, "cors_origins": ",".join, "extra_models": ",".join}
_SECTIONS = {
    "served_model_name": "Model and hardware",
    "context_length": "Memory and speed",
    "base_model": "LoRA adapters",
    "max_image_bytes": "Images",
    "openai_port": "Server",
}
"""The help's headings, by the first setting under each."""
_VALUE_NAMES = {
    **dict.fromkeys(("tokens", "length", "threads", "parallel", "loras", "rank"), "N"),
    "template": "FILE",
    "proxy": "URL",
}
"""By a flag's last word, where that does not itself name the value."""


class SettingsCommand(TyperCommand):
    """Its help has the settings under headings, and it knows vLLM's flags for what they are."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {flag for each in self.params for flag in (*each.opts, *each.secondary_opts)}
        flags = [arg.partition("=")[0] for arg in args if arg.startswith("-")]
        names = [flag.lstrip("-").replace("-", "_") for flag in flags if flag not in own]
        advice = [advice_for(name.removeprefix("no_"), _as_flag) for name in names]
        if "model" in names:
            advice.append("The model is the first argument, with no --model before it.")
        if any(advice):
            ctx.fail("\n".join(filter(None, advice)))
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for param in self.get_params(ctx):
            heading = getattr(param, "rich_help_panel", None) or "Options"
            sections[heading].append(param.get_help_record(ctx))
        for heading in sorted(sections, key=lambda each: each != "Options"):
            with formatter.section(heading):
                formatter.write_dl(sections[heading], col_max=26)


def with_settings(command: Callable[..., None], is_server: bool = False) -> Callable[..., None]:
    """A flag sets its variable, so it reaches `read_settings` here and in any child process."""
    signature = inspect.signature(command)
    left_out = {"model", *signature.parameters, *(() if is_server else SERVER_SETTINGS)}
    flags, section = [], ""
    for name in Settings.model_fields:
        section = _SECTIONS.get(name, section)
        if name not in left_out:
            flags.append(_flag(name, section))

    @wraps(command)
    def run(**options: Any) -> None:
        for name in (flag.name for flag in flags):
            if (value := options.pop(name)) not in (None, []):
                os.environ[PREFIX + name.upper()] = _LISTS.get(name, str)(value)
        command(**options)

    parameters = [*signature.parameters.values(), *flags]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _flag(name: str, section: str) -> inspect.Parameter:
    """Its value stays text, so that a flag and a variable are read by the same rules."""
    field = Settings.model_fields[name]
    kind: Any = list[str] if name in _LISTS else bool if field.annotation is bool else str
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [word for each in kinds if get_origin(each) is Literal for word in get_args(each)]
    last_word = name.rpartition("_")[2]
    option = typer.Option(
        help=_help(name),
        metavar=""
        if kind is bool
        else "|".join(choices) or _VALUE_NAMES.get(last_word, last_word.upper()),
        show_default=False,
        rich_help_panel=section,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def _help(name: str) -> str:
    field = Settings.model_fields[name]
    sentences, default = [field.description or ""], field.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, ByteSize):
        default = default.human_readable()
    # Under `serve`, each further port's address is that of --host.
    if default not in (None, ()) and not name.endswith("_host"):
        sentences.append(f"Default: {default}.")
    if theirs := next((each for each, ours in RENAMED.items() if ours == name), None):
        sentences.append(f"For vLLM's {_as_flag(theirs)}.")
    return " ".join(sentences)


def _as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
