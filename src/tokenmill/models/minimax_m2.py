"""MiniMax M2 to M2.7: experts routed by sigmoid, and norms of queries and keys across all heads."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import QkNormSpec
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.mlp import Experts
from tokenmill.models.llama import LLAMA_LIKE, FeedForward, Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.metadata import (
    decoder_keys,
    expert_keys,
    expert_size,
    require_sigmoid_routing,
)
from tokenmill.weights.gguf.reader import GgufReader


class QkNormAttention(Attention):
    def project(self, build: Builder, qkv: list[Slice]) -> None:
        super().project(build, qkv)
        queries, keys, _ = qkv
        weights = [
            build.floats(f"{name}.weight", part.shape[0])[list(part.rows)]
            for name, part in (("q_norm", queries), ("k_norm", keys))
        ]
        # Where several ranks hold one KV head, the first of them counts it.
        counts_keys = self.own_heads.start % (self.heads.num_heads // self.heads.num_kv_heads) == 0
        shares = 1 / queries.shape[0], counts_keys / keys.shape[0]
        eps = float(build.config["rms_norm_eps"])
        spec = QkNormSpec(torch.cat(weights), eps, len(queries.rows), shares)
        self._norm = build.backend.qk_norm(spec, partial(build.ops.sum_over_ranks, width=2))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.attend(self._norm(self.qkv(x, step)), step)


class MiniMaxM2(Llama):
    name, class_name = "MiniMax M2", "MiniMaxM2ForCausalLM"
    defaults = LLAMA_LIKE | {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5_000_000.0,
        "partial_rotary_factor": 1.0,
        "num_nextn_predict_layers": 0,
    }
    spellings: ClassVar[Config] = {
        "num_experts": "num_local_experts",
        "num_nextn_predict_layers": "num_mtp_modules",
    }
    fixed: ClassVar[Config] = {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
    }
    naming = Naming(respellings={".block_sparse_moe.": ".mlp."})
    attention = QkNormAttention

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        build, bias = build.at("block_sparse_moe"), "e_score_correction_bias"
        return Experts(build, "gate", scoring="sigmoid", selection_bias=bias)

    @classmethod
    def modernize(cls, config: Config) -> Config:
        if not (num_dims := config.get("rotary_dim")):
            return config
        fraction = num_dims / config.get("head_dim", cls.defaults["head_dim"])
        return {"partial_rotary_factor": fraction, **config}


class Gguf(GgufReader):
    names: ClassVar[Config] = {"exp_probs_b.bias": "mlp.e_score_correction_bias"}

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        require_sigmoid_routing(meta)
        config = decoder_keys(meta, "minimax_m2") | expert_keys(meta)
        return config | {"intermediate_size": expert_size(meta)}
