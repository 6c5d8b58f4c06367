"""The other engines, on the same weights and prompts. None reuses a prefix."""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.gpu.plan import TEMPERATURE, TOP_P, Generate, Job, Plan, Workload
from benchmarks.gpu.weights import number_format, transformers_model


@contextmanager
def vllm(job: Job, plan: Plan, device: torch.device) -> Iterator[Generate]:
    """Written against the source of vLLM 0.35.0. Its engine ends only with this process."""
    from vllm import LLM, SamplingParams

    def generate(prompts: list[list[int]], load: Workload) -> list[list[int]]:
        # No seeds: with them, vLLM makes random numbers a request at a time.
        settings = SamplingParams(
            temperature=TEMPERATURE if load.is_sampled else 0.0,
            top_p=TOP_P if load.is_sampled else 1.0,
            max_tokens=load.tokens_out,
            ignore_eos=True,
            detokenize=False,
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.generate(requests, settings, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    with tempfile.TemporaryDirectory() as folder:
        transformers_model(plan, job.shape, device).save_pretrained(folder)
        gc.collect()
        torch.cuda.empty_cache()
        engine = LLM(
            folder,
            skip_tokenizer_init=True,
            dtype=str(number_format(device)).removeprefix("torch."),
            gpu_memory_utilization=0.85,
            max_model_len=plan.context_length,
            enable_prefix_caching=False,
        )
        yield generate


@contextmanager
def transformers(job: Job, plan: Plan, device: torch.device) -> Iterator[Generate]:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model, last_load = transformers_model(plan, job.shape, device), None

    def settings(load: Workload, **more: Any) -> Any:
        if load.is_sampled:
            more |= {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
        return GenerationConfig(max_new_tokens=load.tokens_out, pad_token_id=0, **more)

    def generate(prompts: list[list[int]], load: Workload) -> list[list[int]]:
        ids = torch.tensor(prompts, device=device)
        mask = torch.ones_like(ids)
        out = model.generate(ids, attention_mask=mask, generation_config=settings(load))
        return [row[ids.shape[1] :] for row in out.tolist()]

    def generate_batch(prompts: list[list[int]], load: Workload) -> list[list[int]]:
        """Its manager is sized for one workload, and kept so that its set-up is not timed."""
        nonlocal last_load
        if last_load != load:
            model.destroy_cached_continuous_batching_manager()
        last_load = load
        # On a CPU it would size its cache from all of the machine's memory.
        small = {} if device.type == "cuda" else {"num_blocks": 8, "max_batch_tokens": 16}
        results = model.generate_batch(
            prompts,
            settings(load, eos_token_id=-1),
            ContinuousBatchingConfig(allow_block_sharing=False, **small),
            persistent_manager=True,
        )
        return [result.generated_tokens for result in results.values()]

    try:
        yield generate if job.contender == "generate" else generate_batch
    finally:
        model.destroy_cached_continuous_batching_manager()
