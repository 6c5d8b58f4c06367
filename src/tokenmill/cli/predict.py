"""`tokenmill predict`."""

import json
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.errors import Code, RequestError

if TYPE_CHECKING:
    from tokenmill.runtime.prediction import Prediction

# Metrics that are the answer itself, which a caller would otherwise not see.
_RESULT_METRICS = ("tool_calls", "logprobs", "prompt_logprobs")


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
    from tokenmill.cli import arguments
    from tokenmill.cog.schema import read_signature

    schemas = read_signature().inputs
    if as_json is None:
        inputs = arguments.inputs_from_flags(flags or [], schemas)
    elif flags:
        raise RequestError(Code.INVALID_ARGUMENT, "Give the inputs by -i or by --json, not both.")
    else:
        inputs = arguments.inputs_from_json(as_json, schemas)

    from tokenmill.hub.locate import find_model
    from tokenmill.runtime.prediction import Prediction
    from tokenmill.runtime.service import Service
    from tokenmill.runtime.settings import read_settings

    settings = read_settings()
    with closing(Service(find_model(settings.model), settings)) as service:
        show = _show_stream if as_json is None else _show_json
        show(Prediction(service), inputs)


def _show_stream(prediction: "Prediction", inputs: dict[str, object]) -> None:
    validated = prediction.validate(inputs)
    piece = ""
    try:
        for piece in prediction.stream(validated):
            print(piece, end="", flush=True)
    finally:
        if piece:
            print()
    if validated.dry_run or any(name in prediction.metrics for name in _RESULT_METRICS):
        print(json.dumps(prediction.metrics, ensure_ascii=False))


def _show_json(prediction: "Prediction", inputs: dict[str, object]) -> None:
    output = list(prediction.stream(prediction.validate(inputs)))
    result = {"status": "succeeded", "output": output, "metrics": prediction.metrics}
    print(json.dumps(result, indent=2, ensure_ascii=False))
