"""transformers' routers at published sizes, and specs that say the same."""

import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextTopKRouter

from tests.support.probes import randn
from tokenmill.backends.specs import ExpertsSpec

SIZES = {
    "DeepSeek V3": (256, 8, 8, 4),
    "Kimi K2": (384, 8, 1, 1),
    "Nemotron 3 Super": (512, 22, 1, 1),
    "Qwen3-Next": (512, 10, 1, 1),
}
"""The experts, how many are chosen, the groups, and how many are kept."""


def published_router(name, width):
    """The spec, and a function that gives each expert's weight for each row."""
    count, top_k, num_groups, top_groups = SIZES[name]
    weight = randn(count, width, seed=3) / width**0.5
    keys = {"hidden_size": width, "num_experts_per_tok": top_k, "norm_topk_prob": True}
    if name == "Qwen3-Next":
        router = Qwen3NextTopKRouter(AutoConfig.for_model("qwen3_next", num_experts=count, **keys))
        spec = ExpertsSpec(weight, top_k, "silu")
    else:
        keys |= {"n_routed_experts": count, "n_group": num_groups, "topk_group": top_groups}
        config = AutoConfig.for_model("deepseek_v3", routed_scaling_factor=2.5, **keys)
        router = DeepseekV3TopkRouter(config)
        # Every biased score is negative, so a dropped group may not count as 0.
        bias = router.e_score_correction_bias.copy_(randn(count, seed=4) / 20 - 2)
        scales = torch.full((count,), 2.5)
        more = {"selection_bias": bias, "num_groups": num_groups, "top_groups": top_groups}
        spec = ExpertsSpec(weight, top_k, "silu", expert_scales=scales, scoring="sigmoid", **more)
    router.requires_grad_(False).weight.copy_(weight)

    def weights_of(x):
        _, weights, chosen = router(x)
        return torch.zeros(len(x), count).scatter(1, chosen, weights)

    return spec, weights_of
