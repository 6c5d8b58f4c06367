"""Linear layers, embeddings, and the mixers with their shares of the cache."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from tokenmill.backends.cuda.card import Sizes
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels import hidden_states
from tokenmill.backends.cuda.kernels.attention import attend
from tokenmill.backends.cuda.kernels.embedding import embed
from tokenmill.backends.cuda.kernels.recurrent import recur
from tokenmill.backends.cuda.kernels.rotary import rotate_and_cache
from tokenmill.backends.cuda.kernels.rowwise import activate, cap_in_place, downcast
from tokenmill.backends.cuda.matrix import Matrix
from tokenmill.backends.cuda.planning import TaskPlanner, Tiles, planner_for, tiles_for
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.specs import Activation, AttentionSpec, RecurrentSpec
from tokenmill.backends.step import PAGE_SIZE

Pool = Literal["pages", "window_pages", "states"]


@dataclass(frozen=True, slots=True)
class Dense:
    device: Device
    matrix: Matrix
    activation: Activation | None
    gated: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return self.activate(self.device, self.project(self.device, x))

    def project(self, device: Device, x: Tensor) -> Tensor:
        return self.matrix.multiply(device, x, device.card.dtype)

    def activate(self, device: Device, x: Tensor) -> Tensor:
        return activate(device, x, self.activation, self.gated) if self.activation else x


@dataclass(frozen=True, slots=True)
class Head:
    device: Device
    matrix: Matrix
    soft_cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.activate(self.device, self.project(self.device, x))

    def project(self, device: Device, x: Tensor) -> Tensor:
        return self.matrix.multiply(device, x, torch.float32)

    def activate(self, device: Device, logits: Tensor) -> Tensor:
        if self.soft_cap is not None:
            cap_in_place(device, logits, self.soft_cap)
        return logits[:, : self.matrix.num_outputs]


@dataclass(frozen=True, slots=True)
class TokenEmbedding:
    device: Device
    matrix: Matrix
    scale: float
    positions: Tensor | None
    given_part: int | None

    def __call__(self, step: Step) -> Tensor:
        matrix = self.matrix
        table = (matrix.parts[0], matrix.columns, matrix.num_outputs)
        return embed(self.device, step, *table, self.scale, self.positions, self.given_part)


@dataclass(frozen=True, slots=True)
class Cache:
    """One layer's share of a pool. Kernels find it through `cell`, which holds its address."""

    pool: Pool
    size: int
    """The numbers in one page or slot."""
    dtype: torch.dtype
    cell: Tensor

    @classmethod
    def for_spec(cls, device: Device, spec: AttentionSpec | RecurrentSpec) -> Self:
        cell = device.empty(1, dtype=torch.int64).zero_()
        if isinstance(spec, RecurrentSpec):
            return cls("states", shape_of(spec).slot_size, torch.float32, cell)
        is_int8 = spec.kv_cache_dtype == torch.int8
        num_vectors = 1 if spec.latent_dim else 2 * spec.num_kv_heads
        size = num_vectors * PAGE_SIZE * (spec.head_dim + 4 * is_int8)
        pool: Pool = "window_pages" if spec.window else "pages"
        return cls(pool, size, torch.uint8 if is_int8 else device.card.dtype, cell)

    @property
    def num_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def allocate(self, device: Device, count: int) -> Tensor:
        """The caller keeps the result alive: only its address is stored."""
        memory = device.empty(count * self.size, dtype=self.dtype)
        device.copy(self.cell, torch.tensor([memory.data_ptr()], device="cpu"))
        return memory


@dataclass(frozen=True, slots=True)
class PagedAttention:
    device: Device
    spec: AttentionSpec
    """The spec's tensors are on the device."""
    sizes: Sizes
    batch_invariant: bool
    cache: Cache
    is_writer: bool = True
    """A layer that writes nothing takes only queries, and reads an earlier layer's cache."""

    @property
    def tiles(self) -> Tiles:
        """Asked for anew, since the start-up check may drop one."""
        return tiles_for(self.device, self.sizes, self.spec, self.batch_invariant)

    @property
    def planner(self) -> TaskPlanner:
        return planner_for(self.device.card, self.sizes, self.spec, self.tiles)

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        device, spec, cell = self.device, self.spec, self.cache.cell
        queries = rotate_and_cache(device, spec, cell, qkv, step, self.is_writer)
        return attend(device, spec, self.tiles, self.planner, cell, queries, step)


@dataclass(frozen=True, slots=True)
class PagedHiddenStates:
    device: Device
    cache: Cache

    @property
    def width(self) -> int:
        return self.cache.size // PAGE_SIZE

    def keep(self, x: Tensor, step: Step) -> None:
        hidden_states.keep(self.device, self.cache.cell, downcast(self.device, x), step)

    def previous(self, step: Step) -> Tensor:
        return hidden_states.previous(self.device, self.cache.cell, self.width, step)


@dataclass(frozen=True, slots=True)
class Recurrent:
    device: Device
    spec: RecurrentSpec
    """The spec's tensors are on the device."""
    longest_recurrent: int
    cache: Cache

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return recur(self.device, self.spec, self.longest_recurrent, self.cache.cell, x, step)
