"""Layers that torch calls one by one, outside any graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.experts import grouped_matmul, weighted_sum
from tokenmill.backends.cuda.kernels.grouping import group
from tokenmill.backends.cuda.kernels.rowwise import activate, reorder
from tokenmill.backends.cuda.records import NONE, ROW, Step, words_in
from tokenmill.backends.cuda.trials import RowwiseTrial, Trial
from tokenmill.backends.protocol import Embedding, Linear, Stack
from tokenmill.backends.reference.rows import activate as activate_in_torch
from tokenmill.backends.sampler import sample
from tokenmill.backends.specs import Activation, AttentionSpec
from tokenmill.backends.step import Batch, SamplingMetadata, Token
from tokenmill.weights.weight import AnyWeight

_TRIAL_CHOICES = 2


@dataclass(frozen=True, slots=True)
class _Stack:
    device: Device
    weight: DeviceWeight
    count: int
    batch_invariant: bool

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor | None = None, gate: Activation | None = None
    ) -> Tensor:
        device, weight = self.device, self.weight
        if not len(x):
            return x.new_empty(0, weight.width // (2 if gate else 1))
        # As one column, a row's ids need not be distinct.
        choices = ids.reshape(-1, 1).clamp(0, self.count - 1).int()
        rows, out = x.to(device.card.dtype).contiguous(), device.empty(len(choices), weight.width)
        if weight.orders is not None:
            rows = reorder(device, rows, weight.orders, choices)
        groups, per_row = group(device, choices, self.count), len(out) // len(rows)
        grouped_matmul(device, out, rows, per_row, weight, groups, self.batch_invariant)
        if gate:
            out = activate(device, out, gate, gated=True)
        if weights is not None:
            out = weighted_sum(device, out, weights.float().contiguous())
        return out.to(x.dtype)

    def trial(self) -> Trial:
        gate: Activation | None = None if self.weight.width % 2 else "silu"

        def ids_for(x: Tensor) -> Tensor:
            choices = torch.arange(len(x) * _TRIAL_CHOICES, device=x.device)
            return (choices * 5 // 3 % self.count).view(len(x), -1)

        def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
            return [replace(self, device=device)(x, ids := ids_for(x), 1 + ids % 3, gate)]

        def expect(x: Tensor, batch: Batch) -> list[Tensor]:
            ids = ids_for(x)
            out = x.new_zeros(*ids.shape, self.weight.width)
            for index in ids.unique().tolist():
                rows, ranks = torch.where(ids == index)
                out[rows, ranks] = self.weight.matrix(index).multiply_in_float32(x[rows])
            if gate:
                out = activate_in_torch(gate, *out.chunk(2, dim=2))
            return [(out * (1 + ids % 3)[..., None]).sum(dim=1)]

        name = f"the stack of {self.count} matrices"
        return RowwiseTrial(name, self.weight.variant, self.weight.depth, launch, expect)


@dataclass(frozen=True, slots=True)
class CudaEager:
    device: Device
    batch_invariant: bool
    add_trial: Callable[[Trial], None]

    def function(self, layers: Linear, width: int) -> Linear:
        dtype = self.device.card.dtype

        def call(x: Tensor) -> Tensor:
            rows = x.reshape(-1, width).to(dtype).contiguous()
            out = layers(rows) if len(rows) else layers(rows.new_zeros(1, width))[:0]
            return out.to(x.dtype).reshape(*x.shape[:-1], out.shape[1])

        return call

    def lookup(self, embedding: Embedding) -> Linear:
        def look_up(ids: Tensor) -> Tensor:
            rows = self.device.empty(len(ids), words_in(ROW), dtype=torch.int32).fill_(NONE)
            rows[:, 0] = ids
            # With nothing carried or given, the kernel reads only the rows' ids.
            return embedding(SimpleNamespace(rows=rows, words=rows, results=rows))

        return look_up

    def stack(self, weights: Iterable[AnyWeight], count: int) -> Stack:
        stack = None
        for index, weight in enumerate(weights):
            stack = stack or DeviceWeight.like(self.device, weight, weight.shape[0], count)
            stack.load(self.device, index * stack.width, weight)
        assert stack
        layer = _Stack(self.device, stack, count, self.batch_invariant)
        self.add_trial(layer.trial())
        return layer

    def attention(self, specs: Sequence[AttentionSpec]) -> None:
        return None

    def sample(self, logits: Tensor, samples: Sequence[SamplingMetadata]) -> list[Token]:
        return sample(logits, samples)

    @contextmanager
    def running(self, batch: Batch | None = None) -> Iterator[None]:
        with self.device.active():
            yield
            self.device.record_event()()
