"""Tokenmill, as it is timed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from benchmarks.gpu.plan import (
    TEMPERATURE,
    TOKENMILL_VARIANTS,
    TOP_P,
    Generate,
    Plan,
    Shape,
    Workload,
)
from benchmarks.gpu.weights import quantized, random_weight
from tokenmill.backends.cuda.loader import open_cuda
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.backends.step import PAGE_SIZE, SamplingParams, pages_for
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models.loader import build_model
from tokenmill.weights.quantized import Factor, FactorFormat, QuantizedFormat, QuantizedWeight
from tokenmill.weights.weight import AnyWeight, Quantization, Weight


@contextmanager
def tokenmill(name: str, plan: Plan, shape: Shape, device: torch.device) -> Iterator[Generate]:
    variant = dict(TOKENMILL_VARIANTS[name])
    quantize, stored = variant.pop("quantize", None), variant.pop("stored", None)

    def make_weight(name: str, size: tuple[int, ...]) -> AnyWeight:
        values = random_weight(name, size, device)
        if stored and len(size) == 2 and name.startswith("layers."):
            return as_stored(values, stored)
        return Weight(values, quantize or "bf16")

    def generate(prompts: list[list[int]], load: Workload) -> list[list[int]]:
        sampling = SamplingParams(TEMPERATURE, TOP_P) if load.is_sampled else SamplingParams()
        running = [
            engine.submit(Request(tuple(prompt), load.tokens_out, sampling=sampling, seed=seed))
            for seed, prompt in enumerate(prompts)
        ]
        return [[token.id for update in each for token in update.tokens] for each in running]

    backend = open_backend(BackendOptions("cuda", **variant), quantize, device)
    model = build_model(shape.config(plan.context_length), make_weight, backend)
    if fault := backend.check(shape.vocab_size):
        backend.close()
        raise RuntimeError(fault)
    num_pages = min(max(map(_pages_needed, plan.workloads)), model.cache_budget().num_pages)
    options = EngineOptions(num_pages * PAGE_SIZE or None, prefix_cache=False, speculation=False)
    engine = Engine(model, options)
    try:
        yield generate
    finally:
        engine.shutdown()


def as_stored(values: Tensor, stored: str) -> QuantizedWeight:
    """On the host, as a checkpoint's reader gives it."""
    levels, scales = quantized(values, stored)
    if stored == "FP8":
        stated = QuantizedFormat(stored, 8, "fp8", (FactorFormat(scales.dtype),))
        codes = levels.view(torch.uint8)
    else:
        stated = QuantizedFormat(stored, 4, 8, (FactorFormat(scales.dtype, levels.shape[2]),))
        codes = (levels + 8).to(torch.uint8)
    factor = Factor.regular(scales.cpu(), values.shape[1], stated.group_size)
    return QuantizedWeight(codes.flatten(1).cpu(), stated, (factor,))


def _pages_needed(workload: Workload) -> int:
    """Twice over, so that the pool never holds a request back."""
    return 2 * workload.num_requests * pages_for(workload.tokens_in + workload.tokens_out)


def open_backend(
    options: BackendOptions, quantize: Quantization | None, device: torch.device
) -> Backend:
    if device.type == "cuda":
        return open_cuda(options, quantize)
    from tests.backends.cuda.support.cards import TOY_SIZES
    from tests.backends.cuda.support.simulated import interpreted_device
    from tokenmill.backends.cuda.backend import CudaBackend

    return CudaBackend(interpreted_device(), options, TOY_SIZES)
