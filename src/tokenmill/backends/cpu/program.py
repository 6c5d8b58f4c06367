"""Turns a tape into what the kernels run: arrays of ops, with memory for their activations."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import groupby

from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.fusion import fuse
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Entry, Value
from tokenmill.backends.step import StepLimits


@dataclass(frozen=True, slots=True)
class Exchange:
    function: Callable[[Tensor], Tensor]
    source: abi.Rows
    result: abi.Rows
    is_on_logit_rows: bool


Segment = ctypes.Array[abi.Op] | Exchange

_Places = dict[Value | None, abi.Rows]
Buffers = defaultdict[tuple[bool, bool, int, int], list[int]]
"""The addresses for each layout."""


@dataclass(frozen=True, slots=True)
class Program:
    """The two lists give a row without an adapter the same bits."""

    plain: list[Segment]
    adapted: list[Segment]
    """For steps in which some sequence has an adapter. Other steps pay nothing for them."""
    num_adapter_slots: int
    given_width: int


def assemble(logits: Value, runtime: Runtime, limits: StepLimits) -> Program:
    entries = [*logits.tape.entries, Entry(Kind.SAMPLE, None, logits, None)]
    loras = [entry.layer for entry in entries if entry.action == Kind.LORA and entry.layer]
    buffers: Buffers = defaultdict(list)  # A step runs one list or the other, so they share.
    plain = to_segments(_without_adapters(entries), runtime, limits, buffers)
    return Program(
        plain,
        to_segments(entries, runtime, limits, buffers) if loras else plain,
        min((abi.Lora.from_address(layer).num_slots for layer in loras), default=0),
        logits.tape.given_width,
    )


def _without_adapters(entries: list[Entry]) -> list[Entry]:
    return [
        replace(entry, second=None if entry.action == Kind.MATMUL else entry.second)
        for entry in entries
        if entry.action != Kind.LORA
    ]


def to_segments(
    entries: list[Entry], runtime: Runtime, limits: StepLimits, buffers: Buffers
) -> list[Segment]:
    def num_rows(value: Value) -> int:
        return limits.max_logit_rows if value.is_on_logit_rows else limits.max_tokens

    entries = fuse(entries)
    parts = to_parts(entries, place_values(entries, runtime, num_rows, buffers))
    segments: list[Segment] = []
    for _, group in groupby(parts, key=type):
        alike = list(group)
        segments += (part for part in alike if isinstance(part, Exchange))
        if ops := [part for part in alike if isinstance(part, abi.Op)]:
            array = (abi.Op * len(ops))(*ops)
            runtime.prepare(array, limits.max_tokens)
            segments.append(array)
    return segments


def place_values(
    entries: list[Entry],
    runtime: Runtime,
    num_rows: Callable[[Value], int],
    buffers: Buffers,
    spanning: Container[Value] = (),
) -> _Places:
    """Reuses a value's memory after its last reader, so all layers share a few warm buffers.

    Only for a value of the same layout: ops that are chained work on different rows at once.
    """
    last_reader = {value: entry for entry in entries for value in entry.inputs}
    spare = deepcopy(buffers)
    layouts = {}
    places: _Places = {None: abi.Rows()}
    for entry in entries:
        if value := entry.result:
            max_rows, spans_step = num_rows(value), value in spanning
            # The extra vector also keeps rows from falling into the same cache sets.
            stride = abi.round_up(value.width, abi.ROW_ALIGN) + abi.MAX_LANES
            floats = max_rows * stride
            if value.encoded_for:
                stride, floats = 0, runtime.encoded_floats(value.encoded_for, max_rows)
            layouts[value] = layout = (value.is_on_logit_rows, spans_step, stride, floats)
            if spare[layout]:
                address = spare[layout].pop()
            else:
                buffers[layout].append(address := runtime.allocate(4 * floats))
            places[value] = abi.Rows(address, stride, value.width, value.encoded_for, spans_step)
        for value in entry.inputs:
            if last_reader[value] is entry:
                spare[layouts[value]].append(places[value].data)
    return places


def to_parts(entries: list[Entry], places: _Places) -> list[abi.Op | Exchange]:
    matrices = [entry.layer for entry in entries if entry.action == Kind.MATMUL]
    upcoming = iter(matrices[1:] + matrices[:1])
    return [_part(entry, places, upcoming) for entry in entries]


def _part(entry: Entry, places: _Places, upcoming: Iterator[int | None]) -> abi.Op | Exchange:
    values = (entry.source, entry.residual, entry.result, entry.second)
    is_on_logit_rows = entry.is_on_logit_rows
    if not isinstance(entry.action, Kind):
        return Exchange(entry.action, places[entry.source], places[entry.result], is_on_logit_rows)
    following = next(upcoming) if entry.action == Kind.MATMUL else None
    rows = (places[value] for value in values)
    return abi.Op(entry.action, is_on_logit_rows, entry.first_output, entry.layer, following, *rows)
