"""What the front tells the worker about a prediction. It passes in memory, so none can forge it."""

import secrets
from dataclasses import dataclass, field

CONTEXT_KEY = "ticket"


@dataclass(eq=False)
class Ticket:
    caller: str | None
    id: str
    """The id that the caller knows."""
    inputs: dict[str, object]
    """The inputs that Cog would drop, reorder or be slow to parse."""
    cog_id: str = field(default_factory=lambda: secrets.token_hex(16))
    """The only id that Cog knows. No caller sees it, and it is never used again."""


class Tickets:
    """Each step is one operation on a dict, so the front's thread and Cog's need no lock."""

    def __init__(self) -> None:
        self._open: dict[tuple[str | None, str], Ticket] = {}
        self._waiting: dict[str, Ticket] = {}

    def issue(self, ticket: Ticket) -> None:
        self._waiting[ticket.cog_id] = self._open[ticket.caller, ticket.id] = ticket

    def find(self, caller: str | None, prediction_id: str) -> Ticket | None:
        return self._open.get((caller, prediction_id))

    def callers(self) -> list[str | None]:
        """One for each open prediction."""
        return [caller for caller, _ in self._open.copy()]

    def is_waiting(self, ticket: Ticket) -> bool:
        return ticket.cog_id in self._waiting

    def take(self, cog_id: str) -> Ticket | None:
        """Gives each ticket once. Whoever takes it ends it."""
        return self._waiting.pop(cog_id, None)

    def end(self, ticket: Ticket) -> None:
        """Frees the caller's id, unless a later prediction has it."""
        if self.find(ticket.caller, ticket.id) is ticket:
            del self._open[ticket.caller, ticket.id]

    def withdraw(self, cog_id: str) -> None:
        """Ends a ticket, unless the worker has taken it."""
        if ticket := self.take(cog_id):
            ticket.inputs.clear()
            self.end(ticket)
