"""Times attention for one prompt, through the back end's own graphs and the engine's chunks.

The time includes writing the keys and values to the cache. That of torch's own kernel does not.
"""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.contenders import open_backend, open_device
from benchmarks.gpu.plan import Plan, Shape
from benchmarks.gpu.tuning import seconds_of
from benchmarks.gpu.weights import number_format
from tokenmill.backends.protocol import BackendOptions, Step
from tokenmill.backends.specs import AttentionSpec
from tokenmill.backends.step import Batch, pages_for
from tokenmill.weights.weight import Weight


def time_attention(
    plan: Plan, shape: Shape, device: torch.device
) -> Iterator[tuple[int, list[float]]]:
    """For each length of prompt, the seconds that one layer takes."""
    longest = max(plan.attention_lengths)
    width = (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim
    spec = AttentionSpec(shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.head_dim**-0.5)
    backend = open_backend(BackendOptions("cuda"), None, device, is_checked=False)

    def table(num_rows: int) -> Weight:
        return Weight(torch.randn(num_rows, width, dtype=number_format(device), device=device))

    # The token at each position stands for its queries, keys and values.
    embed, head = backend.embedding(table(longest)), backend.head(table(16))
    layers = [backend.attention(spec) for _ in range(shape.num_layers)]

    def forward(step: Step) -> Tensor:
        qkv = embed(step)
        for attend in layers:
            attend(qkv, step)
        return head(backend.logit_rows(qkv, step))

    def seconds_for(batches: list[Batch]) -> float:
        start = time.perf_counter()
        *_, last = [launch(batch, []) for batch in batches]
        last()
        return (time.perf_counter() - start) / len(layers)

    try:
        launch = backend.compile(forward, pages_for(longest), longest)
        for length in plan.attention_lengths:
            batches = list(_chunks(length, backend.limits.max_tokens))
            yield length, [seconds_for(batches) for _ in range(plan.num_runs + 1)][1:]
    finally:
        backend.close()


def time_sdpa(shape: Shape, length: int, where: torch.device) -> float:
    device = open_device(where)
    with device.active():
        inputs = [
            torch.randn(1, heads, length, shape.head_dim, dtype=number_format(where), device=where)
            for heads in (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        ]
        attend = partial(scaled_dot_product_attention, *inputs, is_causal=True, enable_gqa=True)
        return seconds_of(attend, device)


def _chunks(length: int, size: int) -> Iterator[Batch]:
    pages = np.random.default_rng(0).permutation(pages_for(length)).astype(np.int32)
    for start in range(0, length, size):
        positions = np.arange(start, min(start + size, length), dtype=np.int32)
        row_starts = np.array([0, len(positions)], np.int32)
        yield Batch(positions, positions, row_starts, pages[None], np.empty(0, np.int32))
