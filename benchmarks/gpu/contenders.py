"""The engines that are timed. All get the same prompts, decode greedily and reuse no prefix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.gpu.plan import TOKENMILL_VARIANTS, Plan, Shape, Workload
from tokenmill.backends.cuda.loader import open_cuda
from tokenmill.backends.machine import compute_dtype
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.backends.step import PAGE_SIZE, pages_for
from tokenmill.engine.engine import Engine, EngineOptions
from tokenmill.engine.request import Request
from tokenmill.models.loader import build_model
from tokenmill.weights.weight import Quantization, Weight

Generate = Callable[[list[list[int]], int], list[int]]
"""From prompts and a number of tokens to make, to the number really made for each."""

_WEIGHT_SPREAD = 0.02
"""What transformers starts from. Zeros would let the card run cooler, and so faster."""


def number_format(device: torch.device) -> torch.dtype:
    return compute_dtype(torch.bfloat16, device) if device.type == "cuda" else torch.bfloat16


@contextmanager
def tokenmill(name: str, plan: Plan, shape: Shape, device: torch.device) -> Iterator[Generate]:
    variant = dict(TOKENMILL_VARIANTS[name])
    quantize = variant.pop("quantize", None)

    def make_weight(_: str, size: tuple[int, ...]) -> Weight:
        tensor = torch.ones(size, dtype=number_format(device), device=device)
        values = tensor if len(size) == 1 else tensor.normal_(std=_WEIGHT_SPREAD)
        return Weight(values, quantize or "bf16")

    def generate(prompts: list[list[int]], num_tokens: int) -> list[int]:
        running = [engine.submit(Request(tuple(prompt), num_tokens)) for prompt in prompts]
        return [sum(len(update.tokens) for update in generation) for generation in running]

    backend = _open(BackendOptions("cuda", **variant), quantize, device)
    model = build_model(shape.config(plan.context_length), make_weight, backend)
    num_pages = min(max(map(_pages_needed, plan.workloads)), model.affordable_pages())
    options = EngineOptions(num_pages * PAGE_SIZE or None, prefix_cache=False, speculation=False)
    engine = Engine(model, options)
    try:
        yield generate
    finally:
        engine.shutdown()


def _pages_needed(workload: Workload) -> int:
    """Twice over, so that the pool never holds a request back."""
    return 2 * workload.num_requests * pages_for(workload.tokens_in + workload.tokens_out)


def _open(options: BackendOptions, quantize: Quantization | None, device: torch.device) -> Backend:
    if device.type == "cuda":
        return open_cuda(options, quantize)
    from tests.backends.cuda.support.cards import TOY_SIZES
    from tests.backends.cuda.support.simulated import interpreted_device
    from tokenmill.backends.cuda.backend import CudaBackend

    return CudaBackend(interpreted_device(), options, TOY_SIZES)


@contextmanager
def peer(name: str, plan: Plan, shape: Shape, device: torch.device) -> Iterator[Generate]:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(**shape.config(plan.context_length))
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=number_format(device))
    model.eval().generation_config.eos_token_id = None
    last_size = None

    def settings(num_tokens: int, **more: Any) -> Any:
        return transformers.GenerationConfig(max_new_tokens=num_tokens, pad_token_id=0, **more)

    def generate(prompts: list[list[int]], num_tokens: int) -> list[int]:
        ids = torch.tensor(prompts, device=device)
        mask = torch.ones_like(ids)
        out = model.generate(ids, attention_mask=mask, generation_config=settings(num_tokens))
        return [len(row) - ids.shape[1] for row in out.tolist()]

    def generate_batch(prompts: list[list[int]], num_tokens: int) -> list[int]:
        """Its manager is sized for one workload, and kept so that its set-up is not timed."""
        nonlocal last_size
        if last_size != (len(prompts), num_tokens):
            model.destroy_cached_continuous_batching_manager()
        last_size = len(prompts), num_tokens
        # On a CPU it would size its cache from all of the machine's memory.
        small = {} if device.type == "cuda" else {"num_blocks": 8, "max_batch_tokens": 16}
        results = model.generate_batch(
            prompts,
            settings(num_tokens, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(allow_block_sharing=False, **small),
            persistent_manager=True,
        )
        return [len(result.generated_tokens) for result in results.values()]

    try:
        yield generate if name == "generate" else generate_batch
    finally:
        model.destroy_cached_continuous_batching_manager()
