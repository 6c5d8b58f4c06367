"""What the scheduler needs from a source of draft tokens."""

from typing import Protocol

from tokenmill.engine.sequence import Sequence


class Proposer(Protocol):
    """The model verifies every draft token, so a proposer changes speed and never output."""

    def estimate(self, sequences: list[Sequence], num_decodes: int) -> list[int]:
        """About how long their drafts would be, in a step of so many. Quick, and a token behind."""

    def propose(self, sequences: list[Sequence], limit: int, num_decodes: int) -> list[list[int]]:
        """For each sequence, tokens that may come next. The step has `limit` rows for them all."""

    def observe(self, sequence: Sequence, num_accepted: int) -> None:
        """The model has accepted this many tokens of the sequence's last draft."""

    def record(self, num_decodes: int, num_rows: int, seconds: float) -> None:
        """A step without prefills has ended, and its drafts have been observed."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""
