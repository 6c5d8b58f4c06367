"""Heads, which turn a family's hidden states into a step's result."""

from torch import Tensor

from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import HEAD


class LogitsHead:
    def __init__(self, build: Builder) -> None:
        self._ops, self._vocab_size = build.ops, build.config.size("vocab_size")
        cap = build.config["final_logit_softcapping"]
        self.layer = build.backend.head(build.table(HEAD.removesuffix(".weight")), cap)

    def __call__(self, hidden: Tensor) -> Tensor:
        """From `[rows, hidden_size]` to float32 `[rows, vocab_size]`."""
        return self._ops.join_over_ranks(self.layer(hidden), self._vocab_size)
