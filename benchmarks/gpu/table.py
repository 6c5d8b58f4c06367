"""Puts the quickest candidates at the head of the table of choices."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean

from benchmarks.gpu.figures import Record
from benchmarks.gpu.plan import ROOT

TABLE = ROOT / "src" / "tokenmill" / "backends" / "cuda" / "choices.csv"
_KEPT = 3
"""For each operation and size, since not every layer takes the best."""


def ranked(records: Iterable[Record]) -> Iterator[tuple[str, str, list[tuple[str, float]]]]:
    """For each operation and span of rows, the candidates and their time over the best one's.

    That is the mean over the layers that take them. One that failed anywhere is left out.
    """
    records = [each for each in records if "operation" in each]
    failed = {(each["operation"], each["candidate"]) for each in records if "unfit" in each}
    timed: dict[str, dict[int, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for each in records:
        if (each["operation"], each["candidate"]) not in failed:
            timed[each["operation"]][each["rows"]].append(each)
    for operation, by_rows in timed.items():
        sizes = sorted(by_rows)
        for before, rows in zip([None, *sizes], sizes, strict=False):
            ratios = defaultdict(list)
            for each in by_rows[rows]:
                best = min(one["seconds"] for one in by_rows[rows] if one["layer"] == each["layer"])
                ratios[each["candidate"]].append(each["seconds"] / best)
            span = f"{before + 1 if before else ''}-{rows if rows < sizes[-1] else ''}"
            means = [(candidate, mean(each)) for candidate, each in ratios.items()]
            yield operation, span, sorted(means, key=lambda each: each[1])[:_KEPT]


def rewrite(path: Path, records: list[Record], card_name: str) -> None:
    """Replaces earlier timings of these operations on such a card, and keeps all other lines."""
    cards = next((str(each["capability"]) for each in records if "capability" in each), "")
    new = [
        [operation, cards, span, candidate, card_name]
        for operation, span, best in ranked(records)
        for candidate, _ in best
    ]
    with path.open(newline="") as file:
        header, *old = csv.reader(file)
    if not any(cards in line[1].split() for line in old):
        raise SystemExit(f"sm_{cards} shares another card's lines, so {path.name} stays as it is.")
    kept = [line for line in old if not (line[-1] and line[:2] in (each[:2] for each in new))]
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *new, *kept])
