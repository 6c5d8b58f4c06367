"""The table that turns tokens into the first hidden states."""

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.models.loading.builder import Builder


class Embedding:
    """Each rank holds the rows of some tokens, and gives zeros for the others."""

    def __init__(
        self, build: Builder, module: str, scale: float = 1.0, positions: Tensor | None = None
    ) -> None:
        table = build.tied_table or build.table(module)
        self._ops = build.ops
        self._look_up = build.backend.embedding(table, scale=scale, positions=positions)

    def __call__(self, step: Step) -> Tensor:
        return self._ops.sum_over_ranks(self._look_up(step))
