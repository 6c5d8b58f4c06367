"""Logprobs against transformers in fp32, and what int8 does to perplexity."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.engines.tokenmill import read, start_engine
from benchmarks.inputs import model_folder, passages
from benchmarks.timing import Figures
from tokenmill.engine.request import Request


def accuracy(model: str, rounds: int) -> Figures:
    texts = passages(model, 8, 512)
    folder = model_folder(model)
    exact, in_bf16 = (
        their_logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), texts)
        for dtype in (torch.float32, torch.bfloat16)
    )
    scores = {
        "transformers in bf16": in_bf16,
        "Tokenmill": our_logprobs(folder, texts),
        "Tokenmill in int8": our_logprobs(folder, texts, quantize="int8"),
    }
    for name, logprobs in scores.items():
        error, loss = (logprobs - exact).abs(), (exact.mean() - logprobs.mean()).expm1()
        yield (
            f"{name} against fp32",
            f"logprob error {error.mean():.3f}, at most {error.max():.2f}; perplexity {loss:+.2%}",
        )


def our_logprobs(model: Path, texts: list[list[int]], **options: Any) -> torch.Tensor:
    engine = start_engine(model, **options)
    generations = [engine.submit(Request(tuple(each), 0, prompt_logprobs=0)) for each in texts]
    for generation in generations:
        read(generation)
    engine.shutdown()
    return torch.tensor([[token.logprob for token in each.prompt_logprobs] for each in generations])


@torch.inference_mode()
def their_logprobs(network: torch.nn.Module, texts: list[list[int]]) -> torch.Tensor:
    rows = []
    for ids in torch.tensor(texts):
        logprobs = network(ids[None, :-1]).logits[0].float().log_softmax(-1)
        rows.append(logprobs.gather(1, ids[1:, None])[:, 0])
    return torch.stack(rows)
