"""Records one run of a forward function as ops, and gives their activations memory."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.step import StepLimits


@dataclass(eq=False, slots=True)
class Value:
    """Stands in for an activation while the forward function is recorded."""

    tape: "Tape"
    width: int
    is_on_logit_rows: bool = False
    encoded_for: int | None = None
    """The matrix in whose number format it is, if it is not rows of floats."""
    rows: abi.Rows = field(default_factory=abi.Rows)


@dataclass(frozen=True, slots=True)
class Exchange:
    """A call back into Python, between two runs of ops."""

    function: Callable[[Tensor], Tensor]
    source: Value
    result: Value


Segment = ctypes.Array[abi.Op] | Exchange


@dataclass(frozen=True, slots=True)
class _Entry:
    kind: abi.Kind
    layer: int | None
    source: Value | None
    result: Value | None
    residual: Value | None


class Tape:
    def __init__(self) -> None:
        self._entries: list[_Entry | Exchange] = []

    def record(
        self,
        kind: abi.Kind,
        layer: int | None,
        source: Value | None,
        result: Value,
        residual: Value | None = None,
    ) -> Value:
        self._entries.append(_Entry(kind, layer, source, result, residual))
        return result

    def record_exchange(self, exchange: Exchange) -> Value:
        self._entries.append(exchange)
        return exchange.result

    def finish(self, logits: Value, runtime: Runtime, limits: StepLimits) -> list[Segment]:
        self._entries.append(_Entry(abi.Kind.SAMPLE, None, logits, None, None))
        self._place_values(runtime, limits)
        matrices = [
            entry.layer
            for entry in self._entries
            if isinstance(entry, _Entry) and entry.kind == abi.Kind.MATMUL
        ]
        upcoming = iter(matrices[1:] + matrices[:1])
        segments: list[Segment] = []
        for _, group in groupby(self._entries, key=type):
            entries = list(group)
            segments += (entry for entry in entries if isinstance(entry, Exchange))
            if ops := [_op(entry, upcoming) for entry in entries if isinstance(entry, _Entry)]:
                array = (abi.Op * len(ops))(*ops)
                runtime.prepare(array)
                segments.append(array)
        return segments

    def _place_values(self, runtime: Runtime, limits: StepLimits) -> None:
        """Reuses a value's memory after its last reader, so all layers share a few warm buffers.

        Only for a value of the same layout: ops that are chained work on different rows at once.
        """
        last_reader = {value: entry for entry in self._entries for value in _inputs(entry)}
        spare: dict[tuple[bool, int, int], list[int]] = defaultdict(list)
        layouts = {}
        for entry in self._entries:
            if value := entry.result:
                max_rows = limits.max_logit_rows if value.is_on_logit_rows else limits.max_tokens
                # The extra vector also keeps rows from falling into the same cache sets.
                stride = abi.round_up(value.width, abi.ROW_ALIGN) + abi.MAX_LANES
                floats = max_rows * stride
                if value.encoded_for:
                    stride, floats = 0, runtime.encoded_floats(value.encoded_for, max_rows)
                layouts[value] = layout = (value.is_on_logit_rows, stride, floats)
                address = spare[layout].pop() if spare[layout] else runtime.allocate(4 * floats)
                value.rows = abi.Rows(address, stride, value.width)
            for value in _inputs(entry):
                if last_reader[value] is entry:
                    spare[layouts[value]].append(value.rows.data)


def _inputs(entry: _Entry | Exchange) -> set[Value]:
    residual = entry.residual if isinstance(entry, _Entry) else None
    return {value for value in (entry.source, residual) if value}


def _op(entry: _Entry, upcoming: Iterator[int | None]) -> abi.Op:
    values = (entry.source, entry.residual, entry.result)
    return abi.Op(
        entry.kind,
        any(value.is_on_logit_rows for value in values if value),
        entry.layer,
        next(upcoming) if entry.kind == abi.Kind.MATMUL else None,
        *(value.rows if value else abi.Rows() for value in values),
    )
