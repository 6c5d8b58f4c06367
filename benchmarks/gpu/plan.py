"""What is timed: the shapes of the models, and the workloads."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

TEMPERATURE, TOP_P = 0.7, 0.95
"""The default sampling."""


@dataclass(frozen=True)
class Shape:
    """Of a Llama."""

    name: str
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    vocab_size: int
    tied: bool

    def config(self, context_length: int) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "vocab_size": self.vocab_size,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": context_length,
        }

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    def attention_flops(self, length: int) -> float:
        """Of one layer: two products, over the keys up to each query's own."""
        return 4 * self.num_heads * self.head_dim * length * (length + 1) / 2

    @property
    def layer_weights(self) -> int:
        kv_size = self.head_dim * self.num_kv_heads
        widths = 2 * self.hidden_size + 2 * kv_size + 3 * self.mlp_size
        return self.num_layers * self.hidden_size * widths

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def num_weights(self) -> int:
        return self.layer_weights + self.head_weights * (1 if self.tied else 2)


@dataclass(frozen=True)
class Workload:
    name: str
    num_requests: int
    tokens_in: int
    tokens_out: int
    is_sampled: bool = False

    def prompts(self, shape: Shape) -> list[list[int]]:
        chance, ids = random.Random(0), range(3, shape.vocab_size)
        return [chance.choices(ids, k=self.tokens_in) for _ in range(self.num_requests)]

    def least_bytes(self, shape: Shape, contender: str) -> float:
        """Every weight but the embedding table is read once for each output position."""
        in_layers, in_head = bytes_per_weight(contender)
        return self.tokens_out * (shape.layer_weights * in_layers + shape.head_weights * in_head)

    def least_flops(self, shape: Shape) -> float:
        """Of the linear layers alone."""
        num_rows = self.tokens_in + self.tokens_out - 1
        per_request = num_rows * shape.layer_weights + self.tokens_out * shape.head_weights
        return 2 * self.num_requests * per_request


Generate = Callable[[list[list[int]], Workload], list[list[int]]]
"""From prompts to the output tokens of each."""


@dataclass(frozen=True)
class Plan:
    shapes: tuple[Shape, ...]
    workloads: tuple[Workload, ...]
    attention_lengths: tuple[int, ...]
    num_runs: int
    """At most, after one that warms up."""

    @property
    def context_length(self) -> int:
        return max(each.tokens_in + each.tokens_out for each in self.workloads) + 1


FULL = Plan(
    shapes=(
        Shape("8B", 4096, 14336, 32, 32, 8, 128256, tied=False),
        Shape("1B", 2048, 8192, 16, 32, 8, 128256, tied=True),
    ),
    workloads=(
        Workload("one stream", 1, 128, 128),
        Workload("256 at once", 256, 128, 128),
        Workload("one stream, sampled", 1, 128, 128, is_sampled=True),
        Workload("256 at once, sampled", 256, 128, 128, is_sampled=True),
        Workload("long prompts", 16, 2048, 1),
    ),
    attention_lengths=(4096, 16384),
    num_runs=3,
)

TOY = Plan(
    shapes=(Shape("toy", 32, 48, 1, 2, 1, 64, tied=True),),
    workloads=(Workload("one stream", 1, 2, 2), Workload("2 at once, sampled", 2, 2, 2, True)),
    attention_lengths=(8,),
    num_runs=1,
)

TOKENMILL_VARIANTS: dict[str, dict[str, Any]] = {
    "Tokenmill": {},
    "Tokenmill, batch-invariant": {"batch_invariant": True},
    "Tokenmill, int8": {"quantize": "int8"},
    "Tokenmill, W4A16": {"stored": "W4A16"},
    "Tokenmill, FP8": {"stored": "FP8"},
}
"""`stored` is the format of a checkpoint's layers. Its tables have 16 bits, as is usual."""
W4A16_GROUP = 128
TRANSFORMERS = ("generate", "generate_batch")
CHECKED = (*TOKENMILL_VARIANTS, "vLLM")
"""The contenders whose tokens are held against transformers'."""


def bytes_per_weight(contender: str) -> tuple[float, float]:
    """In the layers, and in the tables of tokens."""
    variant = TOKENMILL_VARIANTS.get(contender, {})
    if variant.get("quantize"):
        return 1, 1
    return {"W4A16": 0.5 + 2 / W4A16_GROUP, "FP8": 1}.get(variant.get("stored", ""), 2), 2
