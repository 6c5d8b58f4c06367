"""Layers that torch calls one by one. Each is a short program, between a copy in and a copy out."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_int32, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.attention import AttentionLayers
from tokenmill.backends.cpu.launcher import Arguments, Launcher
from tokenmill.backends.cpu.linear import activation_fields, pack_linear
from tokenmill.backends.cpu.paths import KernelPath
from tokenmill.backends.cpu.program import Buffers, assemble, to_segments
from tokenmill.backends.cpu.runtime import Runtime, require
from tokenmill.backends.cpu.tape import Entry, Tape, Value
from tokenmill.backends.protocol import Embedding, Linear, Stack
from tokenmill.backends.specs import Activation, AttentionSpec
from tokenmill.backends.step import Batch, SamplingMetadata, StepLimits, Token
from tokenmill.weights.weight import AnyWeight

_MAX_CHOICES = 4096


@dataclass(frozen=True, slots=True)
class _PagedLayers:
    layers: Sequence[Linear]
    page_bytes: int
    attentions: AttentionLayers

    def open(self, num_pages: int) -> None:
        self.attentions.open(num_pages, num_pages)


class CpuEager:
    def __init__(self, runtime: Runtime, path: KernelPath, limits: StepLimits) -> None:
        self._runtime, self._path, self._limits = runtime, path, limits
        self._buffers: Buffers = defaultdict(list)
        self._run = runtime.function("run", None, c_void_p, c_int32, c_void_p)
        self._ids = np.zeros(limits.max_tokens, np.int32)
        arguments = Arguments()
        self._plain_step = cache(lambda num_rows: arguments.step(self._plain_batch(num_rows), 0))
        self._running_steps: dict[int, bytes] = {}
        """The one step that runs, by its number of rows."""
        self._sampler = cache(self._new_sampler)

    def function(self, layers: Linear, width: int) -> Linear:
        return self._function(layers, width, self._plain_step)

    def _function(self, layers: Any, width: int, step_of: Callable[[int], bytes]) -> Linear:
        x = Value(tape := Tape(), width)
        ops = self._assemble(layers(tape.record(Kind.SELECT, None, None, x)))
        source, result, count = ops[0].in_, ops[-1].out, len(ops)
        source.stride = source.width = width
        run, most, out_width = self._run, len(self._ids), result.width

        def call(x: Tensor) -> Tensor:
            shape = x.shape
            if shape[-1] != width:
                raise ValueError(f"A layer that takes {width} numbers was given {shape[-1]}.")
            if x.dtype is not torch.float32:
                return call(x.float()).to(x.dtype)
            x, out = x.contiguous(), x.new_empty((*shape[:-1], out_width))
            source.data, result.data, left = x.data_ptr(), out.data_ptr(), x.numel() // width
            while left > most:
                run(ops, count, step_of(most))
                source.data += 4 * most * width
                result.data += 4 * most * out_width
                left -= most
            run(ops, count, step_of(left))
            return out

        return call

    def lookup(self, embedding: Embedding) -> Linear:
        rows: Any = embedding(Tape())
        ops = self._assemble(rows)

        def look_up(ids: Tensor) -> Tensor:
            out, most = torch.empty(len(ids), rows.width, dtype=torch.float32), len(self._ids)
            for first in range(0, len(ids), most):
                part = ids[first : first + most].numpy()
                self._ids[: len(part)], ops[-1].out.data = part, out[first].data_ptr()
                self._run(ops, len(ops), self._plain_step(len(part)))
            return out

        return look_up

    def stack(self, weights: Iterable[AnyWeight], count: int) -> Stack:
        runtime = self._runtime
        packed = [pack_linear(runtime, self._path, each) for each in weights]
        matrices = (c_void_p * count)(*(each.address for each in packed))
        prepare = runtime.function("prepare_stack", c_bool, c_void_p, c_int32, c_int32)
        require(prepare(matrices, count, _MAX_CHOICES))
        types = c_void_p, c_int32, *[c_void_p] * 4, *[c_int32] * 4
        run = runtime.function("multiply_stack", None, *types)
        width, num_outputs = packed[0].num_inputs, packed[0].num_outputs

        def multiply(
            x: Tensor, ids: Tensor, weights: Tensor | None = None, gate: Activation | None = None
        ) -> Tensor:
            (num_rows, top_k), rows = ids.shape, x.float().contiguous()
            per_row, per_sum = top_k if len(x) == num_rows else 1, 1 if weights is None else top_k
            if x.shape != (num_rows * top_k // per_row, width):
                raise ValueError(f"{ids.shape} matrices of {width} columns were given {x.shape}.")
            out_width, ids = num_outputs // (2 if gate else 1), ids.long().contiguous()
            out = rows.new_empty((num_rows * top_k // per_sum, out_width))
            shares = None if weights is None else weights.view_as(ids).float().contiguous()
            total, most = num_rows * top_k, _MAX_CHOICES - _MAX_CHOICES % top_k
            for first in range(0, total, most):
                addresses = (
                    rows.data_ptr() + 4 * width * (first // per_row),
                    ids.data_ptr() + 8 * first,
                    None if shares is None else shares.data_ptr() + 4 * first,
                    out.data_ptr() + 4 * out_width * (first // per_sum),
                )
                sizes = min(most, total - first), per_row, per_sum
                run(matrices, count, *addresses, *sizes, activation_fields(gate)[0])
            return out.to(x.dtype)

        return multiply

    def attention(self, specs: Sequence[AttentionSpec]) -> _PagedLayers:
        attentions = AttentionLayers(self._runtime, self._path)

        def add(spec: AttentionSpec) -> Linear:
            layer = attentions.add(spec, None)
            width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
            return self._function(
                lambda x: layer(x, x.tape), width, self._running_steps.__getitem__
            )

        layers = [*map(add, specs)]
        page_bytes = attentions.pages.stride + attentions.window_pages.stride
        return _PagedLayers(layers, page_bytes, attentions)

    def sample(self, logits: Tensor, samples: Sequence[SamplingMetadata]) -> list[Token]:
        logits = logits.float().contiguous()
        source, launch = self._sampler(logits.shape[1])
        source.data = logits.data_ptr()
        return launch(self._plain_batch(len(logits)), samples)()

    @contextmanager
    def running(self, batch: Batch | None = None) -> Iterator[None]:
        self._runtime.check_open()
        arguments = Arguments()
        if batch:
            rows = np.arange(len(batch.token_ids), dtype=np.int32)
            bare = Batch(batch.token_ids, batch.positions, batch.row_starts, batch.page_table, rows)
            self._running_steps[len(rows)] = arguments.step(bare, 0)
        try:
            with self._runtime.turn:
                yield
        finally:
            self._running_steps.clear()

    def _new_sampler(self, width: int) -> tuple[abi.Rows, Launcher]:
        logits = Value(tape := Tape(), width)
        limits = replace(self._limits, max_tokens=self._limits.max_logit_rows)
        program = assemble(tape.record(Kind.SELECT, None, None, logits), self._runtime, limits)
        (ops,) = program.plain
        assert isinstance(ops, ctypes.Array)
        ops[0].in_.stride = ops[0].in_.width = width
        return ops[0].in_, Launcher(self._runtime, program, limits)

    def _assemble(self, result: Value) -> ctypes.Array[abi.Op]:
        """The copies are selections of every row, since only those touch no padding."""
        entries = [*result.tape.entries, Entry(Kind.SELECT, None, result, None)]
        (ops,) = to_segments(entries, self._runtime, self._limits, self._buffers)
        assert isinstance(ops, ctypes.Array)
        ops[-1].out.stride = ops[-1].out.width = result.width
        return ops

    def _plain_batch(self, num_rows: int) -> Batch:
        rows, starts = np.arange(num_rows, dtype=np.int32), np.array([0, num_rows], np.int32)
        return Batch(self._ids[:num_rows], rows, starts, np.zeros((1, 0), np.int32), rows)
