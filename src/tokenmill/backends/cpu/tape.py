"""Records one run of a forward function."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokenmill.backends.cpu.abi import Kind


@dataclass(eq=False, slots=True)
class Value:
    """Stands in for an activation while the forward function is recorded."""

    tape: "Tape"
    width: int
    is_on_logit_rows: bool = False
    encoded_for: int | None = None
    """The matrix in whose number format it is, if it is not rows of floats."""

    def like(self, width: int) -> "Value":
        """Floats for the same rows."""
        return Value(self.tape, width, self.is_on_logit_rows)

    def check_width(self, width: int) -> None:
        if self.width != width:
            raise ValueError(f"A layer that takes {width} numbers was given {self.width}.")


@dataclass(eq=False, slots=True)
class Entry:
    """An op, or a function that is called back in Python between two runs of ops."""

    action: Kind | Callable[[Tensor], Tensor]
    layer: int | None
    source: Value | None
    result: Value | None
    residual: Value | None = None
    second: Value | None = None
    first_output: int = 0
    """For both, see `Op` in kernels/abi.h."""

    @property
    def inputs(self) -> set[Value]:
        return {value for value in (self.source, self.residual, self.second) if value}

    @property
    def is_on_logit_rows(self) -> bool:
        return any(value.is_on_logit_rows for value in (*self.inputs, self.result) if value)


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.given_width = 0
        """How wide `Batch.embeddings` must be, for the layers that read them."""

    def record(
        self,
        action: Kind | Callable[[Tensor], Tensor],
        layer: int | None,
        source: Value | None,
        result: Value,
        residual: Value | None = None,
        second: Value | None = None,
        first_output: int = 0,
    ) -> Value:
        self.entries.append(Entry(action, layer, source, result, residual, second, first_output))
        return result
