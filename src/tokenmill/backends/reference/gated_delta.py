"""The gated delta rule, one row after another."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.protocol import GatedDeltaSpec
from tokenmill.backends.reference.rows import Place, normalize
from tokenmill.backends.reference.step import Step
from tokenmill.backends.step import NO_SLOT


class GatedDelta:
    def __init__(self, spec: GatedDeltaSpec, place: Place) -> None:
        self._spec = spec
        self._taps, self._norm = place(spec.convolution), place(spec.norm.weight)
        self._decay_rates, self._time_bias = place(spec.decay_rates), place(spec.time_bias)
        channels, kernel = spec.convolution.shape
        self._shapes = (kernel - 1, channels), (spec.num_value_heads, spec.key_dim, spec.value_dim)
        """Of a state: the convolution's last inputs, and each head's matrix."""
        self.state_bytes = 4 * sum(map(math.prod, self._shapes))
        self.allocate(0)

    def allocate(self, num_states: int) -> None:
        self._inputs, self._matrices = (self._taps.new_empty(num_states, *s) for s in self._shapes)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, reads, writes = self._spec, step.batch.state_reads, step.batch.state_writes
        heads, (channels, kernel) = spec.num_value_heads, self._taps.shape
        qkv, z, b, a = x.split([channels, heads * spec.value_dim, heads, heads], dim=1)
        decays = torch.exp(self._decay_rates * functional.softplus(a + self._time_bias))
        strengths = torch.sigmoid(b)
        results = x.new_empty(len(x), heads, spec.value_dim)
        for sequence, (start, end) in enumerate(step.sequences()):
            earlier, matrix = self._read(NO_SLOT if reads is None else int(reads[sequence]))
            inputs = torch.cat([earlier, qkv[start:end]])
            convolved = functional.silu((inputs.unfold(0, kernel, 1) * self._taps).sum(dim=-1))
            for row, (q, k, v) in enumerate(zip(*self._heads(convolved), strict=True), start):
                matrix = matrix * decays[row, :, None, None]
                update = (v - k @ matrix) * strengths[row, :, None, None]
                matrix = matrix + k.mT * update
                results[row] = (q @ matrix)[:, 0]
                if writes is not None and (slot := int(writes[row])) != NO_SLOT:
                    self._inputs[slot] = inputs[row - start + 1 : row - start + kernel]
                    self._matrices[slot] = matrix
        return normalize(results, self._norm, spec.norm.eps).flatten(1) * functional.silu(z)

    def _read(self, slot: int) -> tuple[Tensor, Tensor]:
        if slot == NO_SLOT:
            return self._taps.new_zeros(self._shapes[0]), self._taps.new_zeros(self._shapes[1])
        return self._inputs[slot], self._matrices[slot]

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is `[rows, value head, 1, dimension]`."""
        spec = self._spec
        width = 2 * spec.num_key_heads * spec.key_dim
        both = convolved[:, :width].unflatten(1, (-1, 1, spec.key_dim))
        both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + 1e-6)
        q, k = both.repeat_interleave(spec.num_value_heads // spec.num_key_heads, 1).chunk(2, 1)
        return q * spec.key_dim**-0.5, k, convolved[:, width:].unflatten(1, (-1, 1, spec.value_dim))
