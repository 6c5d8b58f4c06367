"""A family with its config, and all that follows from those before a weight is read."""

from dataclasses import dataclass, field

import torch

from tokenmill.errors import SetupError
from tokenmill.models.config import Config, FamilyConfig
from tokenmill.models.families import VISION_WRAPPERS, find_family
from tokenmill.models.family import Family
from tokenmill.models.heads import LogitsHead
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.rope_keys import settle_rope
from tokenmill.models.loading.shard import Shard
from tokenmill.models.loading.sizes import Sizes

_BAD_VALUES = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class Architecture:
    family: type[Family]
    config: FamilyConfig
    vocab_size: int
    hidden_size: int
    tied: bool
    """Whether the output layer is the embedding table."""
    kv_cache_dtype: torch.dtype = torch.float16
    has_head: bool = True
    """Whether it has an output layer, as an embedder has not."""
    _sizes: dict[tuple[Shard, bool], Sizes] = field(default_factory=dict, repr=False)

    def build(self, build: Builder) -> tuple[Family, LogitsHead]:
        # The largest tensors go first, while there is most room for them to be held twice.
        head = LogitsHead(build)
        build.tied_table = head.layer if self.tied else None
        return self.family(build), head

    def sizes_on(self, shard: Shard) -> Sizes:
        """Builds the model with no weights, so that sizes cannot differ from what is loaded."""
        if (shard, self.tied) not in self._sizes:
            build = Builder(self.config, shard)
            (self.build if self.has_head else self.family)(build)
            self._sizes[shard, self.tied] = build.sizes
        return self._sizes[shard, self.tied]

    @property
    def sizes(self) -> Sizes:
        return self.sizes_on(Shard())

    @property
    def num_weights(self) -> int:
        return self.sizes.num_weights

    def context_length(self, asked: int | None) -> int:
        most = self.sizes.max_positions
        return min(asked or self.sizes.short_context or most, most)

    def check_split(self, num_ranks: int) -> None:
        most, what = self.sizes.narrowest
        if num_ranks > most:
            raise SetupError(
                f"TOKENMILL_TENSOR_PARALLEL={num_ranks} cannot split this model: each rank needs "
                f"one of its {most} {what}. Use at most {most}."
            )
        self.sizes_on(Shard(0, num_ranks))  # A family may have limits of its own.


def read_architecture(config: Config, has_head: bool = True) -> Architecture:
    """Raises `UnsupportedError` for a config that no tuned family would follow in full."""
    try:
        outer = settle_rope(config, reads_outer=config.get("model_type") not in VISION_WRAPPERS)
        family, written = find_family(outer, with_encoders=not has_head)
        written = family.modernize(written)
        keys = FamilyConfig(written, outer, family.defaults, family.spellings, family.fixed)
        widths = keys.size("vocab_size"), keys.size("hidden_size")
        tied = has_head and bool(keys["tie_word_embeddings"])
        architecture = Architecture(family, keys, *widths, tied, has_head=has_head)
        architecture.context_length(None)  # Building the model checks every key.
        return architecture
    except _BAD_VALUES as error:
        raise SetupError(
            f"config.json does not describe a working model ({type(error).__name__}: {error}). "
            "Correct it, or download the model again."
        ) from error
