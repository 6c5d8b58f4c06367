"""The `tokenmill` command. Each subcommand imports what it needs, so that all start quickly."""

import json
import logging
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.serving.logs import configure_logging

if TYPE_CHECKING:
    from tokenmill.serving.prediction import Prediction

# Metrics that are the answer itself, which a caller would otherwise not see.
_RESULT_METRICS = ("tool_calls", "logprobs", "prompt_logprobs")

app = typer.Typer(
    help="Serve a language model with Cog. Settings are TOKENMILL_* environment variables.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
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
) -> None:
    """Run one prediction, and stream its output."""
    from tokenmill.serving import arguments
    from tokenmill.serving.schema import read_signature

    schemas = read_signature().inputs
    if as_json is None:
        inputs = arguments.inputs_from_flags(flags or [], schemas)
    elif flags:
        raise RequestError(Code.INVALID_ARGUMENT, "Give the inputs by -i or by --json, not both.")
    else:
        inputs = arguments.inputs_from_json(as_json, schemas)

    from tokenmill.serving.locate import find_model
    from tokenmill.serving.prediction import Prediction
    from tokenmill.serving.service import Service
    from tokenmill.serving.settings import read_settings

    settings = read_settings()
    with closing(Service(find_model(settings.model), settings)) as service:
        show = _show_stream if as_json is None else _show_json
        show(Prediction(service), inputs)


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="Cog's API has no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Run Cog's HTTP server, without Docker."""
    from tokenmill.serving import server

    server.serve(host, port)


@app.command()
def download(
    model: Annotated[str, typer.Argument(help="A Hugging Face model id.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
) -> None:
    """Fill weights/ with a model. Run it again to resume."""
    from tokenmill.serving.download import download
    from tokenmill.serving.locate import WEIGHTS

    download(model, revision, WEIGHTS)
    print(f"{model} is in {WEIGHTS.absolute()}.")


@app.command()
def check() -> None:
    """Test this machine: back end, kernels, limits and speed."""
    from tokenmill.serving.check import check_machine
    from tokenmill.serving.settings import read_settings

    for line in check_machine(read_settings()):
        print(line, flush=True)


def _show_stream(prediction: "Prediction", inputs: dict[str, object]) -> None:
    order = prediction.validate(inputs)
    piece = ""
    try:
        for piece in prediction.stream(order):
            print(piece, end="", flush=True)
    finally:
        if piece:
            print()
    if order.dry_run or any(name in prediction.metrics for name in _RESULT_METRICS):
        print(json.dumps(prediction.metrics, ensure_ascii=False))


def _show_json(prediction: "Prediction", inputs: dict[str, object]) -> None:
    output = list(prediction.stream(prediction.validate(inputs)))
    result = {"status": "succeeded", "output": output, "metrics": prediction.metrics}
    print(json.dumps(result, indent=2, ensure_ascii=False))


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
