"""The back end in plain torch, for a CPU or a GPU: slow, and easy to believe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.columns import measure_columns
from tokenmill.backends.machine import (
    affordable_host_pages,
    compute_dtype,
    device_errors,
    free_device_bytes,
)
from tokenmill.backends.protocol import (
    Activation,
    Attention,
    AttentionSpec,
    Embedding,
    Forward,
    Launch,
    Layout,
    Linear,
    Norm,
    NormWeights,
    Rotary,
)
from tokenmill.backends.sampler import sample
from tokenmill.backends.step import (
    PAGE_SIZE,
    Batch,
    PendingTokens,
    Samples,
    StepLimits,
    resolve_samples,
)
from tokenmill.weights.weight import Weight, WeightFormat

_ACTIVATIONS: dict[Activation | None, Linear] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_SCORES_AT_ONCE = 1 << 24
"""Bounds attention's temporaries, whatever the context."""
_GPU_CACHE_SHARE = 0.7


@dataclass(frozen=True, slots=True)
class _Step:
    batch: Batch
    token_ids: Tensor
    positions: Tensor
    slots: list[Tensor]
    """For each sequence, where each of its positions lies in the cache."""


class _Matrix:
    """A weight of `[out, in]`; in int8, with one scale for each output."""

    def __init__(self, weight: Weight, device: torch.device, is_table: bool = False) -> None:
        values = weight.values.to(device)
        self._dtype = compute_dtype(torch.bfloat16, device)
        self._scales: Tensor | None = None
        self._means: Tensor | float = 0.0
        self._spreads: Tensor | float = 1.0
        if weight.format == "int8":
            if is_table:
                self._means, self._spreads = measure_columns(values)
            values = (values.float() - self._means) / self._spreads
            self._scales = values.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
            self._values = (values / self._scales).round().to(torch.int8).contiguous()
        else:
            self._values = values.to(self._dtype, copy=True).contiguous()

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        if self._scales is None:
            return self._values[rows]
        evened = self._values[rows] * self._scales[rows]
        return (evened * self._spreads + self._means).to(self._dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self._dtype), self[:]).float()


@dataclass(frozen=True, slots=True)
class _Head:
    matrix: _Matrix
    soft_cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        return _soft_cap(self.matrix(x), self.soft_cap)


