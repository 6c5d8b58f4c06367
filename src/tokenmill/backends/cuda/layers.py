"""The layers that hold something on the card: weights, or a share of the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.backends.columns import measure_columns
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.attention import attend
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.kernels.rotary import rotate_and_cache
from tokenmill.backends.cuda.kernels.rowwise import activate, apply_columns, cap_in_place, embed
from tokenmill.backends.cuda.planning import TaskPlanner, Tiles
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import Activation, AttentionSpec, BackendOptions
from tokenmill.backends.step import PAGE_SIZE
from tokenmill.weights.weight import Weight, shared_format

_NUMBERS_AT_ONCE = 1 << 24
"""Bounds the temporaries of loading."""
_VOCAB_MULTIPLE = 16
"""cuBLAS has no fast kernel for an odd width, such as GPT-2's 50257."""


class Matrix:
    """Weights of `[out, in]`, stacked from `parts`. In int8, each output has a scale.

    A `table` is one part, with a row for each token. In int8 its columns are first evened out.
    """

    def __init__(
        self,
        device: Device,
        options: BackendOptions,
        parts: Sequence[Weight],
        bias: Tensor | None = None,
        table: bool = False,
    ) -> None:
        self._batch_invariant = options.batch_invariant
        self.bias = None if bias is None else device.upload(bias, device.card.dtype)
        floats = [part.values.detach() for part in parts]
        self.num_outputs, depth = sum(map(len, floats)), parts[0].shape[1]
        height = self.num_outputs + (-self.num_outputs % _VOCAB_MULTIPLE if table else 0)
        chunks = [c for part in floats for c in part.split(_NUMBERS_AT_ONCE // depth)]
        is_int8 = shared_format(parts) == "int8"
        self.values = device.empty(height, depth, dtype=torch.int8 if is_int8 else None)
        self.values[self.num_outputs :].zero_()
        self.scales = device.empty(height, dtype=torch.float32).zero_() if is_int8 else None
        self.columns = device.upload(_columns_of(*floats)) if is_int8 and table else None
        """`[mean or spread, in]`: a weight is `value * scale * spread + mean`."""
        done = 0
        for chunk in chunks:
            self._load(slice(done, done + len(chunk)), chunk)
            done += len(chunk)

    def multiply(self, device: Device, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self.scales is None and not self._batch_invariant:
            return device.matmul(x, self.values, self.bias, dtype)
        shifts = None
        if self.columns is not None:
            x, shifts = apply_columns(device, x, self.columns)
        return matmul(
            device, x, self.values, self.scales, self.bias, shifts, dtype, self._batch_invariant
        )

    def in_float32(self, rows: Tensor | slice) -> Tensor:
        """The weights that some rows stand for."""
        weights = self.values[rows].float()
        if self.scales is not None:
            weights *= self.scales[rows, None]
        return weights if self.columns is None else weights * self.columns[1] + self.columns[0]

    def multiply_in_float32(self, x: Tensor) -> Tensor:
        """Without our kernels, for checking them."""
        size = _NUMBERS_AT_ONCE // x.shape[1]
        chunks = (slice(first, first + size) for first in range(0, len(self.values), size))
        out = torch.cat([x @ self.in_float32(rows).T for rows in chunks], dim=1)
        return out if self.bias is None else out + self.bias

    def _load(self, rows: slice, chunk: Tensor) -> None:
        # Sent as it is and converted there, which is far quicker than on the host.
        chunk = chunk.contiguous().to(self.values.device)
        if self.scales is not None:
            chunk = chunk.float()
            if self.columns is not None:
                chunk = (chunk - self.columns[0]) / self.columns[1]
            self.scales[rows] = chunk.abs().amax(dim=1).clamp(min=1e-30) / 127
            chunk = (chunk / self.scales[rows, None]).round()
        self.values[rows] = chunk


def _columns_of(table: Tensor) -> Tensor:
    means, spreads = measure_columns(table)
    # Powers of two, at most 1: activations are scaled by them without rounding or overflow.
    spreads = (spreads / spreads.max()).log2().round().clamp(min=-8).exp2()
    return torch.stack([means, spreads])


@dataclass(frozen=True, slots=True)
class Dense:
    device: Device
    matrix: Matrix
    activation: Activation | None
    gated: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        x = self.matrix.multiply(self.device, x, x.dtype)
        return activate(self.device, x, self.activation, self.gated) if self.activation else x


@dataclass(frozen=True, slots=True)
class Head:
    device: Device
    matrix: Matrix
    soft_cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.matrix.multiply(self.device, x, torch.float32)
        if self.soft_cap is not None:
            cap_in_place(self.device, logits, self.soft_cap)
        return logits[:, : self.matrix.num_outputs]


@dataclass(frozen=True, slots=True)
class TokenEmbedding:
    device: Device
    matrix: Matrix
    scale: float
    positions: Tensor | None

    def __call__(self, step: Step) -> Tensor:
        matrix = self.matrix
        table = (matrix.values, matrix.scales, matrix.columns, matrix.num_outputs)
        return embed(self.device, step, *table, self.scale, self.positions)


@dataclass(slots=True)
class PagedAttention:
    device: Device
    spec: AttentionSpec
    """Its tensors are on the device."""
    tiles: Tiles
    planner: TaskPlanner
    cache_cell: Tensor

    @property
    def numbers_per_page(self) -> int:
        return self.spec.num_kv_heads * 2 * PAGE_SIZE * self.spec.head_dim

    def use_cache(self, cache: Tensor) -> None:
        """The caller keeps `cache` alive: only its address is stored."""
        self.device.copy(self.cache_cell, torch.tensor([cache.data_ptr()], device="cpu"))

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        device, spec, cell = self.device, self.spec, self.cache_cell
        queries = rotate_and_cache(device, spec, cell, qkv, step)
        return attend(device, spec, self.tiles, self.planner, cell, queries, step)
