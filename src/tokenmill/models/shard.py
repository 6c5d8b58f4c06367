"""The part of a model that one rank holds."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.layer_shapes import LayerShape

_EXPERT_BLOCK = 32
"""Quantized groups are multiples of this, and an expert is too narrow to pad cheaply."""


class Peers(Protocol):
    """The ranks that hold a model between them, seen from one."""

    rank: int
    size: int

    def wait_for_all(self) -> None: ...

    def add_up(self, part: Tensor) -> Tensor:
        """The sum of every rank's part."""

    def join(self, part: Tensor, width: int) -> Tensor:
        """Every rank's `span(width, ...)` of columns, side by side."""


@dataclass(frozen=True, slots=True)
class Shard:
    """Rows of the projections into a block, and so columns of the projection out of it."""

    vocab_size: int
    rank: int = 0
    num_ranks: int = 1

    @property
    def is_first(self) -> bool:
        """The first rank alone adds what must count once in a sum over ranks."""
        return self.rank == 0

    @property
    def vocabulary(self) -> range:
        return self.span(self.vocab_size)

    def span(self, total: int) -> range:
        return span(total, self.rank, self.num_ranks)

    def expert(self, size: int) -> range:
        if size % _EXPERT_BLOCK or size < _EXPERT_BLOCK * self.num_ranks:
            return self.span(size)
        blocks = self.span(size // _EXPERT_BLOCK)
        return range(blocks.start * _EXPERT_BLOCK, blocks.stop * _EXPERT_BLOCK)

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """Whole KV heads with all their query heads, or one KV head with a part of them."""
        rank, num_ranks, group = self.rank, self.num_ranks, num_heads // num_kv_heads
        if num_ranks <= num_kv_heads:
            own = self.span(num_kv_heads)
            return range(own.start * group, own.stop * group), own
        kv_head = next(h for h in range(num_kv_heads) if rank in span(num_ranks, h, num_kv_heads))
        holders = span(num_ranks, kv_head, num_kv_heads)
        part, first = span(group, holders.index(rank), len(holders)), kv_head * group
        return range(first + part.start, first + part.stop), range(kv_head, kv_head + 1)


def span(total: int, rank: int, num_ranks: int) -> range:
    return range(total * rank // num_ranks, total * (rank + 1) // num_ranks)


def part_of(architecture: Architecture, rank: int, num_ranks: int) -> Architecture:
    """A model of the sizes that a rank holds."""
    shard = Shard(architecture.vocab_size, rank, num_ranks)

    def part(layer: LayerShape) -> LayerShape:
        attention, experts = layer.attention, layer.experts
        heads, kv_heads = shard.heads(attention.num_heads, attention.num_kv_heads)
        return LayerShape(
            replace(attention, num_heads=len(heads), num_kv_heads=len(kv_heads)),
            len(shard.span(layer.mlp_size)),
            experts and replace(experts, size=len(shard.expert(experts.size))),
        )

    layers = tuple(map(part, architecture.layers))
    return replace(architecture, layers=layers, vocab_size=len(shard.vocabulary))


def weights_of(architecture: Architecture, rank: int, num_ranks: int) -> int:
    """How many weights a rank holds."""
    return part_of(architecture, rank, num_ranks).num_weights


def check_split(architecture: Architecture, num_ranks: int) -> None:
    layers = architecture.layers
    num_heads = min(layer.attention.num_heads for layer in layers)
    widths = [layer.mlp_size for layer in layers if layer.mlp_size]
    widths += [layer.experts.size for layer in layers if layer.experts]
    most = min(num_heads, architecture.vocab_size, *widths)
    if num_ranks > most:
        raise SetupError(
            f"TOKENMILL_TENSOR_PARALLEL={num_ranks} cannot split this model: each rank needs one "
            f"of its {num_heads} attention heads. Use at most {most}."
        )
    first = span(architecture.vocab_size, 0, num_ranks)
    if architecture.per_layer_size and architecture.placeholder_id not in first:
        raise SetupError(
            f"TOKENMILL_TENSOR_PARALLEL={num_ranks} cannot split this model: its pad_token_id "
            f"must be below {first.stop}. Set it to 0 in config.json, as Gemma 4 has it."
        )
