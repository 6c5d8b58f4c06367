"""Runs the CPU benchmarks, and leaves their tables and plot in build/benchmarks."""

import argparse
import json

from benchmarks import report
from benchmarks.accuracy import accuracy
from benchmarks.compare import WORKLOADS, Workload, compare
from benchmarks.features import features
from benchmarks.growth import growth
from benchmarks.inputs import MODELS, RESULTS, SMALL_MODELS
from benchmarks.limits import measure_limits
from benchmarks.serving import serving
from tokenmill.backends.machine import available_threads

PARTS = {part.__name__: part for part in (features, serving, growth, accuracy)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = ["compare", *PARTS]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=SMALL_MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    workloads = {f"{each.count}x{each.prompt_tokens}": each for each in WORKLOADS}
    parser.add_argument("--workloads", nargs="+", choices=list(workloads), default=list(workloads))
    parser.add_argument("--only", nargs="+", help='the peers to compare, as "llama.cpp, q8_0"')
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        if part == "compare":
            chosen = [workloads[name] for name in options.workloads]
            _compare(options.models, chosen, options.rounds, options.only)
            continue
        # Of the other parts only accuracy fits GPT-2, with its short context and no chat.
        for model in (each for each in options.models if each != "gpt2" or part == "accuracy"):
            for name, value in PARTS[part](model, options.rounds):
                print(f"| {model} | {name} | {value} |", flush=True)


def _compare(
    models: list[str], workloads: list[Workload], rounds: int, only: list[str] | None
) -> None:
    threads = available_threads()
    limits = measure_limits(threads)
    rows = list(compare(models, workloads, limits, threads, rounds, only))
    text = f"{limits.describe(threads)}\n\n{report.table(rows)}\n"
    (RESULTS / "comparison.json").write_text(json.dumps(rows, indent=1))
    (RESULTS / "comparison.md").write_text(text)
    report.plot(rows, RESULTS / "comparison.png")
    print(text)


if __name__ == "__main__":
    main()
