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
from tokenmill.backends.cuda.kernels.rowwise import apply_columns, cap_in_place
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import AttentionSpec, BackendOptions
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
        self._device = device
        self._batch_invariant = options.batch_invariant
        self._bias = None if bias is None else device.upload(bias, device.card.dtype)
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

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        device, dtype = self._device, dtype or x.dtype
        if self.scales is None and not self._batch_invariant:
            return device.matmul(x, self.values, self._bias, dtype)
        shifts = None
        if self.columns is not None:
            x, shifts = apply_columns(device, x, self.columns)
        return matmul(
            device, x, self.values, self.scales, self._bias, shifts, dtype, self._batch_invariant
        )

    def _load(self, rows: slice, chunk: Tensor) -> None:
        # Sent as it is and converted there, which is far quicker than on the host.
        chunk = chunk.contiguous().to(self._device.where)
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
class Head:
    device: Device
    matrix: Matrix
    soft_cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.matrix(x, torch.float32)
        if self.soft_cap is not None:
            cap_in_place(self.device, logits, self.soft_cap)
        return logits[:, : self.matrix.num_outputs]


class PagedAttention:
    def __init__(self, device: Device, spec: AttentionSpec, split_keys: int) -> None:
        """The tensors of `spec` are on the device."""
        self.spec = spec
        self._device = device
        self._split_keys = split_keys
        self._cache_cell = device.empty(1, dtype=torch.int64).zero_()

    @property
    def numbers_per_page(self) -> int:
        return self.spec.num_kv_heads * 2 * PAGE_SIZE * self.spec.head_dim

    def use_cache(self, cache: Tensor) -> None:
        """The caller keeps `cache` alive: only its address is stored."""
        self._device.copy(self._cache_cell, torch.tensor([cache.data_ptr()], device="cpu"))

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        queries = rotate_and_cache(self._device, self.spec, self._cache_cell, qkv, step)
        return attend(self._device, self.spec, self._split_keys, self._cache_cell, queries, step)
