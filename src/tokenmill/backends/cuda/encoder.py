"""Runs an encoder's steps as they come. Their sizes vary too much for graphs with no padding."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.packed_attention import attend_packed
from tokenmill.backends.cuda.records import NONE, ROW, SEQUENCE, Step, words_in
from tokenmill.backends.protocol import Forward, Pause
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import Batch


@dataclass(frozen=True, slots=True)
class PackedAttention:
    device: Device
    spec: AttentionSpec
    """The spec's tensors are on the device."""

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        return attend_packed(self.device, self.spec, qkv, step.sequences)


def encode(device: Device, forward: Forward, batch: Batch, pause: Pause) -> NDArray[np.float32]:
    """Never pauses, since a card takes a fraction of a second for the longest text."""
    if batch.embeddings:
        raise ValueError("On this back end an encoder takes only tokens.")
    with device.active():
        hidden = forward(_step_of(device, batch))
        device.record_event()()
        return hidden.cpu().float().numpy()


def _step_of(device: Device, batch: Batch) -> Step:
    rows = np.zeros(len(batch.token_ids), ROW)
    rows["token_id"], rows["position"] = batch.token_ids, batch.positions
    rows["carried"] = rows["embedding_at"] = NONE
    sequences = np.zeros(len(batch.page_table), SEQUENCE)
    sequences["first_row"], sequences["num_rows"] = batch.row_starts[:-1], np.diff(batch.row_starts)

    def upload(table: NDArray[np.generic]) -> Tensor:
        return device.upload(torch.from_numpy(table.view(np.int32)), torch.int32)

    words = upload(rows)  # It also stands for the tables that no layer of an encoder reads.
    return Step(
        samples=words,
        rows=words.view(-1, words_in(ROW)),
        tags=words,
        logit_rows=upload(batch.logit_rows),
        logit_row_tags=words,
        sequences=upload(sequences).view(-1, words_in(SEQUENCE)),
        tasks={},
        words=words,
        results=words,
        max_partials=0,
        has_adapters=False,
    )
