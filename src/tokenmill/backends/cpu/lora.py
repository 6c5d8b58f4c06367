"""LoRA on a linear layer, experts and the embedding. kernels/lora.c has the factors' layout."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.backends.cpu import abi
from tokenmill.backends.cpu.abi import Kind
from tokenmill.backends.cpu.experts import RoutedExperts
from tokenmill.backends.cpu.linear import TokenEmbedding
from tokenmill.backends.cpu.projection import Projection
from tokenmill.backends.cpu.runtime import Runtime
from tokenmill.backends.cpu.tape import Tape, Value
from tokenmill.backends.specs import LoraFactors, LoraSpec

_PANEL = 16
_ARENA_NUMBERS = 4 << 20
_ROW_LENGTH = 32000
"""No number of such a row passes 16 bits, and no dot product with the kernel's rows passes 32."""


@dataclass(frozen=True, slots=True)
class PreparedLora:
    parts: ctypes.Array[abi.LoraPart]
    numbers: NDArray[np.int16]
    terms: NDArray[np.float32] | None
    """The parts point into both."""


@dataclass(frozen=True, slots=True)
class PreparedTable:
    parts: abi.LoraTable
    factors: tuple[Tensor, Tensor]


class _Arena(threading.local):
    """Hands out pieces of arrays that lie in huge pages.

    That makes an adapter 30% quicker to read. An array is freed with its last piece, so adapters
    must not share one: each thread has its own, and a layer that comes again begins another.
    """

    _array: "weakref.ref[NDArray[np.int16]] | None" = None
    _used = 0

    def __init__(self) -> None:
        self._layers: set[int] = set()

    def take(self, count: int, layer: int) -> NDArray[np.int16]:
        if layer in self._layers:
            self._array, self._layers = None, set()
        self._layers.add(layer)
        array = self._array() if self._array else None
        if array is None or self._used + count > len(array):
            array = _in_huge_pages(max(count, _ARENA_NUMBERS))
            self._array, self._used = weakref.ref(array), 0
        self._used += count
        return array[self._used - count : self._used]


_arena = _Arena()


def _in_huge_pages(count: int) -> NDArray[np.int16]:
    """NumPy would mark a part of malloc's heap, which the kernel then fills in again and again."""
    memory = mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.int16)


class Slots:
    """For each slot, the address of what was prepared, which is kept alive here."""

    def __init__(self, runtime: Runtime, spec: LoraSpec) -> None:
        self._runtime, self._spec = runtime, spec
        self._loaded: list[Any] = [None] * spec.num_slots
        self._slots = runtime.allocate(spec.num_slots * ctypes.sizeof(ctypes.c_void_p))

    def load(self, slot: int, prepared: Any | None) -> None:
        self._runtime.check_open()
        slots = (ctypes.c_void_p * self._spec.num_slots).from_address(self._slots)
        slots[slot] = ctypes.addressof(prepared.parts) if prepared else None
        self._loaded[slot] = prepared


class LoraTokenEmbedding(Slots):
    def __init__(self, runtime: Runtime, base: TokenEmbedding, spec: LoraSpec) -> None:
        super().__init__(runtime, spec)
        self._base = base
        abi.Embedding.from_address(base.address).slots = self._slots

    def __call__(self, step: Tape) -> Any:
        return self._base(step)

    def prepare(self, parts: Sequence[LoraFactors | None]) -> PreparedTable | None:
        if not (factors := parts[0]):
            return None
        a = factors.a.T.contiguous()
        b = pad(factors.b.T, (0, -self._base.width % abi.ROW_ALIGN)).contiguous()
        return PreparedTable(abi.LoraTable(a.data_ptr(), b.data_ptr(), len(b)), (a, b))


class _Part(NamedTuple):
    start: int
    """Its first column in a row of what adapters add."""
    width: int
    depth: int


