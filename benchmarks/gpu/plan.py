"""What is checked and timed: the shapes of the models, the workloads and the order of jobs."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests" / "backends" / "cuda" / "on_device"
TEMPERATURE, TOP_P = 0.7, 0.95
"""The default sampling."""


@dataclass(frozen=True)
class Shape:
    """The shape of a model. The counts of weights and operations hold only for a Llama."""

    name: str
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    vocab_size: int
    tied: bool
    family: dict[str, Any] = field(default_factory=dict)
    """What another family's config adds. Its `layer_types` are repeated."""

    @property
    def is_llama(self) -> bool:
        return not self.family

    def shortened(self) -> "Shape":
        """With the same kernels, and quick to load."""
        return replace(self, num_layers=min(self.num_layers, 2))

    def config(self, context_length: int) -> dict[str, Any]:
        config = {
            "model_type": "llama",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "vocab_size": self.vocab_size,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": context_length,
        } | self.family
        if kinds := self.family.get("layer_types"):
            config["layer_types"] = list(islice(cycle(kinds), self.num_layers))
        return config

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


VARIANTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "batch-invariant": {"batch_invariant": True},
    "W4A16": {"stored": "W4A16"},
    "FP8": {"stored": "FP8"},
    "FP8A8": {"stored": "FP8", "has_fp8_activations": True},
    "int8": {"quantize": "int8"},
}
"""Tokenmill's. `stored` is the format of a checkpoint's layers, whose tables have 16 bits."""
W4A16_GROUP = 128
PEERS = ("vLLM", "generate", "generate_batch")
CHECKED = (*(each for each in VARIANTS if each != "FP8A8"), "vLLM")
"""The contenders whose tokens are held against transformers', which rounds no activation."""


def bytes_per_weight(contender: str) -> tuple[float, float]:
    """In the layers, and in the tables of tokens."""
    variant = VARIANTS.get(contender, {})
    if variant.get("quantize"):
        return 1, 1
    return {"W4A16": 0.5 + 2 / W4A16_GROUP, "FP8": 1}.get(variant.get("stored", ""), 2), 2


@dataclass(frozen=True)
class Job:
    """What one process does. Its name begins with its kind."""

    name: str
    shape: Shape
    contender: str = "bf16"
    workloads: tuple[Workload, ...] = ()

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    @property
    def shares_the_card(self) -> bool:
        """These time nothing, and spend their time compiling."""
        return self.kind in ("check", "tests")


@dataclass(frozen=True)
class Plan:
    llama: Shape
    others: tuple[Shape, ...]
    """The other kinds of model. They are checked, and those in `timed` are timed."""
    timed: tuple[tuple[Shape, str], ...]
    """With a contender each, after `llama` in bf16."""
    first_workloads: tuple[Workload, ...]
    later_workloads: tuple[Workload, ...]
    tests: tuple[str, ...]
    """In tests/backends/cuda/on_device."""
    tuned: tuple[str, ...]
    tuned_rows: tuple[int, ...]
    attention_lengths: tuple[int, ...]
    num_runs: int
    """At most, after one that warms up."""

    @property
    def workloads(self) -> tuple[Workload, ...]:
        return self.first_workloads + self.later_workloads

    @property
    def context_length(self) -> int:
        return max(each.tokens_in + each.tokens_out for each in self.workloads) + 1

    @property
    def jobs(self) -> dict[str, Job]:
        """By name, in the order of their worth."""
        llama = self.llama

        def timing(shape: Shape, contender: str, loads: tuple[Workload, ...], part: str = ""):
            name = f"{shape.name}/{contender}{part}"
            yield Job(f"time/{name}", shape, contender, loads)
            if shape.is_llama and contender in CHECKED:
                yield Job(f"judge/{name}", shape, contender, loads)

        def timings(contenders: Iterable[str]) -> Iterator[Job]:
            for shape, contender in self.timed:
                if contender in contenders:
                    yield from timing(shape, contender, self.workloads)

        jobs = [
            Job("machine", llama),
            *(Job(f"check/{each}", llama.shortened(), each) for each in VARIANTS if each != "int8"),
            *(Job(f"check/{shape.name}", shape.shortened()) for shape in self.others),
            *timing(llama, "bf16", self.first_workloads, "/first"),
            *(Job(f"tests/{each}", llama) for each in self.tests),
            *timing(llama, "bf16", self.later_workloads, "/later"),
            *timings(VARIANTS),
            *(Job(f"tune/{each}", llama, each) for each in self.tuned),
            Job("attention", llama),
            *timings(PEERS),
        ]
        return {job.name: job for job in jobs}


