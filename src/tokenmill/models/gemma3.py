"""Gemma 3: Gemma 2 with head norms in place of the caps, and a rotary base for each layer type."""

from dataclasses import replace
from typing import Any

from tokenmill.backends.specs import AttentionSpec
from tokenmill.models import gemma2
from tokenmill.models.layers.attention import FULL, SLIDING, Attention
from tokenmill.models.layers.norm import RMS_NORM_PLUS_ONE
from tokenmill.models.layers.rotary import Rope, by_layer_type, read_rope
from tokenmill.models.loading.builder import Builder
from tokenmill.weights.gguf.metadata import decoder_keys


class Gemma3Attention(Attention):
    head_norm = RMS_NORM_PLUS_ONE

    def spec(self, build: Builder) -> AttentionSpec:
        """An image's tokens see each other in every layer."""
        has_images = build.config.outer["model_type"] == "gemma3"
        return replace(super().spec(build), is_bidirectional=has_images)


class Gemma3(gemma2.Gemma2):
    name, class_name = "Gemma 3", "Gemma3ForCausalLM"
    defaults = gemma2.GEMMA_LIKE | {
        # The published configs leave these three out.
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    }
    attention = Gemma3Attention
    overflows_float16 = True

    def rope(self, index: int) -> Rope:
        config, layer_type = self.config, self.layer_types[index]
        own = by_layer_type(config.written.get("rope_parameters") or {}).get(layer_type) or {}
        if layer_type == SLIDING:
            return read_rope(config, self.head_dim, own, theta=config["rope_local_base_freq"])
        return read_rope(config, self.head_dim, own | (config.written.get("rope_scaling") or {}))


class Gguf(gemma2.Gguf):
    def read_config(self) -> dict[str, Any]:
        config = self.with_two_ropes("gemma3_text")
        config["query_pre_attn_scalar"] = self.query_scalar(config, layers_of_27b=62)
        # Ollama's files have their own name for this, and a cap that training never had.
        if theta := self.meta("rope.global.freq_base", None):
            config["rope_parameters"][FULL]["rope_theta"] = theta
            config["final_logit_softcapping"] = None
        return config

    def with_two_ropes(self, model_type: str) -> dict[str, Any]:
        meta = self.meta
        config = decoder_keys(meta, model_type) | self.windows(period=6)
        theta = meta("rope.freq_base_swa", meta("rope.local.freq_base", 10_000.0))
        local = {"rope_type": "default", "rope_theta": theta}
        return config | {
            "final_logit_softcapping": meta("final_logit_softcapping", None) or None,
            "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        }
