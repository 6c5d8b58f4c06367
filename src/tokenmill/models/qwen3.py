"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from typing import ClassVar

from tokenmill.models.config import Config, FamilyConfig
from tokenmill.models.layers.attention import Attention, ends_period
from tokenmill.models.layers.mlp import Experts, Mlp
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.llama import FeedForward, Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.qwen2 import Qwen2


class Qwen3Attention(Attention):
    head_norm = RMS_NORM


class Qwen3(Qwen2):
    name, class_name = "Qwen3", "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128, "attention_bias": False}
    attention = Qwen3Attention


class Qwen3Moe(Llama):
    name, class_name = "Qwen3 MoE", "Qwen3MoeForCausalLM"
    defaults = Llama.defaults | {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    fixed: ClassVar[Config] = {
        "qkv_bias": False,
        "use_qk_norm": True,
        "shared_expert_intermediate_size": 0,
    }
    attention = Qwen3Attention

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return experts_or_mlp(build, index)


def experts_or_mlp(build: Builder, index: int) -> FeedForward:
    if has_experts(build.config, index):
        return Experts(build.at("mlp"), "gate", "moe_intermediate_size")
    return Mlp(build.at("mlp"))


def has_experts(config: FamilyConfig, index: int) -> bool:
    is_due = ends_period(index, config.size("decoder_sparse_step"))
    return bool(is_due and config["num_experts"] and index not in (config["mlp_only_layers"] or ()))
