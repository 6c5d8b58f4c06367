"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values. Late layers may slide."""

from dataclasses import replace
from typing import Any, ClassVar

from tokenmill.models.config import Config
from tokenmill.models.layers.attention import Attention
from tokenmill.models.llama import LLAMA_LIKE, Llama
from tokenmill.weights.gguf.metadata import decoder_keys, expert_keys, expert_size
from tokenmill.weights.gguf.reader import GgufReader, Source


class Qwen2Attention(Attention):
    always_qkv_bias = True


class Qwen2(Llama):
    name, class_name = "Qwen2", "Qwen2ForCausalLM"
    defaults = LLAMA_LIKE | {
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "max_window_layers": 28,
        "layer_types": None,
    }
    attention: ClassVar[type[Attention]] = Qwen2Attention

    def is_full(self, index: int) -> bool:
        return bool(index < self.config["max_window_layers"])


GGUF_TYPES = {
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",  # Served through transformers.
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3vl": "qwen3_vl_text",
    "qwen3vlmoe": "qwen3_vl_moe_text",
}


class Gguf(GgufReader):
    """Qwen3 and Qwen3-VL are stored in the same way."""

    names: ClassVar[Config] = {
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{e}_shexp": f"mlp.shared_expert.{e}_proj" for e in ("gate", "up", "down")},
    }

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        config = decoder_keys(meta, GGUF_TYPES[meta.architecture])
        if not meta.architecture.endswith("moe"):
            return config
        meta("expert_shared_feed_forward_length", 0)
        if meta.has(shared := "blk.0.ffn_up_shexp.weight"):
            config["shared_expert_intermediate_size"] = meta.shape(shared)[0]
        return config | {
            **expert_keys(meta, "num_experts"),
            "moe_intermediate_size": expert_size(meta),
            "norm_topk_prob": meta.architecture != "qwen2moe",
        }

    def restore(self, module: str, source: Source) -> Source:
        if module == "ffn_gate_inp_shexp":
            return replace(source, restore=lambda values: values.reshape(1, -1))
        return source
