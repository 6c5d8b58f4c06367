"""What the engine needs from a model."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from tokenmill.backends.step import Batch, PendingTokens, Samples, StepLimits


class KVCacheSpec(Enum):
    """What one layer keeps of a sequence."""

    FULL_ATTENTION = auto()
    """Keys and values in pages, of which it reads all."""
    SLIDING_WINDOW = auto()
    """The same, but it reads only the latest."""
    STATE = auto()
    """A state that the model holds by sequence id, and that only moves forward. Pages then just
    count tokens: none is shared, and no position is computed twice without `forget` in between."""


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
    kv_cache_specs: tuple[KVCacheSpec, ...]
    """One for each layer, or one for a model that does not show its layers."""
    weights_in_kv_tokens: int = 0
    """The tokens whose keys and values are as many numbers as the weights. 0 if not known."""


class Model(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def affordable_pages(self) -> int:
        """How many pages the free memory holds."""

    def open_cache(self, num_pages: int) -> None:
        """Called once, before the first step."""

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        """See `backends.protocol.Launch`."""

    def forget(self, sequence_id: int) -> None:
        """The sequence has ended, or will start again from position 0."""

    def check_alive(self) -> None:
        """Raises `DeviceLostError` if no step could run. Quick, and safe on any thread."""

    def close(self) -> None: ...
