"""Replays an encoder's forward function, in stages. kernels/encoder.c says what those are."""

import ctypes
from collections import defaultdict
from ctypes import c_bool, c_double, c_int32, c_void_p
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.fusion import fuse
from tokenmill.backends.cpu.launcher import Arguments
from tokenmill.backends.cpu.program import place_values, to_parts
from tokenmill.backends.cpu.runtime import Runtime, floats_at
from tokenmill.backends.cpu.tape import Entry, Tape, Value
from tokenmill.backends.protocol import Pause
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import Batch

_ROWS_PER_THREAD = 144
"""So many rows of a small model's activations fit a core's L2 cache. A multiple of 16, to which
the kernels round a block up."""
_UNLIMITED = 1 << 30
_SLICE_SECONDS = 0.02
_SHARE_OF_WAIT = 0.5
"""Beside a model that is generating, an encoder runs for this share of the time that it waited."""


class PackedAttentions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.keep_table = cache(runtime.keep_floats)

    def add(self, spec: AttentionSpec) -> Any:
        runtime, rotary, bias = self._runtime, spec.rotary, spec.distance_bias
        reach = spec.window - 1 if spec.window else _UNLIMITED
        fields = abi.PackedAttention(
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            before=reach,
            after=reach if spec.is_bidirectional else 0,
            num_rotary_pairs=rotary.cos.shape[1] if rotary else 0,
            max_distance=0 if bias is None else bias.shape[1] // 2,
            scale=spec.scale,
            cos=rotary and self.keep_table(rotary.cos),
            sin=rotary and self.keep_table(rotary.sin),
            distance_bias=self.keep_table(bias),
            query_norm=spec.query_norm and runtime.keep_norm(spec.query_norm),
            key_norm=spec.key_norm and runtime.keep_norm(spec.key_norm),
        )
        layer = runtime.keep(fields)

        def attend(qkv: Value, tape: Tape) -> Value:
            qkv.check_width((spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
            return tape.record(Kind.PACKED, layer, qkv, qkv.like(spec.num_heads * spec.head_dim))

        return attend


@dataclass(frozen=True, slots=True)
class _Program:
    stages: ctypes.Array[abi.EncoderStage]
    result: abi.Rows


class EncoderLauncher:
    def __init__(self, runtime: Runtime, hidden: Value, max_rows: int, num_threads: int) -> None:
        self._runtime, self._max_rows = runtime, max_rows
        self._block_rows = _ROWS_PER_THREAD * max(2, num_threads)
        self._given_width = hidden.tape.given_width
        entries = fuse(hidden.tape.entries)
        # The second is for a step that runs in a pause of the first. Unused, it takes no memory.
        self._free = [self._assemble(entries, hidden) for _ in range(2)]
        arguments = c_void_p, c_int32, c_int32, c_void_p, c_void_p, c_double
        self._run = runtime.function("encode", c_bool, *arguments)

    def __call__(self, batch: Batch, pause: Pause) -> NDArray[np.float32]:
        if len(batch.token_ids) > self._max_rows:
            raise ValueError("The step is larger than the encoder was compiled for.")
        arguments, progress = Arguments(), abi.Progress()
        step = arguments.step(batch, self._given_width)
        program = self._free.pop()
        try:
            while not self._advance(program, step, progress):
                pause()
            return floats_at(program.result, len(batch.logit_rows)).copy()
        finally:
            self._free.append(program)

    def _advance(self, program: _Program, step: bytes, progress: abi.Progress) -> bool:
        self._runtime.check_open()
        with self._runtime.turn as waited:
            seconds = waited * _SHARE_OF_WAIT or _SLICE_SECONDS
            stages, where = program.stages, ctypes.byref(progress)
            return bool(self._run(stages, len(stages), self._block_rows, step, where, seconds))

    def _assemble(self, entries: list[Entry], hidden: Value) -> _Program:
        stages = [list(stage) for _, stage in groupby(entries, _kind_of_stage)]
        spanning = {hidden}
        for stage in stages:
            spanning |= {v for entry in stage for v in entry.inputs} - {e.result for e in stage}

        def num_rows(value: Value) -> int:
            return self._max_rows if value in spanning else self._block_rows

        places = place_values(entries, self._runtime, num_rows, defaultdict(list), spanning)
        if not all(isinstance(entry.action, Kind) for entry in entries):
            raise ValueError("An encoder cannot be split over ranks.")
        ops = (part for part in to_parts(entries, places) if isinstance(part, abi.Op))
        kept = []
        for stage in stages:
            array = (abi.Op * len(stage))(*(next(ops) for _ in stage))
            self._runtime.prepare(array, self._block_rows)
            kept.append(abi.EncoderStage(self._runtime.keep(array), len(array)))
        return _Program((abi.EncoderStage * len(kept))(*kept), places[hidden])


def _kind_of_stage(entry: Entry) -> tuple[bool, bool]:
    return entry.action == Kind.PACKED, entry.is_on_logit_rows
