"""BERT, RoBERTa and XLM-R: learned positions, and a layer norm after each residual sum."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.step import Ints
from tokenmill.models.config import Config
from tokenmill.models.family import Encoder
from tokenmill.models.heads import Classifier, dense
from tokenmill.models.layers.attention import FULL, Attention, EncoderAttention
from tokenmill.models.layers.embedding import Embedding
from tokenmill.models.layers.mlp import PlainMlp
from tokenmill.models.layers.norm import LAYER_NORM
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming


class BertAttention(EncoderAttention):
    qkv_names, out_name = ("self.query", "self.key", "self.value"), "output.dense"
    always_qkv_bias = always_out_bias = True


class Layer:
    """`h = norm(h + attention(h))`, then `h = norm(h + mlp(h))`."""

    def __init__(self, build: Builder, attention: Attention, attention_norm: str) -> None:
        self.ops, self.attention, self.drops_rows = build.ops, attention, False
        self.attention_norm = LAYER_NORM(build, attention_norm)
        self.mlp = PlainMlp(build, "intermediate.dense", "output.dense")
        self.mlp_norm = LAYER_NORM(build, "output.LayerNorm")

    def __call__(self, h: Tensor, step: Step) -> Tensor:
        x = self.attention(h, step)  # [rows, heads * head_dim]
        residual: Tensor | None = h
        if self.drops_rows:
            x, residual = self.ops.logit_rows(x, residual, step)
        h, _ = self.attention_norm(self.attention.out(x, step), residual)  # [rows, hidden_size]
        return self.mlp_norm(self.mlp(h, step), h)[0]


class Bert(Encoder):
    name, class_name = "BERT", "BertModel"
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "gelu",
        "rms_norm_eps": 1e-12,
        "type_vocab_size": 2,
    }
    spellings: ClassVar[Config] = {"rms_norm_eps": "layer_norm_eps"}
    fixed: ClassVar[Config] = {"position_embedding_type": "absolute"}
    naming = Naming(
        embedding="embeddings.word_embeddings",
        layers="encoder.layer",
        final_norm="embeddings.word_embeddings",
        respellings={"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"},
        beside_body=("classifier.",),
    )

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        self.num_positions = self.config.size("max_position_embeddings")
        learned = self.learned_table(build.at("embeddings"))
        self.embed = Embedding(build, self.naming.embedding, positions=learned)
        self.embed_norm = LAYER_NORM(build, "embeddings.LayerNorm")
        indices = range(self.config.size("num_hidden_layers"))
        self.layers = [self.layer(build.at(f"encoder.layer.{index}")) for index in indices]
        self.layers[-1].drops_rows = True

    def forward(self, step: Step) -> Tensor:
        h, _ = self.embed_norm(self.embed(step), None)  # [rows, hidden_size]
        for layer in self.layers:
            h = layer(h, step)
        return h

    def layer(self, build: Builder) -> Layer:
        attention = BertAttention(build.at("attention"), FULL, rope=None)
        return Layer(build, attention, "attention.output.LayerNorm")

    def learned_table(self, build: Builder) -> Tensor:
        """The sum for each type of token and each position: `[types * positions, hidden_size]`."""
        count = self.config.size("type_vocab_size")
        types = build.float_matrix("token_type_embeddings", count, is_looked_up=True)
        positions = build.float_matrix("position_embeddings", self.num_positions, is_looked_up=True)
        return (types.float()[:2, None] + positions.float()).flatten(0, 1)

    def positions(self, token_ids: Ints, second_start: int) -> Ints:
        positions = super().positions(token_ids, second_start)
        if self.config["type_vocab_size"] > 1:
            positions[second_start:] += self.num_positions
        return positions

    def classifier(self, build: Builder) -> Classifier:
        layers = dense(build, "pooler.dense"), np.tanh, dense(build, "classifier", 1)
        return Classifier("cls", layers)


class Roberta(Bert):
    """Positions count on from the padding token's id, which keeps that one for itself."""

    name, class_name = "RoBERTa", "RobertaModel"
    defaults = Bert.defaults | {"pad_token_id": 1}

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        build.sizes.reaches.append(self.num_positions - self.config["pad_token_id"] - 1)

    def positions(self, token_ids: Ints, second_start: int) -> Ints:
        is_text = token_ids != self.config["pad_token_id"]
        positions: Ints = is_text.cumsum(dtype=np.int32) * is_text + self.config["pad_token_id"]
        return positions

    def classifier(self, build: Builder) -> Classifier:
        layers = dense(build, "classifier.dense"), np.tanh, dense(build, "classifier.out_proj", 1)
        return Classifier("cls", layers)


class XlmRoberta(Roberta):
    name, class_name = "XLM-R", "XLMRobertaModel"
