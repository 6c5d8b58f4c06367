"""What all draft heads share: one decoder layer, fed a token and the hidden state before it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from torch import Tensor

from tokenmill.backends.protocol import Launch, Step
from tokenmill.backends.step import Batch, PendingTokens, Samples
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice
from tokenmill.models.protocol import Drafter


class DraftHead(ABC):
    """Its row at position `p` takes token `p` and hidden state `p - 1`.

    The published heads keep that row at `p - 1`. Here it depends on no later token, so it is cached
    like any layer's, and position 0, which they lack, is never seen. The model's own steps fill in
    the hidden states and the head's keys and values. A draft's steps go on from there, each with
    the head's own output in place of the model's hidden state.
    """

    description: str
    taps: Sequence[int]
    """After how many of the model's layers it reads the residual stream. Ascending."""

    def __init__(self, build: Builder) -> None:
        self.ops, self._backend = build.ops, build.backend
        self.hidden_states = build.backend.hidden_states(build.hidden_size)

    @abstractmethod
    def remember(self, tapped: Sequence[Tensor], step: Step) -> None:
        """Runs inside the model's forward pass, with `[rows, hidden_size]` for each of `taps`."""

    @abstractmethod
    def forward(self, step: Step) -> Tensor:
        """One step of a draft: float32 `[rows, the model's vocab_size]`."""

    def compile(self) -> Drafter:
        return _Compiled(self.description, self._backend.compile_draft(self.forward))


@dataclass(frozen=True, slots=True)
class _Compiled:
    description: str
    _launch: Launch
    is_ready: bool = True

    def launch(self, batch: Batch, samples: Samples) -> PendingTokens:
        return self._launch(batch, samples)


def joined_linear(
    build: Builder, slices: Sequence[Slice], num_inputs: int, has_bias: bool = False
) -> Callable[[Sequence[Tensor], Step], Tensor]:
    """The projection of so many inputs side by side, as a sum. Each is as wide as the slices."""
    width, add = slices[0].shape[1], build.ops.add
    whole = [replace(each, shape=(each.shape[0], num_inputs * width)) for each in slices]
    parts = [
        build.linear(
            [replace(each, columns=range(start, start + width)) for each in whole],
            has_bias and not start,
        )
        for start in range(0, num_inputs * width, width)
    ]
    return lambda inputs, step: reduce(
        add, [part(x, step) for part, x in zip(parts, inputs, strict=True)]
    )
