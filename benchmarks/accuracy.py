"""Logprobs against transformers in fp32, and what int8 does to perplexity."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.engines.tokenmill import read, start_engine
from benchmarks.inputs import model_folder, passages
from benchmarks.timing import Figures
from tokenmill.engine.request import Request


def accuracy(model: str, rounds: int) -> Figures:
    texts = passages(model, 8, 512)
    exact = _theirs(model, texts, torch.float32)
    scores = {
        "transformers in bf16": _theirs(model, texts, torch.bfloat16),
        "Tokenmill": _ours(model, texts, None),
        "Tokenmill in int8": _ours(model, texts, "int8"),
    }
    for name, logprobs in scores.items():
        error, loss = (logprobs - exact).abs(), (exact.mean() - logprobs.mean()).expm1()
        yield (
            f"{name} against fp32",
            f"logprob error {error.mean():.3f}, at most {error.max():.2f}; perplexity {loss:+.2%}",
        )


def _ours(model: str, texts: list[list[int]], quantize: str | None) -> torch.Tensor:
    engine = start_engine(model_folder(model), quantize=quantize)
    generations = [engine.submit(Request(tuple(each), 0, prompt_logprobs=0)) for each in texts]
    for generation in generations:
        read(generation)
    engine.shutdown()
    return torch.tensor([[token.logprob for token in each.prompt_logprobs] for each in generations])


@torch.inference_mode()
def _theirs(model: str, texts: list[list[int]], dtype: torch.dtype) -> torch.Tensor:
    network = AutoModelForCausalLM.from_pretrained(model_folder(model), dtype=dtype)
    rows = []
    for ids in torch.tensor(texts):
        logprobs = network(ids[None, :-1]).logits[0].float().log_softmax(-1)
        rows.append(logprobs.gather(1, ids[1:, None])[:, 0])
    return torch.stack(rows)
