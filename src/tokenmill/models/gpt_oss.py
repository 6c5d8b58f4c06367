"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped gate."""

from dataclasses import replace
from typing import Any, ClassVar

from tokenmill.backends.specs import AttentionSpec, ClampedSwiglu
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.mlp import Experts
from tokenmill.models.layers.rotary import Rope, read_rope, rope_parameters
from tokenmill.models.llama import LLAMA_LIKE, FeedForward, Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.metadata import decoder_keys, expert_keys, expert_size
from tokenmill.weights.gguf.reader import GgufReader

_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}


class SinkAttention(Attention):
    def spec(self, build: Builder) -> AttentionSpec:
        sinks = build.floats("sinks", self.heads.num_heads)[list(self.own_heads)]
        return replace(super().spec(build), sinks=sinks.float())


class GptOss(Llama):
    name, class_name = "gpt-oss", "GptOssForCausalLM"
    defaults = LLAMA_LIKE | {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "sliding_window_pattern": 2,
        "layer_types": None,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    spellings: ClassVar[Config] = {"num_experts": "num_local_experts"}
    fixed: ClassVar[Config] = {"norm_topk_prob": True, "hidden_act": "silu"}
    naming = Naming(interleaves_experts=True, respellings={".router.": ".router.linear."})
    attention = SinkAttention

    def rope(self, index: int) -> Rope:
        return read_rope(self.config, self.head_dim, rope_parameters(self.config, _ROPE))

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        gate = ClampedSwiglu(float(self.config["swiglu_alpha"]), float(self.config["swiglu_limit"]))
        return Experts(build.at("mlp"), "router", activation=gate, has_biases=True)


class Gguf(GgufReader):
    names: ClassVar[Config] = {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}

    def read_config(self) -> dict[str, Any]:
        config = decoder_keys(self.meta, "gpt_oss") | expert_keys(self.meta) | self.windows(2)
        if config["rope_parameters"]["rope_type"] == "yarn":
            config["rope_parameters"].setdefault("truncate", False)  # Earlier files do not say.
        return config | {"intermediate_size": expert_size(self.meta)}
