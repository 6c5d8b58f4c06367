"""What the engine needs from a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenmill.backends.step import Batch, PendingTokens, SamplingMetadata, StepLimits


@dataclass(frozen=True, slots=True)
class ModelInfo:
    backend: str
    description: str
    """For the log: the family, the back end, and why these were chosen."""
    vocab_size: int
    hidden_size: int
    context_length: int
    """The model's own, or the one asked for at load if that is less."""
    attention_break_even: int
    """The position at which a token's attention costs as much as its linear layers."""
    limits: StepLimits
    paged: bool = True
    """False when the model keeps a state for each sequence. Pages then only count tokens: none is
    shared, and no position is computed twice unless `forget` came in between."""
    weights_in_kv_tokens: int = 0
    """The tokens whose keys and values are as many numbers as the weights. 0 if not known."""


class Model(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def affordable_pages(self) -> int:
        """How many pages the free memory holds."""

    def open_cache(self, num_pages: int) -> None:
        """Called once, before the first step."""

    def launch(self, batch: Batch, draws: Sequence[SamplingMetadata]) -> PendingTokens:
        """See `backends.protocol.Launch`."""

    def forget(self, sequence_id: int) -> None:
        """The sequence has ended, or will start again from position 0."""

    def check_alive(self) -> None:
        """Raises `DeviceLostError` if no step could run. Quick, and safe on any thread."""

    def close(self) -> None: ...
