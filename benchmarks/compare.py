"""Tokenmill beside its peers, on the same token ids and threads, in interleaved runs."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from benchmarks.contestants import Worker, contestants
from benchmarks.inputs import passages
from benchmarks.limits import Limits, least_seconds

OUTPUT_TOKENS = 64
_SETTLE_SECONDS = 0.15
"""Lets the last engine's threads stop spinning."""
_LEAST_AGREEMENT = 0.6
"""Of first tokens with ours. Rounding flips a few; a broken engine would miss nearly all."""
_LONG_RUN_SECONDS = 6.0


@dataclass(frozen=True)
class Workload:
    count: int
    prompt_tokens: int
    has_int8: bool = False

    def __str__(self) -> str:
        return f"{self.count} × {self.prompt_tokens}"


WORKLOADS = [Workload(1, 128, True), Workload(16, 128, True), Workload(64, 128), Workload(1, 4096)]

Runs = dict[Worker, list[dict[str, Any]]]


def compare(model: str, limits: Limits, threads: int, rounds: int) -> list[dict[str, Any]]:
    """One row for each workload, engine and weight width: that of its best settings."""
    rows = []
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(c, threads))) for c in contestants(model)]
        for worker in workers:
            worker.run(passages(model, 2, 128), 4)
        for workload in WORKLOADS[:1] if model == "gpt2" else WORKLOADS:
            entered = [each for each in workers if workload.has_int8 or each.contestant.bits == 16]
            runs = _interleave(entered, model, workload, rounds)
            for worker in _best_settings(runs):
                shape = (workload.count, workload.prompt_tokens, OUTPUT_TOKENS)
                least = least_seconds(limits, model, worker.contestant.bits, *shape)
                rows.append(
                    {"model": model, "workload": str(workload), **_row(worker, runs, least)}
                )
    return rows


def _interleave(workers: list[Worker], model: str, workload: Workload, rounds: int) -> Runs:
    runs: Runs = {worker: [] for worker in workers}
    for round_ in range(rounds):
        print(f"{model}, {workload}: round {round_ + 1} of {rounds}", flush=True)
        prompts = passages(model, workload.count, workload.prompt_tokens, seed=round_)
        for worker in workers if round_ % 2 else reversed(workers):
            time.sleep(_SETTLE_SECONDS)
            runs[worker].append(worker.run(prompts, OUTPUT_TOKENS))
        # The first round may hold one-time work for a new shape, so it is judged leniently.
        workers = [each for each in workers if _stays_in(each, runs, 0.4 if round_ == 0 else 0.8)]
    return runs


def _stays_in(worker: Worker, runs: Runs, share: float) -> bool:
    """Settings that are far behind are not run again, unless quick and their engine's best."""
    entry, seconds = worker.contestant, min(map(_seconds, runs[worker]))
    fastest_peer = min(
        _seconds(run)
        for other in runs
        for run in runs[other]
        if other.contestant.engine != "Tokenmill" and other.contestant.bits >= entry.bits
    )
    if entry.engine == "Tokenmill" or seconds * share <= fastest_peer:
        return True
    return seconds < _LONG_RUN_SECONDS and worker in _best_settings(runs)


def _best_settings(runs: Runs) -> list[Worker]:
    best: dict[tuple[str, int], Worker] = {}
    for worker in sorted(runs, key=lambda each: median(map(_seconds, runs[each]))):
        best.setdefault((worker.contestant.engine, worker.contestant.bits), worker)
    return list(best.values())


def _row(worker: Worker, runs: Runs, least: float) -> dict[str, Any]:
    own, ours = runs[worker], next(iter(runs.values()))
    streams = [times for run in own for times in run["times"]]
    gaps = np.diff(streams)
    first_ids = [
        mine[0] == theirs[0]
        for run, our_run in zip(own, ours, strict=False)
        for mine, theirs in zip(run["ids"], our_run["ids"], strict=True)
    ]
    if len(first_ids) >= 16 and sum(first_ids) < _LEAST_AGREEMENT * len(first_ids):
        raise RuntimeError(f"{worker.contestant} does not give the tokens that Tokenmill gives.")
    return {
        "engine": worker.contestant.engine,
        "variant": worker.contestant.variant,
        "bits": worker.contestant.bits,
        "tokens_per_second": [len(run["ids"]) * OUTPUT_TOKENS / _seconds(run) for run in own],
        "first_token_ms": 1000 * median(times[0] for times in streams),
        "gap_ms": (1000 * np.percentile(gaps, [50, 99])).tolist(),
        "peak_mb": max(run["peak_bytes"] for run in own) / 1e6,
        "share_of_limit": least / median(map(_seconds, own)),
    }


def _seconds(run: dict[str, Any]) -> float:
    return max(times[-1] for times in run["times"])
