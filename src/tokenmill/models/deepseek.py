"""DeepSeek V3 and V2: latent attention, and shared experts beside routed ones. Kimi K2 is a V3."""

from dataclasses import replace
from typing import Any, ClassVar

from tokenmill.models.config import Config
from tokenmill.models.layers.latent_attention import LatentAttention
from tokenmill.models.layers.mlp import deepseek_feed_forward
from tokenmill.models.llama import FeedForward, Llama, Mixer
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.metadata import decoder_keys, routing_keys
from tokenmill.weights.gguf.reader import GgufReader, Source


class DeepseekV3(Llama):
    name, class_name = "DeepSeek V3", "DeepseekV3ForCausalLM"
    defaults = {key: e for key, e in Llama.defaults.items() if key != "attention_bias"} | {
        "rope_interleave": True,
        "num_nextn_predict_layers": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    }
    spellings: ClassVar[Config] = {"num_experts": "n_routed_experts"}
    fixed: ClassVar[Config] = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
    # Half of it is used transposed, so it could not stay packed.
    naming = Naming(never_int4=("kv_b_proj",))

    def mixer(self, build: Builder, index: int) -> Mixer:
        rope = self.rope(index)
        assert rope
        return LatentAttention(build.at("self_attn"), rope)

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return deepseek_feed_forward(build, index)

    @property
    def head_dim(self) -> int:
        """The part that turns."""
        return self.config.size("qk_rope_head_dim")

    @classmethod
    def text_config(cls, wrapper: Config) -> dict[str, Any]:
        """`kimi_k25` is tied by default."""
        return super().text_config({"tie_word_embeddings": True, **wrapper})


class DeepseekV2(DeepseekV3):
    name, class_name = "DeepSeek V2", "DeepseekV2ForCausalLM"
    defaults = DeepseekV3.defaults | {
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
        "n_group": None,
        "topk_group": None,
    }
    fixed: ClassVar[Config] = {"scoring_func": "softmax", "moe_layer_freq": 1}

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        if self.config["topk_method"] != "group_limited_greedy":
            self.config["n_group"] = 1
        return deepseek_feed_forward(build, index, "softmax")


class Gguf(GgufReader):
    """The architecture `deepseek2`, under which V3, Kimi K2 and GLM-4.7-Flash are stored too."""

    names: ClassVar[Config] = {
        **{f"attn_{e}": f"self_attn.{e}_proj" for e in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
        **{f"attn_{e}_norm": f"self_attn.{e}_layernorm" for e in ("q_a", "kv_a")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    }

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        is_v3 = meta.has(f"blk.{meta.num_layers - 1}.exp_probs_b.bias")
        if meta("expert_gating_func", 0) not in (0, 2 if is_v3 else 1):
            raise ValueError("its experts are routed neither as DeepSeek V2's nor as V3's")
        config = decoder_keys(meta, "deepseek_v3" if is_v3 else "deepseek_v2") | routing_keys(meta)
        turned, rope = meta("rope.dimension_count"), config["rope_parameters"]
        rope.pop("partial_rotary_factor", None)
        if "mscale_all_dim" in rope:  # This architecture alone stores a tenth of it.
            rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
        return config | {
            "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy",
            "q_lora_rank": meta("attention.q_lora_rank", 0) or None,
            "kv_lora_rank": meta("attention.kv_lora_rank"),
            "qk_rope_head_dim": turned,
            "qk_nope_head_dim": meta("attention.key_length_mla", config["head_dim"]) - turned,
            "v_head_dim": meta("attention.value_length_mla", meta("attention.value_length")),
            "splits_kv_b_proj": meta.has("blk.0.attn_k_b.weight"),
        }

    def restore(self, module: str, source: Source) -> Source:
        """A stack with a matrix for each head is read as the rows of one."""
        if module not in ("attn_k_b", "attn_v_b"):
            return source
        heads, height, width = source.stored.shape
        stored = replace(source.stored, shape=(heads * height, width))
        return Source(source.name, stored, range(heads * height))
