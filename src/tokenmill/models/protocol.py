"""What the engine needs from a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.step import Batch, CacheBudget, Ints, PendingTokens, Samples, StepLimits

if TYPE_CHECKING:
    from tokenmill.weights.weight import Adapter

Floats = NDArray[np.float32]

PreparedAdapter = Any
"""A model's own form of a LoRA adapter. The engine only passes it back."""


class KVCacheSpec(Enum):
    """What one layer keeps of a sequence."""

    FULL_ATTENTION = auto()
    """Keys and values in pages, of which it reads all."""
    SLIDING_WINDOW = auto()
    """The same, but it reads only the latest, from the pool of `Batch.window_page_table`."""
    RECURRENT = auto()
    """A state of a fixed size, in the slots of `Batch.state_reads` and `Batch.state_writes`."""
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
    window: int | None = None
    """The widest window of the `SLIDING_WINDOW` layers. With None they keep every page."""
    num_adapter_slots: int = 0
    """How many LoRA adapters one step may use."""
    adapter_shapes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """(out, in) of each whole projection that an adapter may target."""


class Drafter(Protocol):
    """Guesses a model's next tokens, in that model's own cache."""

    @property
    def description(self) -> str: ...

    @property
    def is_ready(self) -> bool:
        """Whether `launch` can be called now. That may change at any time."""

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        """Like the model's, for at most `free_rows` sequences with one row each.

        No row is at position 0, and the model has yet to compute any of their positions.
        """


class Model(Protocol):
    info: ModelInfo
    drafter: Drafter | None = None
    """Its draft head, if it was loaded with one."""

    def cache_budget(self) -> CacheBudget:
        """Measured from the memory that is free now, before `open_cache`."""

    def open_cache(
        self, num_pages: int, num_window_pages: int | None = None, num_states: int = 0
    ) -> None:
        """Called once, before the first step. None gives windows `num_pages` too."""

    def prepare_adapter(self, adapter: "Adapter") -> PreparedAdapter:
        """Does the slow part of loading: sharding and packing. It fits `adapter_shapes`.

        Safe on any thread, while steps run. What it takes is freed with the result.
        """

    def load_adapter(self, slot: int, adapter: PreparedAdapter) -> None:
        """Replaces all that the slot held, for the steps launched from now on.

        Quick, since it runs between steps. A step that is still running keeps what it began with.
        """

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        """See `backends.protocol.Launch`."""

    def forget(self, sequence_id: int) -> None:
        """The sequence has ended, or will start again from position 0."""
        return  # Most models keep all of a sequence in its pages and its slot.

    def check_alive(self) -> None:
        """Raises `DeviceLostError` if no step could run. Quick, and safe on any thread."""
        return  # A device in this process only shows that it is lost when a step runs.

    def close(self) -> None: ...


class Text(NamedTuple):
    """What an embedder or a reranker makes one result of."""

    token_ids: Ints
    second_start: int
    """Where the tokens of the second type begin, which are a reranker's document."""
    num_skipped: int = 0
    """So many first tokens are a prompt that is left out of the pooling."""


class PoolingModel(Protocol):
    """An embedder or a reranker. It keeps nothing of a text."""

    info: ModelInfo
    width: int
    """The numbers in one result."""

    def run(self, texts: Sequence[Text], pause: Callable[[], None]) -> Floats:
        """Gives a row for each: of one text, or of several within `info.limits`.

        See `backends.protocol.Pause`. Raises as `Model.launch` does.
        """

    def close(self) -> None: ...
