"""`tokenmill batch` from file to file, against the bare engine given all requests at once."""

import argparse
import json
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.inputs import MODELS, model_folder, passages
from benchmarks.timing import Figures, ratios, seconds_of, spread
from tokenmill.entrypoints.batch.input_file import InputFile
from tokenmill.entrypoints.batch.output_file import open_output
from tokenmill.entrypoints.batch.runner import answer_lines
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings

_LINES = 256
_PROMPT_TOKENS = 4
_OUTPUT_TOKENS = 12
_SLOW_TOKENS = 48
"""As many steps as all the other lines take together, 64 at a time."""


def batch(model: str, rounds: int) -> Figures:
    settings = read_settings(prefix_cache=False, speculation=False)
    with closing(Service(model_folder(model), settings)) as service:
        _in_process(service, _lines(model, _OUTPUT_TOKENS)[:16])
        for name, first in (("Batch", _OUTPUT_TOKENS), ("Batch with a slow line", _SLOW_TOKENS)):
            lines = _lines(model, first)
            shares = ratios(
                lambda _, lines=lines: 1 / _through_files(service, lines),
                lambda _, lines=lines: 1 / _in_process(service, lines),
                rounds,
            )
            yield f"{name} ÷ in process", spread(shares)


def _lines(model: str, first_length: int) -> list[dict[str, object]]:
    lengths = [first_length] + [_OUTPUT_TOKENS] * (_LINES - 1)
    return [
        {"prompt_token_ids": prompt, "temperature": 0, "min_tokens": length, "max_tokens": length}
        for prompt, length in zip(passages(model, _LINES, _PROMPT_TOKENS), lengths, strict=True)
    ]


def _in_process(service: Service, lines: list[dict[str, object]]) -> float:
    requests = [Prediction(service).validate(line).request for line in lines]
    # One reader, in order: the least that any caller of the engine could do.
    submit = service.generator_for().engine.submit
    return seconds_of(lambda: list(map(list, [*map(submit, requests)])))


def _through_files(service: Service, lines: list[dict[str, object]]) -> float:
    def job(folder: Path) -> None:
        source = InputFile.scan(folder / "in.jsonl")
        with open_output(folder / "out.jsonl", source) as output:
            for answer in answer_lines(service, source):
                output.write(answer)
        if (output.num_lines, output.num_errors) != (len(lines), 0):
            raise RuntimeError(f"The batch went wrong: {answer.text}")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return seconds_of(lambda: job(Path(folder)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name, value in batch(options.model, options.rounds):
        print(f"| {options.model} | {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
