"""Random weights that every process can make again, so that all contenders run one model."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.plan import W4A16_GROUP, Plan, Shape
from tokenmill.backends.machine import compute_dtype


def number_format(device: torch.device) -> torch.dtype:
    return compute_dtype(torch.bfloat16, device) if device.type == "cuda" else torch.bfloat16


def random_weight(name: str, size: tuple[int, ...], device: torch.device) -> Tensor:
    """Zeros would let the card run cooler, and so faster.

    At a width of 4096 the spread is 0.02, which transformers starts from.
    """
    tensor = torch.ones(size, dtype=number_format(device), device=device)
    if len(size) == 1:
        return tensor
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return tensor.normal_(std=1.28 / size[-1] ** 0.5, generator=generator)


def quantized(weight: Tensor, stored: str) -> tuple[Tensor, Tensor]:
    """The levels, as `[out, groups, group]`, and each group's scale. FP8 has one for each row."""
    if stored == "FP8":
        scales = weight.float().abs().amax(dim=1, keepdim=True) / 448
        return (weight / scales).to(torch.float8_e4m3fn)[:, None], scales
    groups = weight.float().unflatten(1, (-1, math.gcd(W4A16_GROUP, weight.shape[1])))
    scales = (groups.abs().amax(dim=2) / 7.5).half()
    return (groups / scales[..., None]).round().clamp(-8, 7), scales


def transformers_model(plan: Plan, shape: Shape, device: torch.device) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(**shape.config(plan.context_length))
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=number_format(device))
    for name, parameter in model.requires_grad_(False).named_parameters():
        # The names are those that Tokenmill's loader asks for.
        is_head = shape.tied and "embed_tokens" in name
        own_name = "lm_head.weight" if is_head else name.removeprefix("model.")
        parameter.copy_(random_weight(own_name, parameter.shape, device))
    model.generation_config.eos_token_id = None
    return model.eval()
