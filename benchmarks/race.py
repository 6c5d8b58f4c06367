"""Tokenmill and its peers on the same file, or in 16 bits on the same weights.

python -m benchmarks.race --types q4_0 q4_k_m --ik FOLDER --others int8
python -m benchmarks.race --types bf16 --workloads questions 1x128 --ik FOLDER --vllm VENV
python -m benchmarks.race --types cut-iq1_s cut-iq3_xxs cut-nvfp4 --workloads 1x128 16x8

All are in memory at once, and in 16 bits OpenVINO takes 15 GB. `--only` chooses fewer.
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

from benchmarks import contestants
from benchmarks.contestants import Contestant, Worker, gguf_file, has_peer
from benchmarks.inputs import MODELS, RANDOM_MODELS, RESULTS, model_folder, passages, question
from benchmarks.limits import cache_bytes_per_token, measure_limits
from benchmarks.timing import spread
from tokenmill.backends.machine import available_threads
from tokenmill.models.checkpoint import open_checkpoint

WORKLOADS = {
    "1x128": (1, 128, 64),
    "16x128": (16, 128, 64),
    "16x8": (16, 8, 8),
    "1x2048": (1, 2048, 16),
    "questions": (1, 40, 96),
}
"""Requests, prompt tokens and output tokens. Only for questions does Tokenmill speculate."""
_USUAL = ["1x128", "16x128", "1x2048"]
OTHERS = ["int8", "int4"]

_COLUMNS = (
    "Workload | Engine | Tokens/s (least–most) | First token, ms | Gap, ms | "
    "To the fastest peer | Decode, GB/s | Peak MB"
)
_SETTLE_SECONDS = 0.15
_LEAST_AGREEMENT = 0.5
"""Of first tokens with ours. Another rounding flips some; a broken engine would miss nearly all."""

Runs = dict[tuple[str, str], list[dict[str, Any]]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--model", choices=[*MODELS, *RANDOM_MODELS], default="1.7B")
    parser.add_argument("--types", nargs="+", type=str.lower, default=["q4_0", "q4_k_m"])
    parser.add_argument("--others", nargs="*", choices=OTHERS, default=[])
    parser.add_argument("--workloads", nargs="*", choices=list(WORKLOADS), default=_USUAL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's folder, built as shared libraries")
    parser.add_argument("--vllm", type=Path, help="a virtual environment with vLLM for the CPU")
    parser.add_argument("--only", nargs="+", default=[""], help='the peers, as "llama.cpp, f16"')
    options = parser.parse_args()
    model, threads = options.model, available_threads()
    if not has_peer("llama.cpp", "llama_cpp"):
        raise SystemExit(1)
    options.openvino = has_peer("OpenVINO GenAI", "openvino_genai")
    lines = [f"{model}, {measure_limits(threads).describe(threads)}", "", f"| {_COLUMNS} |"]
    lines.append("|---" * (_COLUMNS.count("|") + 1) + "|")
    for kind in options.types:
        peers = (each for each in _peers(kind, options) if str(each).startswith((*options.only,)))
        with ExitStack() as stack:
            field = [*_ours(kind, options), *peers]
            workers = [stack.enter_context(closing(Worker(each, threads))) for each in field]
            for workload in options.workloads:
                runs = _interleave(workers, model, workload, options.rounds)
                lines += _rows(model, kind, workload, runs)
                record = {" ".join(entry): own for entry, own in runs.items()}
                (RESULTS / f"race-{model}-{kind}-{workload}.json").write_text(json.dumps(record))
    print("\n".join(lines))


def _ours(kind: str, options: argparse.Namespace) -> Iterator[Contestant]:
    settings = {"folder": str(_weights(options.model, kind))}
    if set(options.workloads) != {"questions"}:
        yield Contestant("Tokenmill", kind, 0, "tokenmill", settings)
    if "questions" in options.workloads:
        yield Contestant("Tokenmill", f"{kind}, defaults", 0, "tokenmill_defaults", settings)
    for quantize in options.others:
        settings = {"folder": str(model_folder(options.model)), "quantize": quantize}
        yield Contestant("Tokenmill", quantize, 0, "tokenmill", settings)


def _peers(kind: str, options: argparse.Namespace) -> Iterator[Contestant]:
    model = options.model
    for each in ("f16", "bf16") if kind == "bf16" else (kind,):
        yield contestants.llama_cpp(model, each, 0)
        if options.ik:
            yield from contestants.ik_llama_cpp(model, each, options.ik)
    if kind == "bf16" and options.vllm:
        yield from contestants.vllm(model, options.vllm)
    if options.openvino:
        steps = {1024 if WORKLOADS[name][0] > 1 else None for name in options.workloads}
        yield from (
            contestants.openvino(model, kind.replace("bf16", "f16"), tokens) for tokens in steps
        )


def _weights(model: str, kind: str) -> Path:
    return model_folder(model) if kind == "bf16" else gguf_file(model, kind)


def _enters(contestant: Contestant, workload: str) -> bool:
    if contestant.engine == "Tokenmill":
        return (contestant.adapter == "tokenmill_defaults") == (workload == "questions")
    if contestant.adapter == "openvino":
        # Its stateful pipeline is for one request, and its batching one for many.
        return bool(contestant.settings["batched_tokens"]) == (WORKLOADS[workload][0] > 1)
    return True


def _interleave(workers: list[Worker], model: str, workload: str, rounds: int) -> Runs:
    count, length, num_tokens = WORKLOADS[workload]
    workers = [each for each in workers if _enters(each.contestant, workload)]
    runs: Runs = {}
    for worker in workers:
        worker.run(passages(model, min(count, 2), 16), 2)
    for round_ in range(rounds):
        prompts = passages(model, count, length, seed=round_)
        if workload == "questions":
            prompts = [question(model, round_)]
        for worker in reversed(workers) if round_ % 2 else workers:
            time.sleep(_SETTLE_SECONDS)
            entry = (worker.contestant.engine, worker.contestant.variant)
            runs.setdefault(entry, []).append(run := worker.run(prompts, num_tokens))
            print(f"{workload}: {', '.join(entry)}: {_seconds(run):.2f} s", flush=True)
    return runs


def _rows(model: str, kind: str, workload: str, runs: Runs) -> Iterator[str]:
    count, length, num_tokens = WORKLOADS[workload]
    first_ids = {
        entry: np.array([ids[0] for run in own for ids in run["ids"]])
        for entry, own in runs.items()
    }
    ours = next(iter(first_ids.values()))
    peers = [own for (engine, _), own in runs.items() if engine != "Tokenmill"]
    fastest = min(peers, key=lambda own: median(map(_seconds, own)), default=[])

    for (engine, variant), own in runs.items():
        is_broken = (
            len(ours) >= 16 and (first_ids[engine, variant] == ours).mean() < _LEAST_AGREEMENT
        )
        streams = [times for run in own for times in run["times"]]
        gap = float(np.median(np.diff(streams)))
        rate = ""
        if count == 1 and workload != "questions" and variant not in OTHERS:
            cached = (length + num_tokens / 2) * cache_bytes_per_token(model)
            rate = f"{(_bytes_per_step(_weights(model, kind)) + cached) / gap / 1e9:.1f}"
        leads = [
            _seconds(theirs) / _seconds(mine) for mine, theirs in zip(own, fastest, strict=False)
        ]
        cells = [
            workload,
            f"{engine}, {variant}{' (GIVES OTHER TOKENS)' * bool(is_broken)}",
            spread([count * num_tokens / _seconds(run) for run in own], ".1f"),
            f"{1000 * median(times[0] for times in streams):.0f}",
            f"{1000 * gap:.1f}",
            spread(leads) if leads and engine == "Tokenmill" else "",
            rate,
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
