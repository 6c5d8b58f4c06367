"""The part of a model that one rank holds."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture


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

    queries: range
    keys: range
    """Values too. With fewer KV heads than ranks, neighbours hold copies of one head."""
    mlp: range
    vocabulary: range
    is_first: bool
    """The first rank alone adds what must count once in a sum over ranks."""


def span(total: int, rank: int, num_ranks: int) -> range:
    return range(total * rank // num_ranks, total * (rank + 1) // num_ranks)


def shard_of(architecture: Architecture, rank: int, num_ranks: int) -> Shard:
    heads, kv_heads = _heads_of(architecture, rank, num_ranks)
    head_dim = architecture.head_dim
    return Shard(
        queries=range(heads.start * head_dim, heads.stop * head_dim),
        keys=range(kv_heads.start * head_dim, kv_heads.stop * head_dim),
        mlp=span(architecture.mlp_size, rank, num_ranks),
        vocabulary=span(architecture.vocab_size, rank, num_ranks),
        is_first=rank == 0,
    )


def _heads_of(architecture: Architecture, rank: int, num_ranks: int) -> tuple[range, range]:
    """Whole KV heads with all their query heads, or one KV head with a part of them."""
    num_kv_heads = architecture.num_kv_heads
    group = architecture.num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        own = span(num_kv_heads, rank, num_ranks)
        return range(own.start * group, own.stop * group), own
    kv_head = next(h for h in range(num_kv_heads) if rank in span(num_ranks, h, num_kv_heads))
    holders = span(num_ranks, kv_head, num_kv_heads)
    part, first = span(group, holders.index(rank), len(holders)), kv_head * group
    return range(first + part.start, first + part.stop), range(kv_head, kv_head + 1)


def weights_of(architecture: Architecture, rank: int, num_ranks: int) -> int:
    """How many weights a rank holds."""
    shard = shard_of(architecture, rank, num_ranks)
    return replace(
        architecture,
        num_heads=len(shard.queries) // architecture.head_dim,
        num_kv_heads=len(shard.keys) // architecture.head_dim,
        mlp_size=len(shard.mlp),
        vocab_size=len(shard.vocabulary),
    ).num_weights


def check_split(architecture: Architecture, num_ranks: int) -> None:
    most = min(architecture.num_heads, architecture.mlp_size, architecture.vocab_size)
    if num_ranks > most:
        raise SetupError(
            f"TOKENMILL_TENSOR_PARALLEL={num_ranks} cannot split this model: each rank needs one "
            f"of its {architecture.num_heads} attention heads. Use at most {most}."
        )
