"""Tokenmill beside its peers, on the same token ids and threads, in interleaved runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from benchmarks.contestants import Contestant, Entry, Worker, contestants
from benchmarks.inputs import passages
from benchmarks.limits import Limits, least_seconds
from benchmarks.report import Row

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


def compare(
    models: list[str],
    workloads: list[Workload],
    limits: Limits,
    threads: int,
    rounds: int,
    only: list[str] | None = None,
) -> Iterator[Row]:
    """One row for each model, workload, engine and weight width: that of its best settings.

    Those are found on the first Llama. A larger one's would not all fit in memory at once.
    `only` names the peers to run, each by the start of "engine, settings".
    """
    for_llamas: dict[tuple[Workload, Entry], str] = {}
    for model in models:
        chosen = {} if model == "gpt2" else for_llamas
        starts = ("Tokenmill", *(only or [""]))
        field = [each for each in contestants(model) if str(each).startswith(starts)]
        for workload in WORKLOADS[:1] if model == "gpt2" else workloads:
            entered = [
                each
                for each in field
                if (workload.has_int8 or each.bits == 16)
                and chosen.get((workload, each.entry), each.variant) == each.variant
            ]
            runs = _interleave(entered, threads, model, workload, rounds)
            for worker in _best_settings(runs):
                best = worker.contestant
                chosen[workload, best.entry] = best.variant
                # Going first in the next workload, it sets the pace for its engine's others.
                field.insert(0, field.pop(field.index(best)))
                shape = (workload.count, workload.prompt_tokens, OUTPUT_TOKENS)
                least = least_seconds(limits, model, best.bits, *shape)
                yield {"model": model, "workload": str(workload), **_row(worker, runs, least)}


def _interleave(
    entered: list[Contestant], threads: int, model: str, workload: Workload, rounds: int
) -> Runs:
    runs: Runs = {}
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(each, threads))) for each in entered]
        for worker in workers:
            worker.run(passages(model, min(workload.count, 2), 128), 4)
        for round_ in range(rounds):
            prompts = passages(model, workload.count, workload.prompt_tokens, seed=round_)
            for worker in reversed(workers) if round_ % 2 else workers:
                time.sleep(_SETTLE_SECONDS)
                run = worker.run(prompts, OUTPUT_TOKENS, _patience(worker, runs))
                if run:
                    runs.setdefault(worker, []).append(run)
                outcome = f"{_seconds(run):.2f} s" if run else "cut off"
                print(f"{model}, {workload}: {worker.contestant}: {outcome}", flush=True)
            workers = [each for each in workers if each in runs and _stays_in(each, runs)]
    return runs


def _patience(worker: Worker, runs: Runs) -> float | None:
    """Seconds after which a setting's first run has clearly lost to its engine's best."""
    times = _times(runs, lambda other: other.entry == worker.contestant.entry)
    return max(1.5 * min(times), _LONG_RUN_SECONDS) if times and worker not in runs else None


def _stays_in(worker: Worker, runs: Runs) -> bool:
    """Slow runs that are far behind the fastest peer, and losing settings, are not repeated."""
    entry, seconds = worker.contestant, min(map(_seconds, runs[worker]))
    if entry.engine == "Tokenmill":
        return True
    # A first run may hold one-time work for a new shape, so it is judged leniently.
    is_first, is_quick = len(runs[worker]) == 1, seconds < _LONG_RUN_SECONDS
    fastest = min(
        _times(runs, lambda other: other.engine != "Tokenmill" and other.bits >= entry.bits)
    )
    is_near = seconds <= fastest * (1.25 if is_first else 1.1)
    return (is_quick or is_near) and (is_first or worker in _best_settings(runs))


def _times(runs: Runs, is_wanted: Callable[[Contestant], bool]) -> list[float]:
    return [_seconds(run) for each in runs if is_wanted(each.contestant) for run in runs[each]]


def _best_settings(runs: Runs) -> list[Worker]:
    best: dict[Entry, Worker] = {}
    for worker in sorted(runs, key=lambda each: min(map(_seconds, runs[each]))):
        best.setdefault(worker.contestant.entry, worker)
    return list(best.values())


def _row(worker: Worker, runs: Runs, least: float) -> Row:
    own = runs[worker]
    ours = next(runs[each] for each in runs if each.contestant.entry == ("Tokenmill", 16))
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
