"""Gemma 2: a norm before and after each block, soft caps, and a window in every other layer."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.models.config import Config
from tokenmill.models.layers.embedding import Embedding
from tokenmill.models.layers.norm import RMS_NORM_PLUS_ONE, NormKind
from tokenmill.models.llama import LLAMA_LIKE, FeedForward, Layer, Llama, Mixer
from tokenmill.models.loading.builder import Builder
from tokenmill.weights.gguf.metadata import decoder_keys
from tokenmill.weights.gguf.reader import GgufReader, Source

GEMMA_LIKE = LLAMA_LIKE | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window": 4096,
    "layer_types": None,
    "final_logit_softcapping": None,
}


class SandwichLayer(Layer):
    """`h += norm(mixer(norm(h)))`, then `h += norm(feed_forward(norm(h)))`."""

    def __init__(self, build: Builder, norm: NormKind, mixer: Mixer, mlp: FeedForward) -> None:
        before = norm(build, "input_layernorm"), norm(build, "pre_feedforward_layernorm")
        super().__init__(build, before, mixer, mlp)
        self.after_mixer = norm(build, "post_attention_layernorm")
        self.after_feed_forward = norm(build, "post_feedforward_layernorm")

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        x, residual = self.mix(x, residual, step)
        x, residual = self.feed_forward_norm(self.after_mixer(x, None)[0], residual)
        x = self.ops.sum_over_ranks(self.feed_forward(x, step))
        return self.after_feed_forward(x, None)[0], residual


class Gemma2(Llama):
    name, class_name = "Gemma 2", "Gemma2ForCausalLM"
    defaults = GEMMA_LIKE | {
        "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    spellings: ClassVar[Config] = {"hidden_act": "hidden_activation"}
    norm = RMS_NORM_PLUS_ONE

    def embedding(self, build: Builder) -> Callable[[Step], Tensor]:
        return Embedding(build, "embed_tokens", scale=build.hidden_size**0.5)

    def layer(self, build: Builder, index: int) -> Layer:
        mixer = self.mixer(build, index)
        return SandwichLayer(build, self.norm, mixer, self.feed_forward(build, index))

    def mixer(self, build: Builder, index: int) -> Mixer:
        layer_type, scale = self.layer_types[index], self.config["query_pre_attn_scalar"] ** -0.5
        return self.attention(build.at("self_attn"), layer_type, self.rope(index), scale=scale)


class Gguf(GgufReader):
    names: ClassVar[Config] = {
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def read_config(self) -> dict[str, Any]:
        # The first files have neither a window nor the caps.
        config = decoder_keys(self.meta, "gemma2") | self.windows(period=2, usual_window=4096)
        return config | {
            "final_logit_softcapping": self.meta("final_logit_softcapping", 30.0) or None,
            "attn_logit_softcapping": self.meta("attn_logit_softcapping", 50.0),
            "query_pre_attn_scalar": self.query_scalar(config, layers_of_27b=46),
        }

    def query_scalar(self, config: Config, layers_of_27b: int) -> int:
        """No file holds this. Only the 27B models differ from the size of a head."""
        per_head = config["hidden_size"] // config["num_attention_heads"]
        return int(per_head if self.meta.num_layers == layers_of_27b else config["head_dim"])

    def restore(self, module: str, source: Source) -> Source:
        return source.minus_one() if module.endswith("_norm") else source
