"""What the two ways through transformers have in common."""

from abc import abstractmethod
from typing import Any, NoReturn

import torch
from torch import Tensor

from tokenmill.backends.machine import device_errors
from tokenmill.backends.sampler import sample
from tokenmill.backends.step import Batch, PendingTokens, Samples, resolve_samples
from tokenmill.errors import Code, RequestError
from tokenmill.models.protocol import Model


class FallbackModel(Model):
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
