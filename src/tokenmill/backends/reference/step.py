"""A `Batch` on the device."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.protocol import Pause
from tokenmill.backends.step import PAGE_SIZE, Batch, Ints


class Step:
    def __init__(self, batch: Batch, device: torch.device, pause: Pause = lambda: None) -> None:
        self.batch, self._device, self.pause = batch, device, pause
        self.token_ids = self._place(batch.token_ids)
        self.positions = self._place(batch.positions)
        self.last_visible = self._place(batch.last_visible, batch.positions)
        on_all_axes = np.stack([batch.positions] * 3, axis=1)
        self.rotary_positions = self._place(batch.rotary_positions, on_all_axes)
        self.slots = self._slots(self._place(batch.page_table))
        """`[sequence, position]`: where each lies in the cache."""
        self.window_slots = self._slots(self._place(batch.window_page_table, batch.page_table))
        self._all_rows = np.repeat(np.arange(len(self.slots)), np.diff(batch.row_starts))
        self.row_sequences = self._all_rows
        """The sequence of each row that layers now take."""

    def keep_logit_rows(self) -> None:
        self.row_sequences = self._all_rows[self.batch.logit_rows]

    def sequences(self) -> Iterator[tuple[int, int]]:
        """Each one's first row, and the row after its last."""
        return pairwise(self.batch.row_starts.tolist())

    def _slots(self, page_table: Tensor) -> Tensor:
        within = torch.arange(PAGE_SIZE, device=self._device)
        return (page_table[:, :, None] * PAGE_SIZE + within).flatten(1)

    def _place(self, array: Ints | None, when_unset: Ints | None = None) -> Tensor:
        given = when_unset if array is None else array
        return torch.tensor(given, dtype=torch.long, device=self._device)
