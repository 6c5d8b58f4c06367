"""One output's progress through a grammar."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.backends.step import Ints
from tokenmill.errors import Code, RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_REASON = 200


def bad_constraint(input_name: str, reason: str) -> RequestError:
    return RequestError(
        Code.BAD_CONSTRAINT, f"{input_name} cannot be enforced: {reason}. Change or simplify it."
    )


def reason_in(report: str) -> str:
    """The one line of llguidance's report that says why. The others quote the grammar."""
    lines = report.strip().splitlines() or ["no reason is known"]
    line = next((line for line in lines if line.startswith("error: ")), lines[0])
    if "NoExtension" in line:
        return "no text can satisfy it"
    line = re.sub(r'^error: |^at \d+\(\d+\): | ".*" \(in regex\)', "", line)
    return line[:_MAX_REASON].rstrip(". ")


class GrammarMatcher:
    """Implements `engine.request.Matcher`."""

    def __init__(self, compiled: LLMatcher, input_name: str, num_end_ids: int) -> None:
        self._matcher = compiled.deep_copy()
        self._input_name = input_name
        self._mask: Ints | None = None
        first_mask = self.allowed()  # Here, so that it costs the engine's thread nothing.
        # llguidance stops only after a token, even where the one match is the empty text.
        self._is_only_empty = self._matcher.is_accepting() and (
            np.count_nonzero(np.unpackbits(first_mask.view(np.uint8))) <= num_end_ids
        )

    def allowed(self) -> Ints:
        if self._mask is None:
            self._mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.int32)
            self._check()
        return self._mask

    def accept(self, token_id: int) -> None:
        self._mask = None
        self._matcher.consume_token(token_id)
        self._check()

    def is_complete(self) -> bool:
        if not self._matcher.is_stopped() and self._matcher.is_accepting():
            self.allowed()  # Only the mask shows that no token can follow.
        return bool(self._is_only_empty or self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            # llguidance's own words may quote the output.
            raise bad_constraint(
                self._input_name, "it is too complex to follow, or no token can continue the output"
            )
