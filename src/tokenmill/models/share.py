"""The part of a model that one rank holds."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture


class Peers(Protocol):
    """The ranks that hold a model between them, seen from one."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def wait_for_all(self) -> None: ...

    def add_up(self, part: Tensor) -> Tensor:
        """The sum of every rank's part."""

    def join(self, part: Tensor, width: int) -> Tensor:
        """Every rank's `span(width, ...)` of columns, side by side."""


@dataclass(frozen=True, slots=True)
class Share:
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


def share_of(architecture: Architecture, rank: int, num_ranks: int) -> Share:
    head_dim = architecture.head_dim
    kv_heads = span(architecture.num_kv_heads, rank, num_ranks)
    return Share(
        queries=span(architecture.num_heads * head_dim, rank, num_ranks),
        keys=range(kv_heads.start * head_dim, max(kv_heads.stop, kv_heads.start + 1) * head_dim),
        mlp=span(architecture.mlp_size, rank, num_ranks),
        vocabulary=span(architecture.vocab_size, rank, num_ranks),
        is_first=rank == 0,
    )


def check_split(architecture: Architecture, num_ranks: int) -> None:
    heads, kv_heads = architecture.num_heads, architecture.num_kv_heads
    workable = [
        count
        for count in range(1, min(heads, architecture.mlp_size, architecture.vocab_size) + 1)
        if heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)
    ]
    if num_ranks not in workable:
        raise SetupError(
            f"TOKENMILL_TENSOR_PARALLEL={num_ranks} cannot split this model's {heads} attention "
            f"heads and {kv_heads} KV heads evenly. Use one of {', '.join(map(str, workable))}."
        )
