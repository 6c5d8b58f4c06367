"""GPT-2: learned positions, layer norms, biases throughout, and an MLP with no gate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import FULL, Attention
from tokenmill.models.layers.embedding import Embedding
from tokenmill.models.layers.mlp import PlainMlp
from tokenmill.models.layers.norm import LAYER_NORM
from tokenmill.models.llama import FeedForward, Layer, Llama, Mixer
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.blocks import FORMATS
from tokenmill.weights.gguf.reader import GgufReader, Source


class Gpt2Attention(Attention):
    qkv_names, out_name = ("c_attn",), "c_proj"
    always_qkv_bias = always_out_bias = True


class Gpt2(Llama):
    name, class_name = "GPT-2", "GPT2LMHeadModel"
    defaults: ClassVar[dict[str, Any]] = {
        "intermediate_size": None,
        "hidden_act": "gelu_new",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }
    spellings: ClassVar[Config] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "hidden_act": "activation_function",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
    }
    naming = Naming(embedding="wte", layers="h", final_norm="ln_f", is_transposed=True)
    norm = LAYER_NORM

    def embedding(self, build: Builder) -> Callable[[Step], Tensor]:
        positions = None
        if build.shard.is_first:
            count = self.config["max_position_embeddings"]
            positions = build.float_matrix("wpe", count, is_looked_up=True)
        return Embedding(build, "wte", positions=positions)

    def layer(self, build: Builder, index: int) -> Layer:
        norms = self.norm(build, "ln_1"), self.norm(build, "ln_2")
        return Layer(build, norms, self.mixer(build, index), self.feed_forward(build, index))

    def mixer(self, build: Builder, index: int) -> Mixer:
        scale = self.head_dim**-0.5 if self.config["scale_attn_weights"] else 1.0
        if self.config["scale_attn_by_inverse_layer_idx"]:
            scale /= index + 1
        return Gpt2Attention(build.at("attn"), FULL, rope=None, scale=scale)

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        size = self.config.size("intermediate_size", 4 * build.hidden_size)
        return PlainMlp(build.at("mlp"), "c_fc", "c_proj", size)


class Gguf(GgufReader):
    body, layers = "transformer.", "h"
    names: ClassVar[Config] = {
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    }

    def read_config(self) -> dict[str, Any]:
        return {
            "model_type": "gpt2",
            "n_embd": self.meta("embedding_length"),
            "n_inner": self.meta.shape("blk.0.ffn_up.weight")[0],
            "n_layer": self.meta.num_layers,
            "n_head": self.meta("attention.head_count"),
            "n_positions": self.meta.shape("position_embd.weight")[0],
            "layer_norm_epsilon": self.meta("attention.layer_norm_epsilon"),
        }

    def restore(self, module: str, source: Source) -> Source:
        is_float_matrix = len(source.shape) == 2 and source.stored.type.name not in FORMATS
        is_transposed = is_float_matrix and source.name.startswith("blk.")
        return replace(source, restore=torch.t) if is_transposed else source
