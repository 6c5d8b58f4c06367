"""The `tokenmill` command. Each subcommand imports what it needs, so that all start quickly."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.entrypoints.cli.flags import SettingsCommand, with_settings
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.errors import RequestError, SetupError
from tokenmill.runtime.logs import configure_logging
from tokenmill.runtime.settings import read_settings, refuse_vllm_variables

_HELP = "A Hugging Face model id, a folder or a GGUF file. Wins over TOKENMILL_MODEL."

ModelArgument = Annotated[str | None, typer.Argument(help=_HELP, show_default=False)]
ModelOption = Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_HELP)]


class PredictCommand(SettingsCommand):
    """Its help lists the inputs."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        rows = []
        for name, schema in read_signature().inputs.items():
            default = schema["default"]
            shown = "" if default in (None, "") else f" Default: {json.dumps(default)}."
            rows.append((name, schema["description"] + shown))
        with formatter.section("Inputs"):
            formatter.write_dl(rows)


def predict(
    flags: Annotated[
        list[str] | None,
        typer.Option("-i", "--input", metavar="NAME=VALUE", help="An input. @path reads a file."),
    ] = None,
    as_json: Annotated[
        str | None,
        typer.Option(
            "--json",
            metavar="OBJECT",
            help="All inputs as JSON, @path, or @- for stdin. Prints the prediction as JSON.",
        ),
    ] = None,
    model: ModelOption = None,
) -> None:
    """Run one prediction, and stream its output."""
    from tokenmill.entrypoints.cli import predict

    predict.run(model, flags or [], as_json)


def chat(
    model: ModelArgument = None,
    flags: Annotated[
        list[str] | None,
        typer.Option("-i", "--input", metavar="NAME=VALUE", help="An input for every turn."),
    ] = None,
) -> None:
    """Talk with a model in the terminal."""
    from tokenmill.entrypoints.cli import chat

    chat.run(model, flags or [])


def serve(
    model: ModelArgument = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="N", help="The port of every API.")
    ] = 5000,
) -> None:
    """Serve OpenAI's, Anthropic's and Cog's APIs on one port.

    Tool calls, thinking, structured output and the prefix cache need no flag. Each flag under the
    later headings is also a variable, such as TOKENMILL_CONTEXT_LENGTH.
    """
    from tokenmill.entrypoints.cog import launcher

    refuse_vllm_variables()
    launcher.serve(read_settings(model=model), host, port)


def batch(
    input_path: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="A request on each line.")],
    output_path: Annotated[
        Path, typer.Argument(metavar="OUT.jsonl", help="Lines that it has are not run again.")
    ],
    model: ModelOption = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column to carry to the output. May be repeated."),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Run this many copies of the model, on Ray.")
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(
            help="The Ray cluster to use. Wins over RAY_ADDRESS. "
            "Without either, --replicas starts one on this machine."
        ),
    ] = None,
) -> None:
    """Answer a file of requests. After an interruption, run it again to do what is missing."""
    from tokenmill.entrypoints.cli import batch

    batch.batch(input_path, output_path, model, replicas, ray_address, keep or ())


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
    extra_models: Annotated[
        str,
        typer.Option(
            envvar="TOKENMILL_EXTRA_MODELS",
            help="Embedders and rerankers to serve beside it, comma-separated.",
        ),
    ] = "",
) -> None:
    """Fill weights/ with a model. Run it again to resume."""
    from tokenmill.hub.download import download
    from tokenmill.hub.locate import WEIGHTS, folder_or_hub_id
    from tokenmill.runtime.model_files import check_adapter, named_draft

    named = named_draft(os.environ.get("TOKENMILL_DRAFT_MODEL"))
    if not draft_model and named:
        is_hub_id = isinstance(folder_or_hub_id(named, "TOKENMILL_DRAFT_MODEL"), str)
        draft_model = named if is_hub_id else None
    listed = [name for name in map(str.strip, extra_models.split(",")) if name not in ("", "none")]
    extras = [name for name in listed if isinstance(folder_or_hub_id(name, "--extra-models"), str)]
    download(model, revision, WEIGHTS, base_model, draft_model, check_adapter, extras)
    print(f"{model} is in {WEIGHTS.absolute()}.")
    if draft_model:
        print(f"It will be served with {draft_model} as its draft model.")
    if extras:
        print(f"It will be served beside {', '.join(extras)}.")


def inspect(
    model: ModelArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how a model would be served and what it needs, without fetching its weights."""
    from tokenmill.entrypoints.cli import inspect

    inspect.run(model, as_json)


def check(model: ModelArgument = None) -> None:
    """Test this machine: back end, kernels, limits and speed."""
    from tokenmill.entrypoints.cli import check

    check.run(model)


app = typer.Typer(
    help="Run and serve language models. Each setting is a flag, or a TOKENMILL_* variable.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
app.command(cls=PredictCommand)(with_settings(predict))
for command in (chat, serve, batch, download, inspect, check):
    app.command(cls=SettingsCommand)(with_settings(command, is_server=command is serve))


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"tokenmill {metadata.version('tokenmill')}")
        raise typer.Exit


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
