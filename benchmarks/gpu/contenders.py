"""Tokenmill, as it is timed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from benchmarks.gpu.plan import (
    TEMPERATURE,
    TOP_P,
    VARIANTS,
    Generate,
    Job,
    Plan,
    Workload,
)
from benchmarks.gpu.weights import quantized, random_weight
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernel_cache import use_portable_cache
from tokenmill.backends.cuda.loader import open_cuda
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.backends.step import SamplingParams
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models.loader import build_model
from tokenmill.weights.quantized import Factor, FactorFormat, QuantizedFormat, QuantizedWeight
from tokenmill.weights.weight import AnyWeight, Quantization, Weight


@contextmanager
def tokenmill(job: Job, plan: Plan, device: torch.device) -> Iterator[Generate]:
    shape, variant = job.shape, dict(VARIANTS[job.contender])
    quantize, stored = variant.pop("quantize", None), variant.pop("stored", None)
    has_fp8_activations = variant.pop("has_fp8_activations", False)

    def make_weight(name: str, size: tuple[int, ...]) -> AnyWeight:
        values = random_weight(name, size, device)
        if stored and len(size) == 2 and name.startswith("layers."):
            return as_stored(values, stored, has_fp8_activations)
        return Weight(values, quantize or "bf16")

    def generate(prompts: list[list[int]], load: Workload) -> list[list[int]]:
        sampling = SamplingParams(TEMPERATURE, TOP_P) if load.is_sampled else SamplingParams()
        running = [
            engine.submit(Request(tuple(prompt), load.tokens_out, sampling=sampling, seed=seed))
            for seed, prompt in enumerate(prompts)
        ]
        return [[token.id for update in each for token in update.tokens] for each in running]

    backend = open_backend(BackendOptions("cuda", **variant), quantize, device, job.kind == "check")
    model = build_model(shape.config(plan.context_length), make_weight, backend)
    if fault := backend.check(shape.vocab_size):
        backend.close()
        raise RuntimeError(fault)
    if not backend._device.pipelines:
        backend.close()
        raise RuntimeError("The check passed only with unpipelined kernels. The log says why.")
    if dropped := [f"{each} for {name}" for name, each in backend._device.choices.dropped]:
        backend.close()
        raise RuntimeError(f"The check passed only without {', '.join(dropped)}. The log says why.")
    cache_tokens = plan.context_length if job.shares_the_card else None
    engine = Engine(model, EngineOptions(cache_tokens, prefix_cache=False, speculation=False))
    try:
        yield generate
    finally:
        engine.shutdown()


def as_stored(values: Tensor, stored: str, has_fp8_activations: bool = False) -> QuantizedWeight:
    """On the host, as a checkpoint's reader gives it."""
    levels, scales = quantized(values, stored)
    if stored == "FP8":
        stated = QuantizedFormat(
            stored, 8, "fp8", (FactorFormat(scales.dtype),), (), has_fp8_activations
        )
        codes = levels.view(torch.uint8)
    else:
        stated = QuantizedFormat(stored, 4, 8, (FactorFormat(scales.dtype, levels.shape[2]),))
        codes = (levels + 8).to(torch.uint8)
    factor = Factor.regular(scales.cpu(), values.shape[1], stated.group_size)
    return QuantizedWeight(codes.flatten(1).cpu(), stated, (factor,))


def open_device(where: torch.device) -> Device:
    if where.type == "cuda":
        return Device(0)
    from tests.backends.cuda.support.simulated import interpreted_device

    return interpreted_device()


def open_backend(
    options: BackendOptions, quantize: Quantization | None, where: torch.device, is_checked: bool
) -> Backend:
    """A timing is not checked, so that one wrong build costs no figure. Its tokens are judged."""
    if where.type != "cuda":
        from tests.backends.cuda.support.serving import simulated_backend

        return simulated_backend(options, quantize, is_checked)
    if is_checked:
        return open_cuda(options, quantize)
    use_portable_cache()  # The checks have left their builds there.
    return CudaBackend(Device(0), options)
