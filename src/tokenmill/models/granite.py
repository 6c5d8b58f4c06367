"""Granite 3: Llama with multipliers on embeddings, scores, residuals and logits."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from tokenmill.backends.protocol import Norm, Step
from tokenmill.models import llama
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import FULL, Attention
from tokenmill.models.layers.mlp import Experts
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.metadata import decoder_keys, expert_keys


class Granite(llama.Llama):
    name, class_name = "Granite", "GraniteForCausalLM"
    defaults = llama.LLAMA_LIKE | {
        "attention_bias": False,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }

    def embedding(self, build: Builder) -> Callable[[Step], Tensor]:
        """The multiplier applies to the embeddings that a request gives, too."""
        embed, ops = super().embedding(build), self.ops
        multiplier = float(self.config["embedding_multiplier"])
        return lambda step: ops.scaled(embed(step), multiplier)

    def layer(self, build: Builder, index: int) -> llama.Layer:
        layer = super().layer(build, index)
        layer.scale = float(self.config["residual_multiplier"])
        return layer

    def mixer(self, build: Builder, index: int) -> llama.Mixer:
        scale = float(self.config["attention_multiplier"])
        return Attention(build.at("self_attn"), FULL, self.rope(index), scale=scale)

    def final_norm(self, build: Builder) -> Norm:
        """Dividing the hidden states divides the logits, and costs no pass over them."""
        return self.norm(build, "norm", scale=1 / self.config["logits_scaling"])


class GraniteMoe(Granite):
    name, class_name = "Granite MoE", "GraniteMoeForCausalLM"
    spellings: ClassVar[Config] = {"num_experts": "num_local_experts"}
    fixed: ClassVar[Config] = {"norm_topk_prob": True, "shared_intermediate_size": 0}
    naming = Naming(respellings={".block_sparse_moe.": ".mlp.", "router.layer": "router"})

    def feed_forward(self, build: Builder, index: int) -> llama.FeedForward:
        return Experts(build.at("block_sparse_moe"), router="router.layer")


class Gguf(llama.Gguf):
    names: ClassVar[Config] = {"ffn_gate_inp": "block_sparse_moe.router.layer"}

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        meta("expert_used_count", 0)
        is_sparse = meta("expert_count", 0)
        config = decoder_keys(meta, "granitemoe" if is_sparse else "granite")
        return config | {
            **(expert_keys(meta) if is_sparse else {}),
            "attention_multiplier": meta("attention.scale", 0) or config["head_dim"] ** -0.5,
            "embedding_multiplier": meta("embedding_scale", 0) or 1.0,
            "residual_multiplier": meta("residual_scale", 0) or 1.0,
            "logits_scaling": meta("logit_scale", 0) or 1.0,
        }