class _Factors(Slots):
    """The slots that kernels/lora.c reads. The parts repeat for each of `count` matrices."""

    def __init__(
        self, runtime: Runtime, spec: LoraSpec, parts: Sequence[_Part], count: int = 1
    ) -> None:
        super().__init__(runtime, spec)
        self._parts = [*parts] * count
        # A product reads whole panels, from a start that need not be aligned.
        self._width = parts[-1].start + parts[-1].width + abi.ROW_ALIGN
        layer = abi.Lora(self._slots, spec.num_slots, len(parts), spec.max_rank)
        self._address = runtime.keep(layer)

    def prepare(self, parts: Sequence[LoraFactors | None]) -> PreparedLora | None:
        structures = (abi.LoraPart * len(self._parts))()
        panels: list[NDArray[np.int16]] = []
        places, terms, last_a = [], None, None
        for part, factors, own in zip(structures, parts, self._parts, strict=True):
            part.first_output, part.num_outputs = own.start, own.width
            if factors is None:
                continue
            self._check_shapes(factors, own)
            # The parts of one stored matrix have the same A.
            if last_a is None or not last_a.equal(factors.a):
                (a, steps), last_a, a_at = _rows_to_integers(factors.a), factors.a, len(panels)
                panels.append(_in_panels(a))
            b, part.scale = _to_integers(factors.b.numpy() * steps.astype(np.float64))
            part.rank = abi.round_up(len(a), _PANEL)
            places.append((part, a_at, len(panels)))
            panels.append(_in_panels(b))
            if factors.gains is not None:
                terms = np.zeros((2, self._width), np.float32) if terms is None else terms
                terms[:, own.start : own.start + own.width] = factors.gains, factors.shifts
        if not panels:
            return None
        numbers = np.concatenate(panels, out=_arena.take(sum(map(len, panels)), self._address))
        addresses = list(accumulate((each.nbytes for each in panels), initial=numbers.ctypes.data))
        for part, a_at, b_at in places:
            part.a, part.b = addresses[a_at], addresses[b_at]
        if terms is not None:
            structures[0].gains, structures[0].shifts = (each.ctypes.data for each in terms)
        return PreparedLora(structures, numbers, terms)

    def _check_shapes(self, factors: LoraFactors, part: _Part) -> None:
        a, b, max_rank = tuple(factors.a.shape), tuple(factors.b.shape), self._spec.max_rank
        if (a, b) != ((a[0], part.depth), (part.width, a[0])) or not 0 < a[0] <= max_rank:
            raise ValueError(
                f"Factors of {a} and {b} do not fit a layer of {(part.width, part.depth)} "
                f"with ranks up to {max_rank}."
            )


class LoraProjection(_Factors):
    def __init__(self, runtime: Runtime, base: Projection, spec: LoraSpec) -> None:
        starts = [0, base.up_start] if base.up_start else [0, *accumulate(spec.widths[:-1])]
        parts = [_Part(*each, base.num_inputs) for each in zip(starts, spec.widths, strict=True)]
        super().__init__(runtime, spec, parts)
        self._base = base

    def __call__(self, x: Any, step: Tape) -> Any:
        def add_adapters() -> Value:
            return step.record(Kind.LORA, self._address, x, x.like(self._width))

        return self._base(x, add_adapters)


class LoraRoutedExperts(_Factors):
    def __init__(
        self, runtime: Runtime, base: RoutedExperts, router: LoraSpec, spec: LoraSpec
    ) -> None:
        *into, width = spec.widths
        up_start, layer = (
            abi.round_up(into[0], abi.ROW_ALIGN),
            abi.Experts.from_address(base.address),
        )
        parts = [_Part(nth * up_start, inner, width) for nth, inner in enumerate(into)]
        super().__init__(runtime, spec, [*parts, _Part(0, width, into[0])], layer.num_experts)
        self._base, layer.lora = base, self._address
        self.router = LoraProjection(runtime, Projection({0: base.router}), router)

    def __call__(self, x: Any, routed: Any, step: Tape) -> Any:
        return self._base.mix(x, self.router(routed, step))


def _rows_to_integers(a: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row of A has its own step, which goes to its column of B, so one scale serves both."""
    steps = np.maximum(np.linalg.norm(a.numpy(), axis=1), 1e-18) / _ROW_LENGTH
    return np.rint(a.numpy() / steps[:, None]), steps


def _to_integers(b: NDArray[Any]) -> tuple[NDArray[Any], float]:
    scale = max(float(np.linalg.norm(b, axis=1).max()), 1e-30) / _ROW_LENGTH
    return np.rint(b / scale), scale


def _in_panels(matrix: NDArray[Any]) -> NDArray[np.int16]:
    num_outputs, num_inputs = matrix.shape
    padded = np.zeros([abi.round_up(size, _PANEL) for size in matrix.shape], np.int16)
    padded[:num_outputs, :num_inputs] = matrix
    words = padded.view(np.uint32).reshape(-1, _PANEL, padded.shape[1] // 2)
    return words.transpose(0, 2, 1).ravel().view(np.int16)