class _Attention:
    def __init__(self, spec: AttentionSpec, place: Callable[[Tensor], Tensor]) -> None:
        self.spec = spec
        self.cache = torch.empty(0)
        """`[keys or values, slot, head, dimension]`."""
        self._place = place

    def __call__(self, qkv: Tensor, step: _Step) -> Tensor:
        spec = self.spec
        queries, keys, values = qkv.unflatten(1, (-1, spec.head_dim)).split(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        queries = self._prepare(queries, spec.query_norm, step.positions)
        keys = self._prepare(keys, spec.key_norm, step.positions)
        fresh = torch.stack([keys, values]).to(self.cache.dtype)
        results = []
        for slots, (start, end) in zip(step.slots, pairwise(step.batch.row_starts), strict=True):
            self.cache[:, slots[start - end :]] = fresh[:, start:end]
            seen = self.cache[:, slots].float()
            size = max(1, _SCORES_AT_ONCE // (len(slots) * spec.num_heads))
            for first in range(start, end, size):
                rows = slice(first, min(first + size, end))
                results.append(self._attend(queries[rows], step.positions[rows], *seen))
        return torch.cat(results)

    def _prepare(self, heads: Tensor, norm: NormWeights | None, positions: Tensor) -> Tensor:
        if norm:
            heads = _normalize(heads, self._place(norm.weight), norm.eps)
        rotary: Rotary | None = self.spec.rotary
        if not rotary:
            return heads
        cos, sin = (self._place(table)[positions, None] for table in (rotary.cos, rotary.sin))
        n = cos.shape[-1]
        low, high, rest = heads[..., :n], heads[..., n : 2 * n], heads[..., 2 * n :]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    def _attend(self, queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        spec = self.spec
        grouped = queries.unflatten(1, (spec.num_kv_heads, -1))
        scores = _soft_cap(
            torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale, spec.soft_cap
        )
        distance = positions[:, None] - torch.arange(len(keys), device=keys.device)
        hidden = (distance < 0) | (distance >= (spec.window or len(keys)))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=-1)
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


class ReferenceBackend:
    """Activations are float32. So are weights and cache on a CPU; a GPU keeps those in 16 bits."""

    name = "reference"

    def __init__(self, device: torch.device | str = "cpu", remark: str = "") -> None:
        self.device = torch.device(device)
        self._dtype = compute_dtype(torch.bfloat16, self.device)
        self.description = f"plain torch on {self.device}{remark}"
        self.limits = StepLimits(
            max_tokens=512,
            max_sequences=64,
            max_logit_rows=64,
            free_rows=8,
            has_lazy_pages=self.device.type == "cpu",
        )
        self._attentions: list[_Attention] = []
        self._place_once = cache(self._place)

    def layout(self, weight_format: WeightFormat) -> Layout:
        return Layout.of(torch.int8 if weight_format == "int8" else self._dtype)

    def free_bytes(self) -> int:
        return free_device_bytes(self.device)

    def linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        matrix, activate = _Matrix(weight, self.device), _ACTIVATIONS[activation]
        shift = 0.0 if bias is None else self._place(bias)
        return lambda x: activate(matrix(x) + shift)

    def gated_linear(self, gate: Weight, up: Weight, activation: Activation) -> Linear:
        gating, lifting = self.linear(gate, activation=activation), self.linear(up)
        return lambda x: gating(x) * lifting(x)

    def head(self, weight: Weight, soft_cap: float | None = None) -> Linear:
        return _Head(_Matrix(weight, self.device, is_table=True), soft_cap)

    def embedding(
        self, table: Weight | Linear, scale: float = 1.0, positions: Tensor | None = None
    ) -> Embedding:
        head = self.head(table) if isinstance(table, Weight) else table
        assert isinstance(head, _Head)
        matrix = head.matrix
        learned = None if positions is None else self._place(positions)

        def embed(step: _Step) -> Tensor:
            ids = step.token_ids.clamp(0, len(matrix) - 1)
            x = matrix[ids].float() * scale * (ids == step.token_ids)[:, None]
            for row, given in step.batch.embeddings:
                x[row : row + len(given)] = given.to(x)
            return x if learned is None else x + learned[step.positions]

        return embed

    def norm(self, weights: NormWeights) -> Norm:
        weight, eps, centered = self._place(weights.weight), weights.eps, weights.centered
        shift = 0.0 if weights.bias is None else self._place(weights.bias)

        def add_and_normalize(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            total = x if residual is None else x + residual
            spread = total - total.mean(dim=-1, keepdim=True) if centered else total
            return _normalize(spread, weight, eps) + shift, total

        return add_and_normalize

    def attention(self, spec: AttentionSpec) -> Attention:
        self._attentions.append(_Attention(spec, self._place_once))
        return self._attentions[-1]

    def logit_rows(self, x: Tensor, step: _Step) -> Tensor:
        return x[step.batch.logit_rows.tolist()]

    def collective(self, exchange: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return exchange(x)

    def check(self, vocab_size: int) -> str | None:
        """This back end is the definition."""
        return None

    def affordable_pages(self, forward: Forward, context_length: int) -> int:
        numbers = sum(2 * each.spec.num_kv_heads * each.spec.head_dim for each in self._attentions)
        token_bytes = numbers * self._dtype.itemsize
        if self.device.type == "cpu":
            return affordable_host_pages(token_bytes)
        return int(self.free_bytes() * _GPU_CACHE_SHARE) // (token_bytes * PAGE_SIZE)

    def compile(self, forward: Forward, num_pages: int, context_length: int) -> Launch:
        for layer in self._attentions:
            shape = (2, num_pages * PAGE_SIZE, layer.spec.num_kv_heads, layer.spec.head_dim)
            layer.cache = torch.empty(shape, dtype=self._dtype, device=self.device)

        @torch.no_grad()
        def launch(batch: Batch, samples: Samples) -> PendingTokens:
            with device_errors():
                tokens = sample(forward(self._step(batch)), resolve_samples(batch, samples))
            return lambda: tokens

        return launch

    def close(self) -> None:
        """There are no threads of ours to end."""

    def _step(self, batch: Batch) -> _Step:
        token_ids, positions, page_table = (
            torch.tensor(array, dtype=torch.long, device=self.device)
            for array in (batch.token_ids, batch.positions, batch.page_table)
        )
        within = torch.arange(PAGE_SIZE, device=self.device)
        all_slots = (page_table[:, :, None] * PAGE_SIZE + within).flatten(1)
        lengths = batch.positions[batch.row_starts[1:] - 1] + 1
        slots = [row[:length] for row, length in zip(all_slots, lengths, strict=True)]
        return _Step(batch, token_ids, positions, slots)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32, copy=True)


def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap
