"""Mistral is Llama with a sliding window. Mixtral has experts, and Ministral 3 growing queries."""

from typing import Any, ClassVar

from tokenmill.models.config import Config, UnsupportedError
from tokenmill.models.layers.mlp import Experts
from tokenmill.models.layers.rotary import Rope, read_rope, rope_parameters
from tokenmill.models.llama import LLAMA_LIKE, FeedForward, Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming

_MISTRAL_LIKE = LLAMA_LIKE | {"num_key_value_heads": 8, "sliding_window": None}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(Llama):
    name, class_name = "Mistral", "MistralForCausalLM"
    defaults = _MISTRAL_LIKE | {"sliding_window": 4096, "layer_types": None}

    @classmethod
    def text_config(cls, wrapper: Config) -> dict[str, Any]:
        """`mistral3` is tied by default, and its defaults for the text are not Mistral's."""
        if not wrapper.get("text_config"):
            raise UnsupportedError("its language model is not described in a text_config")
        return super().text_config({"tie_word_embeddings": True, **wrapper})


class Mixtral(Llama):
    name, class_name = "Mixtral", "MixtralForCausalLM"
    defaults = _MISTRAL_LIKE | {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000.0}
    spellings: ClassVar[Config] = {"num_experts": "num_local_experts"}
    fixed: ClassVar[Config] = {"norm_topk_prob": True}
    naming = Naming(respellings={".block_sparse_moe.": ".mlp."})

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return Experts(build.at("block_sparse_moe"), router="gate")


class Ministral3(Llama):
    name, class_name = "Ministral 3", "Ministral3ForCausalLM"
    defaults = _MISTRAL_LIKE | {"head_dim": 128, "rms_norm_eps": 1e-5}

    def rope(self, index: int) -> Rope:
        options = rope_parameters(self.config, _MINISTRAL3_ROPE)
        options.pop("max_position_embeddings", None)
        growth = float(options.pop("llama_4_scaling_beta", 0))
        return read_rope(self.config, self.head_dim, options, query_growth=growth)
