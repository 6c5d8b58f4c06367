"""`tokenmill predict`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from tokenmill.entrypoints.cli.model import ModelOption, loaded
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.errors import Code, RequestError
from tokenmill.runtime.settings import read_settings

if TYPE_CHECKING:
    from tokenmill.runtime.prediction import Prediction

# Metrics that are the answer itself, which a caller would otherwise not see.
_RESULT_METRICS = ("tool_calls", "logprobs", "prompt_logprobs")


class PredictCommand(TyperCommand):
    """Its help lists the inputs."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        from rich import print as show
        from rich.table import Table
        from rich.text import Text

        super().format_help(ctx, formatter)
        table = Table("Input", "Default", "Meaning", box=None)
        table.columns[0].no_wrap = True
        for name, schema in read_signature().inputs.items():
            default = "" if schema["default"] in (None, "") else json.dumps(schema["default"])
            table.add_row(name, default, Text(schema["description"]))
        show(table)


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
    from tokenmill.entrypoints.cli import arguments

    schemas = read_signature().inputs
    if as_json is None:
        inputs = arguments.inputs_from_flags(flags or [], schemas)
    elif flags:
        raise RequestError(Code.INVALID_ARGUMENT, "Give the inputs by -i or by --json, not both.")
    else:
        inputs = arguments.inputs_from_json(as_json, schemas)

    from tokenmill.runtime.prediction import Prediction

    with loaded(read_settings(model=model)) as service:
        show = _show_stream if as_json is None else _show_json
        show(Prediction(service, reads_text_files=True), inputs)


def _show_stream(prediction: "Prediction", inputs: dict[str, object]) -> None:
    validated = prediction.validate(inputs)
    piece = ""
    try:
        for piece in prediction.stream(validated):
            print(piece, end="", flush=True)
    finally:
        if piece and validated.output_format != "jsonl":
            print()
    is_answer = validated.dry_run or prediction.metrics.keys() & _RESULT_METRICS
    if is_answer and validated.output_format == "text":
        print(json.dumps(prediction.metrics, ensure_ascii=False))


def _show_json(prediction: "Prediction", inputs: dict[str, object]) -> None:
    output = list(prediction.stream(prediction.validate(inputs)))
    result = {"status": "succeeded", "output": output, "metrics": prediction.metrics}
    print(json.dumps(result, indent=2, ensure_ascii=False))
