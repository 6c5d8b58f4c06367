"""GLM-4.5 to 4.7: DeepSeek's experts, after grouped-query attention that turns half of a head."""

from typing import Any, ClassVar

from tokenmill.models.config import Config
from tokenmill.models.layers.attention import FULL, Attention
from tokenmill.models.layers.mlp import ROUTING_KEYS, deepseek_feed_forward
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.llama import FeedForward, Llama, Mixer
from tokenmill.models.loading.builder import Builder
from tokenmill.weights.gguf.metadata import decoder_keys, require_sigmoid_routing, routing_keys
from tokenmill.weights.gguf.reader import GgufReader


class GlmAttention(Attention):
    never_out_bias = True


class NormedAttention(GlmAttention):
    head_norm = RMS_NORM


class Glm4Moe(Llama):
    name, class_name = "GLM-4 MoE", "Glm4MoeForCausalLM"
    defaults = Llama.defaults | {
        **ROUTING_KEYS,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
        "num_nextn_predict_layers": 1,
    }
    spellings: ClassVar[Config] = {"num_experts": "n_routed_experts"}
    fixed: ClassVar[Config] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}

    def mixer(self, build: Builder, index: int) -> Mixer:
        attention = NormedAttention if self.config["use_qk_norm"] else GlmAttention
        return attention(build.at("self_attn"), FULL, self.rope(index))

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return deepseek_feed_forward(build, index)


class Gguf(GgufReader):
    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        require_sigmoid_routing(meta)
        config = decoder_keys(meta, "glm4_moe") | routing_keys(meta)
        return config | {
            "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
            "attention_bias": any(meta.has(f"blk.0.attn_{each}.bias") for each in ("q", "qkv")),
            "use_qk_norm": meta.has("blk.0.attn_q_norm.weight"),
        }
