"""What the two ways through transformers have in common."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn

import torch
from torch import Tensor

from tokenmill.backends.machine import device_errors
from tokenmill.backends.sampler import sample
from tokenmill.backends.step import Batch, CacheBudget, PendingTokens, Samples, resolve_samples
from tokenmill.errors import Code, RequestError
from tokenmill.models.protocol import ModelInfo


class FallbackModel(ABC):
    def __init__(self, info: ModelInfo) -> None:
        self.info = info

    @abstractmethod
    def cache_budget(self) -> CacheBudget: ...

    @abstractmethod
    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None: ...

    @abstractmethod
    def forget(self, sequence_id: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _logits(self, batch: Batch) -> list[Tensor]:
        """Of the logit rows, in any number of parts."""

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        with device_errors():
            logits = self._logits(batch)
            tokens = sample(torch.cat(logits), resolve_samples(batch, samples)) if logits else []
        return lambda: tokens

    def prepare_adapter(self, adapter: Any) -> NoReturn:
        raise RequestError(
            Code.BAD_LORA,
            "LoRA adapters work only on the tuned families, and this model runs through "
            "transformers. Merge the adapter into the model, and serve that.",
        )

    def load_adapter(self, slot: int, adapter: Any) -> None:
        self.prepare_adapter(adapter)

    def check_alive(self) -> None:  # noqa: B027
        """A device in this process only shows that it is lost when a step runs."""
