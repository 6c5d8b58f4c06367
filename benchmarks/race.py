"""Tokenmill and llama.cpp on the same GGUF files, beside our int8 and OpenVINO's int4.

python -m benchmarks.race --model 1.7B --types q4_0 q4_k_m
python -m benchmarks.race --model granite --types f16 q4_0 --others
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.contestants import Contestant, Worker, gguf_file, has_peer, llama_cpp, openvino_int4
from benchmarks.inputs import MODELS, RESULTS, model_folder, passages
from benchmarks.limits import Limits, cache_bytes_per_token, measure_limits
from benchmarks.timing import spread
from tokenmill.backends.machine import available_threads
from tokenmill.models.checkpoint import open_checkpoint

WORKLOADS = {"1x128": (1, 128, 64), "16x128": (16, 128, 64), "1x2048": (1, 2048, 1)}
"""Requests, prompt tokens and output tokens."""
OTHERS = ["int8", "int4", "openvino"]

_COLUMNS = (
    "Requests × prompt | Engine | Tokens/s (least–most) | First token, ms | Gap, ms | "
    "To llama.cpp | To our int8 | Of bandwidth | Peak MB"
)
_SETTLE_SECONDS = 0.15
_LEAST_AGREEMENT = 0.5
"""Of first tokens with ours. Another rounding flips some; a broken engine would miss nearly all."""

Runs = dict[tuple[str, str], list[dict[str, Any]]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="1.7B")
    parser.add_argument("--types", nargs="+", type=str.lower, default=["q4_0", "q4_k_m"])
    parser.add_argument("--others", nargs="*", choices=OTHERS, default=["int8", "openvino"])
    parser.add_argument("--workloads", nargs="*", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, threads = options.model, available_threads()
    if not has_peer("llama.cpp", "llama_cpp"):
        raise SystemExit(1)
    if "openvino" in options.others and not has_peer("OpenVINO GenAI", "openvino_genai"):
        options.others.remove("openvino")
    field = list(_field(model, options.types, options.others, options.workloads))
    limits = measure_limits(threads)
    lines = [f"{model}, {limits.describe(threads)}", "", f"| {_COLUMNS} |"]
    lines.append("|---" * (_COLUMNS.count("|") + 1) + "|")
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(each, threads))) for each in field]
        for workload in options.workloads:
            runs = _interleave(workers, model, workload, options.rounds)
            lines += _rows(model, workload, runs, limits)
            record = {" ".join(entry): own for entry, own in runs.items()}
            (RESULTS / f"race-{model}-{workload}.json").write_text(json.dumps(record))
    print("\n".join(lines))


def _field(
    model: str, types: list[str], others: list[str], workloads: list[str]
) -> Iterator[Contestant]:
    for kind in types:
        file = gguf_file(model, kind)
        yield Contestant("Tokenmill", kind, 0, "tokenmill", {"folder": str(file)})
        yield llama_cpp(model, kind, 0)
    for quantize in (each for each in others if each != "openvino"):
        settings = {"folder": str(model_folder(model)), "quantize": quantize}
        yield Contestant("Tokenmill", quantize, 0, "tokenmill", settings)
    if "openvino" in others:
        steps = {1024 if WORKLOADS[name][0] > 1 else None for name in workloads}
        yield from (openvino_int4(model, tokens) for tokens in steps)


def _interleave(workers: list[Worker], model: str, workload: str, rounds: int) -> Runs:
    count, length, num_tokens = WORKLOADS[workload]
    # OpenVINO's stateful pipeline is for one request, and its batching one for many.
    workers = [
        each
        for each in workers
        if each.contestant.adapter != "openvino"
        or bool(each.contestant.settings["batched_tokens"]) == (count > 1)
    ]
    runs: Runs = {}
    for worker in workers:
        worker.run(passages(model, min(count, 2), 16), 2)
    for round_ in range(rounds):
        prompts = passages(model, count, length, seed=round_)
        for worker in reversed(workers) if round_ % 2 else workers:
            time.sleep(_SETTLE_SECONDS)
            entry = (worker.contestant.engine, worker.contestant.variant)
            runs.setdefault(entry, []).append(run := worker.run(prompts, num_tokens))
            print(f"{workload}: {', '.join(entry)}: {_seconds(run):.2f} s", flush=True)
    return runs


def _rows(model: str, workload: str, runs: Runs, limits: Limits) -> Iterator[str]:
    count, length, num_tokens = WORKLOADS[workload]
    first_ids = {
        entry: np.array([ids[0] for run in own for ids in run["ids"]])
        for entry, own in runs.items()
    }
    ours = next(iter(first_ids.values()))

    def lead(entry: tuple[str, str], other: tuple[str, str]) -> str:
        if entry[0] != "Tokenmill" or other == entry or other not in runs:
            return ""
        pairs = zip(runs[entry], runs[other], strict=True)
        return f"{median(_seconds(theirs) / _seconds(mine) for mine, theirs in pairs):.2f}×"

    for (engine, variant), own in runs.items():
        is_broken = (
            len(ours) >= 16 and (first_ids[engine, variant] == ours).mean() < _LEAST_AGREEMENT
        )
        streams = [times for run in own for times in run["times"]]
        gap = float(np.median(np.diff(streams))) if num_tokens > 1 else 0.0
        share = ""
        if gap and count == 1 and (file := RESULTS / model / f"{variant}.gguf").exists():
            cached = (length + num_tokens / 2) * cache_bytes_per_token(model)
            share = f"{(_bytes_per_step(file) + cached) / gap / limits.bytes_per_second:.0%}"
        cells = [
            f"{count} × {length}",
            f"{engine}, {variant}{' (GIVES OTHER TOKENS)' * bool(is_broken)}",
            spread([count * num_tokens / _seconds(run) for run in own], ".1f") if gap else "",
            f"{1000 * median(times[0] for times in streams):.0f}",
            f"{1000 * gap:.1f}" if gap else "",
            lead((engine, variant), ("llama.cpp", variant)),
            lead((engine, variant), ("Tokenmill", "int8")),
            share,
            f"{max(run['peak_bytes'] for run in own) / 1e6:.0f}",
        ]
        yield f"| {' | '.join(cells)} |"


def _bytes_per_step(file: Path) -> float:
    """Of the file: all but the idle experts, and an embedding table that is not the head."""
    checkpoint = open_checkpoint(file)
    config, total = checkpoint.config, 0.0
    for name, info in checkpoint.tensors.items():
        if ".experts." in name:
            total += info.num_bytes * config["num_experts_per_tok"] / info.shape[0]
        elif "embed_tokens" not in name or config["tie_word_embeddings"]:
            total += info.num_bytes
    return total


def _seconds(run: dict[str, Any]) -> float:
    return max(times[-1] for times in run["times"])


if __name__ == "__main__":
    main()
