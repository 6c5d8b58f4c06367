"""Phi-3 and Phi-4: Llama with stacked projections, in which only part of a head may turn."""

from typing import Any, ClassVar

from tokenmill.models.config import Config
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.rotary import Rope, read_rope, rope_parameters
from tokenmill.models.llama import LLAMA_LIKE, FeedForward, Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.weights.gguf.metadata import decoder_keys
from tokenmill.weights.gguf.reader import GgufReader


class Phi3Attention(Attention):
    qkv_names = ("qkv_proj",)


class Phi3(Llama):
    name, class_name = "Phi-3", "Phi3ForCausalLM"
    defaults = LLAMA_LIKE | {
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
    }
    attention = Phi3Attention

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return Mlp(build.at("mlp"), into=["gate_up_proj"])

    def rope(self, index: int) -> Rope:
        options = rope_parameters(self.config)
        if options.get("rope_type", options.get("type")) in ("su", "yarn"):
            options["rope_type"] = "longrope"  # Early configs mean it by those names.
        return read_rope(self.config, self.head_dim, options)


class Gguf(GgufReader):
    names: ClassVar[Config] = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        original = meta("rope.scaling.original_context_length", meta("context_length"))
        return decoder_keys(meta, "phi3") | {
            "original_max_position_embeddings": original,
            "sliding_window": meta("attention.sliding_window", 0) or None,
        }
