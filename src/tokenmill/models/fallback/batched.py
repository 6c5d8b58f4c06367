"""A transformers model as the engine sees it, with a whole step in one forward pass."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.machine import free_device_bytes
from tokenmill.backends.step import Batch, CacheBudget
from tokenmill.models.fallback.model import FallbackModel
from tokenmill.models.fallback.paged_attention import PagedCache, Step, current_step
from tokenmill.models.protocol import ModelInfo

_CACHE_SHARE = 0.6
"""Of free memory. transformers' layers keep many temporaries."""


class BatchedModel(FallbackModel):
    def __init__(self, module: Any, cache: PagedCache, info: ModelInfo) -> None:
        """`cache` is a small one that the module has filled."""
        self._module, self._cache, self.info = module, cache, info

    def cache_budget(self) -> CacheBudget:
        room = int(free_device_bytes(self._module.device) * _CACHE_SHARE)
        return CacheBudget(room, self._cache.page_bytes)

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        self._cache = PagedCache(num_pages, like=self._cache)

    def close(self) -> None:
        self._cache = PagedCache(0)

    def _logits(self, batch: Batch) -> list[Tensor]:
        return [run_step(self._module, self._cache, batch)]


@torch.inference_mode()
def run_step(module: Any, cache: PagedCache, batch: Batch, /, **inputs: Any) -> Tensor:
    """The logits of the batch's logit rows. `inputs` replace those that the module would get."""

    def place(array: Any) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=module.device)

    ids = place(np.maximum(batch.token_ids, 0))[:, None]
    wanted = place(batch.logit_rows)

    def insert_embeddings(layer: Any, arguments: Any, embedded: Tensor) -> None:
        for row, rows in batch.embeddings:
            embedded.view(len(ids), -1)[row : row + len(rows)] = rows.to(embedded)

    def keep_logit_rows(layer: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (arguments[0][wanted], *arguments[1:])

    with ExitStack() as stack:
        stack.callback(current_step.reset, current_step.set(Step(batch, cache, module.device)))
        stack.enter_context(module.get_input_embeddings().register_forward_hook(insert_embeddings))
        if (head := module.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(keep_logit_rows))
        usual = {"position_ids": place(batch.positions)[:, None], "use_cache": False}
        logits: Tensor = module(input_ids=ids, return_dict=True, **usual | inputs).logits[:, 0]
    return (logits if len(logits) == len(wanted) else logits[wanted]).float()
