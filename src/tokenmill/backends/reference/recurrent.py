"""The layers that keep a state of a fixed size for each sequence."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.reference.rows import Place, normalize
from tokenmill.backends.reference.step import Step
from tokenmill.backends.specs import Mamba2Spec, RecurrentSpec, ScanSpec, ShortConvSpec
from tokenmill.backends.step import NO_SLOT


class Recurrent:
    def __init__(self, spec: RecurrentSpec, place: Place) -> None:
        self._spec, self._shape, self._place = spec, shape_of(spec), place
        self._taps, bias = place(spec.convolution), spec.convolution_bias
        self._bias = 0 if bias is None else place(bias)
        self.state_bytes = 4 * self._shape.slot_size
        self.allocate(0)

    def allocate(self, num_states: int) -> None:
        shape, new = self._shape, self._taps.new_empty
        self._inputs = new(num_states, shape.history, shape.channels)
        self._matrices = new(num_states, shape.value_heads, shape.key_dim, shape.value_dim)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, shape = self._spec, self._shape
        if isinstance(spec, ShortConvSpec):
            v, b, c = x.chunk(3, dim=1)
            return c * self._convolve(b * v, step)
        qkv, z, gates = x.tensor_split([shape.channels, shape.channels + shape.values], dim=1)
        mixed = functional.silu(self._convolve(qkv, step))
        qk = mixed[:, : 2 * shape.keys].unflatten(1, (-1, shape.key_dim))
        q, k = qk.repeat_interleave(shape.group, dim=1).chunk(2, dim=1)
        v = mixed[:, 2 * shape.keys :].unflatten(1, (-1, shape.value_dim))
        times = functional.softplus(gates[:, -shape.value_heads :] + self._place(spec.time_bias))
        gain, eps = self._place(spec.norm.weight), spec.norm.eps
        if isinstance(spec, Mamba2Spec):
            results = self._scan(spec, q, k, v, times, times, step)
            gated = (results + self._place(spec.skips)[:, None] * v).flatten(1) * functional.silu(z)
            groups = gated.unflatten(1, (shape.key_heads, -1))
            return normalize(groups, gain.view(shape.key_heads, -1), eps).flatten(1)
        q, k = (e * torch.rsqrt(e.square().sum(dim=-1, keepdim=True) + 1e-6) for e in (q, k))
        strengths = torch.sigmoid(gates[:, : shape.value_heads])
        results = self._scan(spec, q * shape.key_dim**-0.5, k, v, times, strengths, step)
        return normalize(results, gain, eps).flatten(1) * functional.silu(z)

    def _convolve(self, x: Tensor, step: Step) -> Tensor:
        results, kernel = [], self._shape.history + 1
        for sequence, (start, end) in enumerate(step.sequences()):
            inputs = torch.cat([_read(self._inputs, sequence, step), x[start:end]])
            results.append((inputs.unfold(0, kernel, 1) * self._taps).sum(dim=-1))
            for nth, row in enumerate(range(start, end)):
                _write(self._inputs, row, step, inputs[nth + 1 : nth + kernel])
        return torch.cat(results) + self._bias

    def _scan(
        self,
        spec: ScanSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        times: Tensor,
        strengths: Tensor,
        step: Step,
    ) -> Tensor:
        """All are `[rows, value head]`, and q, k, v and the result have a last dimension too."""
        results, decays = torch.empty_like(v), torch.exp(self._place(spec.decay_rates) * times)
        for sequence, (start, end) in enumerate(step.sequences()):
            matrix = _read(self._matrices, sequence, step)
            for row in range(start, end):
                key, value = k[row, :, None], v[row, :, None]
                matrix = matrix * decays[row, :, None, None]
                if self._shape.is_delta:
                    value = value - key @ matrix
                matrix = matrix + key.mT * (value * strengths[row, :, None, None])
                results[row] = (q[row, :, None] @ matrix)[:, 0]
                _write(self._matrices, row, step, matrix)
        return results


def _read(states: Tensor, sequence: int, step: Step) -> Tensor:
    reads = step.batch.state_reads
    if reads is None or reads[sequence] == NO_SLOT:
        return states.new_zeros(states.shape[1:])
    return states[int(reads[sequence])]


def _write(states: Tensor, row: int, step: Step, state: Tensor) -> None:
    writes = step.batch.state_writes
    if writes is not None and writes[row] != NO_SLOT:
        states[int(writes[row])] = state
