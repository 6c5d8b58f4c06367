"""Holds a finished answer or tool call to its whole schema."""

from __future__ import annotations

import contextlib
import json
import queue
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.children import Cancelled, Child, ChildEndedError, ForkServer
from tokenmill.errors import Code, RequestError
from tokenmill.grammar.compiler import Turns
from tokenmill.grammar.grammar import Grammar
from tokenmill.grammar.lark import Subject
from tokenmill.grammar.matcher import bad_constraint
from tokenmill.grammar.validator import Fault, prepare

_MAX_LISTED = 100


class Validators:
    """The processes that run validator.py. Safe on any thread."""

    def __init__(self) -> None:
        self._turns = Turns()
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()
        self._forks = ForkServer(prepare)
        weakref.finalize(self, _end_all, self._idle)

    def warm_up(self) -> None:
        """Otherwise the first answer waits for an interpreter to start."""
        self._idle.put(self._forks.fork())

    def close(self) -> None:
        _end_all(self._idle)
        self._forks.close()

    def fault(
        self, schema: bytes, text: str | None, cancelled: Cancelled, caller: str | None
    ) -> Fault | None:
        """With no text, only the schema is tried."""
        with self._turns.take(cancelled, caller):
            with contextlib.suppress(queue.Empty, ChildEndedError):  # It may have been killed.
                return self._ask(self._idle.get_nowait(), schema, text, cancelled)
            return self._ask(self._forks.fork(), schema, text, cancelled)

    def _ask(
        self, child: Child, schema: bytes, text: str | None, cancelled: Cancelled
    ) -> Fault | None:
        is_reusable = False
        try:
            child.send((schema, text))
            fault: Fault | None = child.receive(cancelled)
            is_reusable = not child.has_given_way
            return fault
        except ChildEndedError as error:
            if error.is_over_limit:
                return "costly", []
            raise
        finally:
            self._idle.put(child) if is_reusable else child.close()


def _end_all(idle: queue.LifoQueue[Child]) -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            idle.get_nowait().close()


@dataclass(frozen=True, slots=True)
class SchemaChecks:
    """The schemas that one request's finished outputs are validated against."""

    validators: Validators
    subjects: Mapping[str, Subject]
    """By the tool's name, and under "" the answer's."""
    caller: str | None
    _turn: Turns = field(default_factory=lambda: Turns(1), compare=False)
    """A request's outputs are checked one at a time, which leaves a validator for others."""

    @classmethod
    def of(
        cls, grammar: Grammar, validators: Validators, cancelled: Cancelled, caller: str | None
    ) -> SchemaChecks:
        """Refuses a schema that neither the grammar nor the validator could hold an output to."""
        for subject in grammar.subjects.values():
            if subject.unenforced and (
                fault := validators.fault(subject.standard, None, cancelled, caller)
            ):
                kind, steps = fault
                reason = f"{subject.path_to(steps)} is not valid, or is too large"
                raise bad_constraint(
                    subject.place, "it is too complex" if kind == "costly" else reason
                )
        return cls(validators, grammar.subjects, caller)

    @property
    def unenforced(self) -> list[str]:
        paths = [name + path for name, each in self.subjects.items() for path in each.unenforced]
        rest = [f"and {len(paths) - _MAX_LISTED} more"] if len(paths) > _MAX_LISTED else []
        return paths[:_MAX_LISTED] + rest

    def verify(
        self, answer: str | None, calls: Sequence[Mapping[str, Any]], cancelled: Cancelled
    ) -> None:
        """Blocks, and raises E1502. `answer` is None unless the output ended by itself."""
        texts = [(call["name"], json.dumps(call["arguments"])) for call in calls]
        for name, text in texts if answer is None else [*texts, ("", answer)]:
            if (subject := self.subjects.get(name)) is None:
                if name:
                    raise RequestError(
                        Code.SCHEMA_VIOLATION,
                        "The model has called a tool that it was not offered. Try another seed.",
                    )
                continue
            with self._turn.take(cancelled):
                fault = self.validators.fault(subject.standard, text, cancelled, self.caller)
            if fault is None:
                continue
            kind, steps = fault
            what = "the model's call" if name else "the output"
            path = subject.path_to(steps)
            if kind == "broken":
                raise RequestError(
                    Code.SCHEMA_VIOLATION,
                    f"{subject.place} is broken by {what}, at {path}. State the rule in the "
                    "prompt, or try another seed.",
                )
            if subject.unenforced:  # Otherwise the grammar vouches for it.
                raise RequestError(
                    Code.SCHEMA_VIOLATION,
                    f"{subject.place} takes too long to check against {what}, at {path}. "
                    "Simplify it.",
                )
