"""Holds a finished answer or tool call to its whole schema."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import select
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenmill.errors import Code, RequestError
from tokenmill.grammar.compiler import POLL_SECONDS, wait_until
from tokenmill.grammar.dialects import caller_s_path
from tokenmill.grammar.grammar import Grammar
from tokenmill.grammar.lark import Subject
from tokenmill.grammar.matcher import bad_constraint

Cancelled = Callable[[], bool]
Fault = tuple[str, list[str | int]]

_SCRIPT = Path(__file__).with_name("validator.py")
_MAX_IDLE = 2
_PATIENCE_SECONDS = 0.05
"""How long a check waits for a busy process, before it starts another."""
_SLOW_SECONDS = 0.5
_MAX_LISTED = 100


class Validators:
    """The processes that run validator.py. Safe on any thread. The first check starts one."""

    def __init__(self) -> None:
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue(_MAX_IDLE)
        weakref.finalize(self, _end_all, self._idle)

    def close(self) -> None:
        _end_all(self._idle)

    def fault(self, schema: bytes, text: str | None, cancelled: Cancelled) -> Fault | None:
        """With no text, only the schema is tried."""
        process, is_reusable = self._take(), False
        try:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"%s\n%s\n" % (schema, json.dumps(text).encode()))
                process.stdin.flush()
            answer = select.poll()
            answer.register(process.stdout)
            if not (is_quick := bool(answer.poll(_SLOW_SECONDS * 1000))):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + 10)  # The engine first.
                wait_until(lambda: bool(answer.poll(POLL_SECONDS * 1000)), cancelled)
            if not (line := process.stdout.readline()):
                if process.wait() > 0:
                    raise RuntimeError(f"The validator ended with status {process.returncode}.")
                return "costly", []
            is_reusable = is_quick
            fault = json.loads(line)
            return fault and (fault[0], fault[1])
        finally:
            self._put_back(process) if is_reusable else _end(process)

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(queue.Empty):
            process = self._idle.get(timeout=_PATIENCE_SECONDS)
            if process.poll() is None:
                return process
            _end(process)
        # The interpreter may not find the library by itself, if this process was given its path.
        library = find_spec("jsonschema_rs")
        assert library and library.origin
        return subprocess.Popen(
            [sys.executable, "-P", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": str(Path(library.origin).parents[1])},
            process_group=0,  # Ctrl-C is not for it. It ends when its stdin closes.
        )

    def _put_back(self, process: subprocess.Popen[bytes]) -> None:
        try:
            self._idle.put_nowait(process)
        except queue.Full:
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _end_all(idle: queue.LifoQueue[subprocess.Popen[bytes]]) -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            _end(idle.get_nowait())


@dataclass(frozen=True, slots=True)
class SchemaChecks:
    """One request's."""

    validators: Validators
    subjects: Mapping[str, Subject]
    """By the tool's name, and under "" the answer's."""

    @classmethod
    def of(cls, grammar: Grammar, validators: Validators, cancelled: Cancelled) -> SchemaChecks:
        """Refuses a schema that neither the grammar nor the validator could hold an output to."""
        for subject in grammar.subjects.values():
            if subject.unenforced and (fault := validators.fault(_line(subject), None, cancelled)):
                kind, steps = fault
                reason = f"{caller_s_path(subject.schema, steps)} is not valid, or is too large"
                raise bad_constraint(
                    subject.place, "it is too complex" if kind == "costly" else reason
                )
        return cls(validators, grammar.subjects)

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
                continue
            if (fault := self.validators.fault(_line(subject), text, cancelled)) is None:
                continue
            kind, steps = fault
            what = "the model's call" if name else "the output"
            path = caller_s_path(subject.schema, steps)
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


def _line(subject: Subject) -> bytes:
    return json.dumps(subject.schema).encode()
