"""Holds the tokens that were timed against transformers in float32, on the same weights.

Random weights give many near ties, so two right engines soon part ways. Each token is therefore
judged after the very tokens that came before it. How far a right engine may stray is measured, by
running transformers again in the contender's number format.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, TopPLogitsWarper

from benchmarks.gpu.plan import TEMPERATURE, TOP_P
from benchmarks.gpu.weights import quantized

_STANDARD_DEVIATIONS = 5.0
_CHUNK = 2048
"""Attention in float32 may hold all of its scores, which for a whole prompt would not fit."""


def find_fault(
    model: Any,
    prompts: list[list[int]],
    outputs: list[list[int]],
    is_sampled: bool,
    is_int8: bool = False,
    stored: str | None = None,
) -> str | None:
    """Why these cannot be the outputs of a right engine, or None. `model` is for this use alone.

    A `stored` format is part of the model, so its rounding excuses nothing.
    """
    requests = list(zip(prompts, outputs, strict=True))
    exact = torch.cat([_logits(model, *each, torch.float32, False, stored) for each in requests])
    rounded = torch.cat([_logits(model, *each, model.dtype, is_int8, stored) for each in requests])
    errors = (rounded - exact).abs()
    # Rounding may lift one token and lower its rival.
    slack = 2 * errors.max()
    best = exact.amax(dim=1)
    if not slack < (best - exact.median(dim=1).values).mean() / 2:
        return f"rounding alone moves logits by {errors.max():.2f}, so nothing can be judged"

    token_ids = torch.tensor([token for each in outputs for token in each], device=exact.device)
    chosen = exact.gather(1, token_ids[:, None])[:, 0]
    scores = TopPLogitsWarper(TOP_P)(token_ids, exact / TEMPERATURE)
    floors = exact.where(scores.isfinite(), torch.inf).amin(dim=1) if is_sampled else best
    if num_wrong := int((chosen < floors - slack).sum()):
        return f"{num_wrong} of {len(chosen)} tokens have too low a logit"
    if not is_sampled:
        return None

    # top_p keeps most of such a flat row, so the logits must also be as high as chance has them.
    probabilities = scores.softmax(dim=1)
    means = (probabilities * exact).sum(dim=1)
    deviation = (probabilities * (exact - means[:, None]) ** 2).sum().sqrt()
    excess = (chosen - means).sum()
    if excess.abs() > _STANDARD_DEVIATIONS * deviation + len(chosen) * errors.mean():
        return f"the tokens' logits are {excess / deviation:+.1f} standard deviations from chance"
    return None


@torch.no_grad()
def _logits(
    model: Any,
    prompt: list[int],
    output: list[int],
    dtype: torch.dtype,
    is_int8: bool,
    stored: str | None,
) -> Tensor:
    """Before each output token. Weights are widened one at a time, since all might not fit."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            own = None if module is model.get_output_embeddings() else stored
            module.forward = partial(_multiply, module.weight, is_int8, own)
    token_ids = torch.tensor([prompt + output[:-1]], device=model.device)
    embeddings = model.get_input_embeddings()(token_ids)
    embeddings = (_through_int8(embeddings) if is_int8 else embeddings).to(dtype)
    cache, (earlier, last) = DynamicCache(), embeddings.tensor_split([len(prompt) - 1], dim=1)
    for chunk in (*earlier.split(_CHUNK, dim=1), last):
        result = model(inputs_embeds=chunk, past_key_values=cache, logits_to_keep=len(output))
    logits: Tensor = result.logits[0].float()
    return logits


def _multiply(weight: Tensor, is_int8: bool, stored: str | None, x: Tensor) -> Tensor:
    if stored:
        levels, scales = quantized(weight, stored)
        weight = (levels.float() * scales[..., None]).flatten(1)
    return functional.linear(x, (_through_int8(weight) if is_int8 else weight).to(x.dtype))


def _through_int8(rows: Tensor) -> Tensor:
    scales = rows.float().abs().amax(dim=-1, keepdim=True) / 127
    return (rows / scales).round() * scales