_EXPERTS = {"model_type": "qwen3_moe", "num_experts_per_tok": 8, "head_dim": 128}
_HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ("linear_attention", "full_attention", "linear_attention", "linear_attention"),
}
_WIDE_HEADS = {
    "model_type": "gemma4_text",
    "layer_types": ("sliding_attention", "full_attention"),
    "hidden_size_per_layer_input": 0,
}


def _recurrent_heads(num_key_heads: int, width: int) -> dict[str, int]:
    heads = {"linear_num_key_heads": num_key_heads, "linear_num_value_heads": 2 * num_key_heads}
    return heads | {"linear_key_head_dim": width, "linear_value_head_dim": width}


def _full() -> Plan:
    """The others are shaped like half of Qwen3-30B-A3B, Qwen 3.5 9B and a small Gemma 4."""
    llama = Shape("8B", 4096, 14336, 32, 32, 8, 128256, tied=False)
    experts = _EXPERTS | {"num_experts": 128, "moe_intermediate_size": 768}
    hybrid = _HYBRID | _recurrent_heads(16, 128) | {"head_dim": 256}
    wide = _WIDE_HEADS | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512}
    others = (
        Shape("experts", 2048, 6144, 24, 32, 4, 151936, False, experts),
        Shape("hybrid", 4096, 12288, 32, 16, 4, 248320, False, hybrid),
        Shape("wide-heads", 2560, 10240, 24, 8, 2, 262144, True, wide),
    )
    return Plan(
        llama,
        others,
        timed=(
            *((llama, each) for each in (*VARIANTS, *PEERS) if each != "bf16"),
            *((shape, "bf16") for shape in others),
            (Shape("1B", 2048, 8192, 16, 32, 8, 128256, tied=True), "bf16"),
        ),
        first_workloads=(
            Workload("one stream", 1, 128, 128),
            Workload("256 at once", 256, 128, 128),
        ),
        later_workloads=(
            Workload("one stream, sampled", 1, 128, 128, is_sampled=True),
            Workload("256 at once, sampled", 256, 128, 128, is_sampled=True),
            Workload("long prompts", 16, 2048, 1),
            Workload("long contexts", 2, 16384, 128),
        ),
        tests=tuple(sorted(file.name for file in TESTS.glob("test_*.py"))),
        tuned=("W4A16", "FP8", "mixers", "MXFP4", "float", "int8"),
        tuned_rows=(8, 16, 32, 64, 128, 256, 512, 2048),
        attention_lengths=(4096, 16384),
        num_runs=3,
    )


def _toy() -> Plan:
    llama = Shape("toy", 32, 64, 1, 2, 1, 64, tied=True)
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    families = {
        "experts": _EXPERTS | experts | {"head_dim": 16},
        "hybrid": _HYBRID | _recurrent_heads(1, 16) | {"head_dim": 16},
        "wide-heads": _WIDE_HEADS | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 4},
    }
    others = [replace(llama, name=n, num_layers=2, family=each) for n, each in families.items()]
    return Plan(
        llama,
        tuple(others),
        timed=((llama, "W4A16"), (others[1], "bf16"), *((llama, each) for each in PEERS)),
        first_workloads=(Workload("one stream", 1, 2, 2),),
        later_workloads=(Workload("2 at once, sampled", 2, 2, 2, is_sampled=True),),
        tests=("test_layers.py::test_norms_add_the_residual_and_pass_it_on",),
        tuned=("W4A16", "mixers"),
        tuned_rows=(2,),
        attention_lengths=(8,),
        num_runs=1,
    )


FULL, TOY = _full(), _toy()
