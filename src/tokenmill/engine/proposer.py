"""What the scheduler needs from a source of draft tokens."""

from typing import Protocol

from tokenmill.engine.sequence import Sequence


class Proposer(Protocol):
    """The model verifies every draft token, so a proposer changes speed and never output."""

    def propose(self, sequences: list[Sequence], limit: int) -> list[list[int]]:
        """For each sequence, up to `limit` tokens that may come next."""

    def observe(self, sequence: Sequence, num_accepted: int) -> None:
        """The model has accepted this many tokens of the sequence's last draft."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""
