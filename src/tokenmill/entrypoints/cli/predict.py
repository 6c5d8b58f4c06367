"""`tokenmill predict`."""

import json
from collections.abc import Iterator

from tokenmill.entrypoints.cli.arguments import inputs_from_flags, inputs_from_json
from tokenmill.entrypoints.cli.model import loaded
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.inputs.fields import invalid
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.reading import finish
from tokenmill.runtime.settings import read_settings
from tokenmill.runtime.text_prediction import TextPrediction, prediction_class

# Metrics that are the answer itself, which a caller would otherwise not see.
_RESULT_METRICS = ("tool_calls", "logprobs", "prompt_logprobs")


def run(model: str | None, flags: list[str], as_json: str | None) -> None:
    schemas = read_signature().inputs
    if as_json is None:
        inputs = inputs_from_flags(flags, schemas)
    elif flags:
        raise invalid("Give the inputs by -i or by --json, not both.")
    else:
        inputs = inputs_from_json(as_json, schemas)
    with loaded(read_settings(model=model)) as service:
        show = _show_stream if as_json is None else _show_json
        show(prediction_class(inputs)(service, reads_text_files=True), inputs)


def _output(prediction: Prediction, inputs: dict[str, object]) -> Iterator[str]:
    if not isinstance(prediction, TextPrediction):
        return prediction.stream(prediction.validate(inputs))
    finish(prediction.start(inputs, blocks=True))
    return prediction.output()


def _show_stream(prediction: Prediction, inputs: dict[str, object]) -> None:
    if isinstance(prediction, TextPrediction):
        print(*_output(prediction, inputs), sep="")
        return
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


def _show_json(prediction: Prediction, inputs: dict[str, object]) -> None:
    output = list(_output(prediction, inputs))
    result = {"status": "succeeded", "output": output, "metrics": prediction.metrics}
    print(json.dumps(result, indent=2, ensure_ascii=False))
