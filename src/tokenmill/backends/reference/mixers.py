"""Attention, and what else is kept in the pages of the cache."""

import torch
from torch import Tensor

from tokenmill.backends.reference.rows import Place, normalize, soft_cap
from tokenmill.backends.reference.step import Step
from tokenmill.backends.specs import AttentionSpec, NormWeights

SCORES_AT_ONCE = 1 << 24
"""Bounds attention's temporaries, whatever the context."""


class KVCache:
    """`[keys or values, slot, head, dimension]`. A latent layer has only keys."""

    def __init__(self, spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> None:
        self.has_window = spec.window is not None
        self._is_int8 = spec.kv_cache_dtype == torch.int8
        self._head = (spec.num_kv_heads, spec.head_dim)
        self._dtype, self._device = torch.int8 if self._is_int8 else dtype, device
        head_bytes = spec.head_dim * self._dtype.itemsize + 4 * self._is_int8
        self._num_parts = 1 if spec.latent_dim else 2
        self.token_bytes = self._num_parts * spec.num_kv_heads * head_bytes
        self.allocate(0)

    def allocate(self, num_slots: int) -> None:
        shape = (self._num_parts, num_slots, *self._head)
        self._values = torch.empty(shape, dtype=self._dtype, device=self._device)
        self._scales = torch.empty((*shape[:3], int(self._is_int8)), device=self._device)

    def write(self, slots: Tensor, fresh: Tensor) -> None:
        if self._is_int8:
            scales = fresh.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
            self._scales[:, slots], fresh = scales, (fresh / scales).round()
        self._values[:, slots] = fresh.to(self._dtype)

    def read(self, slots: Tensor) -> Tensor:
        values = self._values[:, slots].float()
        return values * self._scales[:, slots] if self._is_int8 else values


class AttentionHeads:
    """The arithmetic of attention, wherever its keys are kept. `heads` are `[rows, head, dim]`."""

    def __init__(self, spec: AttentionSpec, place: Place) -> None:
        self.spec, self._place = spec, place

    def queries(self, heads: Tensor, positions: Tensor, by_axis: Tensor | None) -> Tensor:
        spec = self.spec
        queries = self._normalize(heads[:, : spec.num_heads], spec.query_norm)
        queries = self._rotate(queries, positions, by_axis)
        if spec.query_scales is None:
            return queries
        return queries * self._place(spec.query_scales)[positions, None, None]

    def keys_and_values(self, heads: Tensor, positions: Tensor, by_axis: Tensor | None) -> Tensor:
        spec = self.spec
        if spec.latent_dim:
            key = self._rotate(heads[:, spec.num_heads :], positions, by_axis)
            turned, latent = key.tensor_split([-spec.latent_dim], dim=2)
            return torch.cat([turned, self._normalize(latent, spec.value_norm)], dim=2)[None]
        keys, values = heads[:, spec.num_heads :].split(spec.num_kv_heads, dim=1)
        keys = self._rotate(self._normalize(keys, spec.key_norm), positions, by_axis)
        return torch.stack([keys, self._normalize(values, spec.value_norm)])

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        hidden: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        spec = self.spec
        grouped = queries.unflatten(1, (spec.num_kv_heads, -1))
        scores = soft_cap(torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale, spec.soft_cap)
        if bias is not None:
            scores = scores + bias.unflatten(0, (spec.num_kv_heads, -1))
        scores = scores.masked_fill(hidden, -torch.inf)
        if spec.sinks is not None:
            sinks = self._place(spec.sinks).view(spec.num_kv_heads, -1, 1, 1)
            scores = torch.cat([scores, sinks.expand(-1, -1, len(queries), 1)], dim=-1)
        weights = scores.softmax(dim=-1)[..., : len(keys)]
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)

    def _normalize(self, heads: Tensor, norm: NormWeights | None) -> Tensor:
        return normalize(heads, self._place(norm.weight), norm.eps) if norm else heads

    def _rotate(self, heads: Tensor, positions: Tensor, by_axis: Tensor | None) -> Tensor:
        if not (rotary := self.spec.rotary):
            return heads
        n = rotary.cos.shape[1]
        if rotary.axes is None or by_axis is None:
            positions = positions[:, None].expand(-1, n)
        else:
            positions = by_axis[:, rotary.axes.tolist()]
        cos, sin = (
            self._place(table).gather(0, positions)[:, None] for table in (rotary.cos, rotary.sin)
        )
        low, high, rest = heads[..., :n], heads[..., n : 2 * n], heads[..., 2 * n :]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


class PagedAttention(AttentionHeads):
    def __init__(self, spec: AttentionSpec, cache: KVCache, is_writer: bool, place: Place) -> None:
        super().__init__(spec, place)
        self.cache, self._is_writer = cache, is_writer

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, heads = self.spec, x.unflatten(1, (-1, self.spec.head_dim))
        queries = self.queries(heads, step.positions, step.rotary_positions)
        if self._is_writer:
            self.fill_cache(x, step)
        last_visible = step.last_visible if spec.is_bidirectional else step.positions
        all_slots = step.window_slots if spec.window else step.slots
        results = []
        for slots, (start, end) in zip(all_slots, step.sequences(), strict=True):
            position = int(step.batch.positions[start])
            oldest = max(0, position + 1 - spec.window) if spec.window else 0
            length = position + end - start
            cached = self.cache.read(slots[oldest:length])
            keys, values = cached[0], cached[-1, ..., -spec.value_dim :]
            seen = torch.arange(oldest, length, device=x.device)
            size = max(1, SCORES_AT_ONCE // (len(seen) * spec.num_heads))
            for first in range(start, end, size):
                rows = slice(first, min(first + size, end))
                hidden = seen > last_visible[rows, None]
                if spec.window:
                    hidden |= seen <= step.positions[rows, None] - spec.window
                if spec.skips_first:
                    hidden |= (seen == 0) & (step.positions[rows, None] > 0)
                results.append(self.attend(queries[rows], keys, values, hidden))
        return torch.cat(results)

    def fill_cache(self, x: Tensor, step: Step) -> None:
        heads = x.unflatten(1, (-1, self.spec.head_dim))
        fresh = self.keys_and_values(heads, step.positions, step.rotary_positions)
        slots = step.window_slots if self.spec.window else step.slots
        self.cache.write(slots[step.row_sequences, step.positions], fresh)


class PagedHiddenStates:
    has_window = False

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._kept = torch.empty(0, width, dtype=dtype, device=device)
        self.token_bytes = width * dtype.itemsize

    def allocate(self, num_slots: int) -> None:
        self._kept = self._kept.new_empty(num_slots, self._kept.shape[1])

    def keep(self, x: Tensor, step: Step) -> None:
        self._kept[step.slots[step.row_sequences, step.positions]] = x.to(self._kept)

    def previous(self, step: Step) -> Tensor:
        slots = step.slots[step.row_sequences, (step.positions - 1).clamp(min=0)]
        return self._kept[slots].float().masked_fill(step.positions[:, None] == 0, 0)
