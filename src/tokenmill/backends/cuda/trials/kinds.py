"""The kinds of trial, each of which is checked in its own way."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from torch import Tensor

from tokenmill.backends.cuda.caches import GatedDelta, PagedAttention
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.packing import Needs
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.step import Batch


@dataclass(frozen=True, slots=True)
class Trial:
    name: str
    variant: Hashable
    """Layers with the same name and variant have the same builds."""
    width: int
    launch: Callable[[Device, Tensor, Step], Sequence[Tensor]]
    """Takes a row of `width` numbers for each row of the step."""
    needs: Needs = field(default=Needs(), kw_only=True)

    @property
    def key(self) -> Hashable:
        return self.name, self.variant


@dataclass(frozen=True, slots=True)
class RowwiseTrial(Trial):
    expect: Callable[[Tensor, Batch], Sequence[Tensor]]
    """What `launch` gives, in plain torch and float32. A row of NaN is not judged."""
    max_positions: int | None = None
    vary: Callable[[Batch], Batch] = lambda batch: batch
    """Adds what the layer reads to a plain step."""
    arranged: Callable[[], AbstractContextManager[None]] = nullcontext
    """Surrounds the check."""


@dataclass(frozen=True, slots=True)
class AttentionTrial(Trial):
    layer: PagedAttention


@dataclass(frozen=True, slots=True)
class GatedDeltaTrial(Trial):
    layer: GatedDelta


@dataclass(frozen=True, slots=True)
class SamplerTrial(Trial):
    vocab_size: int
