"""The table that turns tokens into the first hidden states."""

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import LoraSpec
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice


class Embedding:
    """Each rank holds the rows of some tokens, and gives zeros for the others."""

    def __init__(
        self, build: Builder, module: str, scale: float = 1.0, positions: Tensor | None = None
    ) -> None:
        table = build.tied_table or build.table(module)
        self._ops = build.ops
        self._look_up = build.backend.embedding(table, scale=scale, positions=positions)
        size, vocab_size, adapted = build.hidden_size, build.config.size("vocab_size"), None
        if (spec := LoraSpec((size,), *build.lora_slots)).num_slots:
            self._look_up = adapted = build.backend.lora_embedding(self._look_up, spec)
        own = range(size), build.split(vocab_size, "tokens")
        build.adapt(adapted, [Slice(build.prefix + module, (size, vocab_size), *own)])

    def __call__(self, step: Step) -> Tensor:
        return self._ops.sum_over_ranks(self._look_up(step))
