"""Which method and tile serve an operation: the first candidate in `choices.csv` that fits.

Nothing is timed at set-up, where every cold start would pay and replicas would differ.
"""

import csv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Self

from tokenmill.backends.cuda.card import Card

TABLE = Path(__file__).with_name("choices.csv")


@dataclass(frozen=True, slots=True)
class Candidate:
    """A method, and the tile of its kernel if that is ours.

    A tile sums over `depth` at a time. In attention those are keys, a row is one query head of one
    token, and the outputs are dimensions of the values.
    """

    method: str
    rows: int = 0
    outputs: int = 0
    depth: int = 0
    num_warps: int = 0
    num_stages: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        method, *numbers = text.split()
        return cls(method, *(int(each) for group in numbers for each in group.split("x")))

    def __str__(self) -> str:
        tile = f" {self.rows}x{self.outputs}x{self.depth} {self.num_warps} {self.num_stages}"
        return self.method + (tile if self.rows else "")


Choice = tuple[str, Candidate]
"""An operation, and a candidate for it."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A line of the table."""

    operations: str
    """Patterns as for a shell, with `|` between them."""
    cards: str
    """Compute capabilities, with spaces between them."""
    rows: str
    """`least-most`, of which either may be left out."""
    candidate: str
    timed_on: str = ""
    """Empty where the compiler's output was all that there was to go by."""

    def names(self, operation: str) -> bool:
        return any(fnmatchcase(operation, each) for each in self.operations.split("|"))

    def holds_for(self, operation: str, capability: int, num_rows: int) -> bool:
        least, _, most = self.rows.partition("-")
        return (
            int(least or 0) <= num_rows <= int(most or num_rows)
            and str(capability) in self.cards.split()
            and self.names(operation)
        )


def read_table(path: Path = TABLE) -> list[Entry]:
    with path.open(newline="") as file:
        return [Entry(**line) for line in csv.DictReader(file)]


def listed_as(card: Card) -> int:
    """A card that is not among these takes the lines of the one that it is most like."""
    if card.capability in (75, 80, 89, 90, 100):
        return card.capability
    return 100 if card.has_warpgroups else 89


class Choices:
    def __init__(self, table: Iterable[Entry] | None = None) -> None:
        entries = read_table() if table is None else list(table)

        @cache
        def candidates(*case: Any) -> list[Candidate]:
            texts = (each.candidate for each in entries if each.holds_for(*case))
            return [Candidate.parse(each) for each in dict.fromkeys(texts)]

        self._candidates = candidates
        self.dropped: set[Choice] = set()
        self.replaceable: dict[Choice, None] = {}
        """What was chosen, since this was last cleared, ahead of another candidate that fits."""

    def choose(
        self, card: Card, operation: str, num_rows: int, fits: Callable[[Candidate], bool]
    ) -> Candidate:
        fitting = list(filter(fits, self._candidates(operation, listed_as(card), num_rows)))
        if not fitting:
            raise ValueError(f"{TABLE.name} has nothing for {operation} on sm_{card.capability}.")
        # A drop holds for all sizes of step, and some may have no other candidate.
        first, *rest = [e for e in fitting if (operation, e) not in self.dropped] or fitting[-1:]
        if rest:
            self.replaceable[operation, first] = None
        return first
