"""LFM2 and LFM2.5: short convolutions in most layers, and attention with QK norms in the rest."""

from dataclasses import replace
from typing import Any, ClassVar

from tokenmill.models import llama
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import FULL, Attention
from tokenmill.models.layers.mlp import Experts, Mlp
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.layers.recurrent import ShortConv
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.metadata import decoder_keys, expert_keys, require_sigmoid_routing
from tokenmill.weights.gguf.reader import GgufReader, Source

_CONV = "conv"
_OLD_KEYS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
_DEFAULTS = llama.LLAMA_LIKE | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": True,
    "conv_bias": False,
    "layer_types": None,
    "full_attn_idxs": None,
}


class Lfm2Attention(Attention):
    out_name, head_norm = "out_proj", RMS_NORM


class Lfm2(llama.Llama):
    name, class_name = "LFM2", "Lfm2ForCausalLM"
    defaults = _DEFAULTS | {
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    spellings: ClassVar[Config] = {"rms_norm_eps": "norm_eps"}
    fixed: ClassVar[Config] = {"hidden_act": "silu"}
    naming = Naming(
        final_norm="embedding_norm",
        respellings={f".{each}_norm.": f".{each}_layernorm." for each in "qk"},
    )
    attention, other_layer_type = Lfm2Attention, _CONV

    @classmethod
    def modernize(cls, config: Config) -> Config:
        return {**config, **{new: config[old] for old, new in _OLD_KEYS.items() if old in config}}

    def is_full(self, index: int) -> bool:
        return (listed := self.config["full_attn_idxs"]) is None or index in listed

    def layer(self, build: Builder, index: int) -> llama.Layer:
        norms = self.norm(build, "operator_norm"), self.norm(build, "ffn_norm")
        return llama.Layer(build, norms, self.mixer(build, index), self.feed_forward(build, index))

    def mixer(self, build: Builder, index: int) -> llama.Mixer:
        is_full = self.layer_types[index] == FULL
        return super().mixer(build, index) if is_full else ShortConv(build.at("conv"))

    def feed_forward(self, build: Builder, index: int) -> llama.FeedForward:
        config, size = self.config, self.config.size("intermediate_size")
        if config.get("block_auto_adjust_ff_dim"):
            size = 2 * size // 3
            if (multiplier := config["block_ffn_dim_multiplier"]) is not None:
                size = int(multiplier * size)
                size += -size % config.size("block_multiple_of")
        return Mlp(build.at("feed_forward"), size, ("w1", "w3"), "w2")


class Lfm2Moe(Lfm2):
    name, class_name = "LFM2 MoE", "Lfm2MoeForCausalLM"
    defaults = _DEFAULTS | {
        "num_dense_layers": 2,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }

    def feed_forward(self, build: Builder, index: int) -> llama.FeedForward:
        if index < self.config["num_dense_layers"]:
            return super().feed_forward(build, index)
        build, size_key = build.at("feed_forward"), "moe_intermediate_size"
        bias = "expert_bias" if self.config["use_expert_bias"] else None
        return Experts(build, "gate", size_key, scoring="sigmoid", selection_bias=bias)


class Gguf(GgufReader):
    names: ClassVar[Config] = {
        "token_embd_norm": "embedding_norm",
        "attn_norm": "operator_norm",
        **{f"attn_{each}_norm": f"self_attn.{each}_layernorm" for each in "qk"},
        "attn_output": "self_attn.out_proj",
        **{
            f"shortconv.{module}.{kind}": f"conv.{module}.{kind}"
            for module in ("conv", "in_proj", "out_proj")
            for kind in ("weight", "bias")
        },
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    }

    def read_config(self) -> dict[str, Any]:
        meta, is_sparse = self.meta, self.meta.architecture == "lfm2moe"
        config = decoder_keys(meta, "lfm2_moe" if is_sparse else "lfm2")
        kv_heads, stored = config["num_key_value_heads"], meta.header.tensors
        config |= {
            "norm_eps": config["rms_norm_eps"],
            "num_key_value_heads": max(kv_heads),
            "layer_types": [FULL if count else _CONV for count in kv_heads],
            "conv_L_cache": meta("shortconv.l_cache"),
            "conv_bias": any(name.endswith("shortconv.conv.bias") for name in stored),
        }
        if not is_sparse:
            return config | {"block_auto_adjust_ff_dim": False}
        require_sigmoid_routing(meta)
        return config | {
            **expert_keys(meta, "num_experts"),
            "moe_intermediate_size": meta("expert_feed_forward_length"),
            "num_dense_layers": meta("leading_dense_block_count", 0),
            "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in stored),
            "routed_scaling_factor": meta("expert_weights_scale", 1.0),
        }

    def restore(self, module: str, source: Source) -> Source:
        if source.name.endswith("shortconv.conv.weight"):
            return replace(source, restore=lambda values: values[:, None])
        return source
