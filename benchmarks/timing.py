"""Ratios from interleaved runs: the machine drifts too much for anything else."""

import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

Figures = Iterator[tuple[str, str]]
"""What was measured, and its value."""


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratios(top: Callable[[int], float], bottom: Callable[[int], float], rounds: int) -> list[float]:
    """Each is given the round's number. They take turns at going first."""
    results = []
    for round_ in range(rounds):
        order = (top, bottom) if round_ % 2 else (bottom, top)
        values = {measure: measure(round_) for measure in order}
        results.append(values[top] / values[bottom])
    return results


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, then the least and the most."""
    return f"{median(values):{form}} ({min(values):{form}}–{max(values):{form}})"
