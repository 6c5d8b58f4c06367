"""Encoders: attention with no cache, and steps that run one sequence at a time."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.machine import device_errors
from tokenmill.backends.protocol import Forward, Pause
from tokenmill.backends.reference.mixers import SCORES_AT_ONCE, AttentionHeads
from tokenmill.backends.reference.step import Step
from tokenmill.backends.step import Batch, packed_batch


class PackedAttention(AttentionHeads):
    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, results = self.spec, []
        for start, end in step.sequences():
            heads = x[start:end].unflatten(1, (-1, spec.head_dim))
            places = torch.arange(end - start, device=x.device)
            queries = self.queries(heads, places, None)
            keys, values = self.keys_and_values(heads, places, None)
            for rows in places.split(max(1, SCORES_AT_ONCE // (len(places) * spec.num_heads))):
                step.pause()
                distances = rows[:, None] - places
                hidden = distances.abs() >= (spec.window or len(places))
                if not spec.is_bidirectional:
                    hidden |= distances < 0
                bias = None
                if (table := spec.distance_bias) is not None:
                    bias = self._place(table)[:, distances + table.shape[1] // 2]
                results.append(self.attend(queries[rows], keys, values, hidden, bias))
        return torch.cat(results)


@torch.no_grad()
def encode(
    forward: Forward, device: torch.device, batch: Batch, pause: Pause
) -> NDArray[np.float32]:
    """Each sequence runs alone, since torch's sums depend on the number of rows."""
    results, starts, wanted = [], batch.row_starts.tolist(), batch.logit_rows
    with device_errors():
        for start, end in pairwise(starts):
            own = wanted[(wanted >= start) & (wanted < end)] - start
            alone = packed_batch([batch.token_ids[start:end]], [batch.positions[start:end]], [own])
            given = [(row - start, rows) for row, rows in batch.embeddings if start <= row < end]
            results.append(forward(Step(replace(alone, embeddings=given), device, pause)))
        return torch.cat(results).cpu().numpy()
