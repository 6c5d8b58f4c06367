"""ModernBERT: Llama's layers with no mask, layer norms, and a window in two layers of three."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import AttentionSpec
from tokenmill.models.config import Config
from tokenmill.models.family import Encoder
from tokenmill.models.heads import Classifier, dense, gelu, layer_norm
from tokenmill.models.layers.attention import FULL, SLIDING, EncoderAttention, read_heads
from tokenmill.models.layers.embedding import Embedding
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.norm import NormKind
from tokenmill.models.layers.rotary import Rope, by_layer_type, read_rope, rope_parameters
from tokenmill.models.llama import Layer
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming

_NORM = NormKind(centered=True)


class ModernBertAttention(EncoderAttention):
    qkv_names, out_name = ("Wqkv",), "Wo"

    def __init__(self, build: Builder, layer_type: str, rope: Rope) -> None:
        half = build.config.size("local_attention") // 2
        self._window = half + 1 if layer_type == SLIDING else None
        super().__init__(build, FULL, rope)

    def spec(self, build: Builder) -> AttentionSpec:
        return replace(super().spec(build), window=self._window)


class ModernBert(Encoder):
    name, class_name = "ModernBERT", "ModernBertModel"
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "gelu",
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "layer_types": None,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "classifier_pooling": "cls",
        "classifier_bias": False,
    }
    spellings: ClassVar[Config] = {"hidden_act": "hidden_activation", "rms_norm_eps": "norm_eps"}
    fixed: ClassVar[Config] = {"norm_bias": False, "classifier_activation": "gelu"}
    naming = Naming(
        embedding="embeddings.tok_embeddings",
        final_norm="final_norm",
        beside_body=("head.", "classifier."),
    )

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        self.embed = Embedding(build, self.naming.embedding)
        self.embed_norm = _NORM(build, "embeddings.norm")
        indices = range(self.config.size("num_hidden_layers"))
        self.layers = [self.layer(build.at(f"layers.{index}"), index) for index in indices]
        self.layers[-1].drops_rows = True
        self.last_norm = _NORM(build, "final_norm")

    def forward(self, step: Step) -> Tensor:
        x, _ = self.embed_norm(self.embed(step), None)  # [rows, hidden_size]
        residual: Tensor | None = None
        for layer in self.layers:
            x, residual = layer(x, residual, step)
        return self.last_norm(x, residual)[0]

    def layer(self, build: Builder, index: int) -> Layer:
        # The first layer's input has been normalized already.
        first_norm = _NORM(build, "attn_norm") if index else lambda x, residual: (x, x)
        attention = ModernBertAttention(build.at("attn"), *self.type_and_rope(index))
        mlp = Mlp(build.at("mlp"), into=["Wi"], out="Wo")
        return Layer(build, (first_norm, _NORM(build, "mlp_norm")), attention, mlp)

    def type_and_rope(self, index: int) -> tuple[str, Rope]:
        config = self.config
        layer_type = SLIDING if index % config.size("global_attn_every_n_layers") else FULL
        if listed := config["layer_types"]:
            layer_type = listed[index]
        parameters = by_layer_type(rope_parameters(config)).get(layer_type) or {}
        theta = config["global_rope_theta" if layer_type == FULL else "local_rope_theta"]
        head_dim = read_heads(config).head_dim
        return layer_type, read_rope(
            config, head_dim, parameters, theta or config["global_rope_theta"]
        )

    def classifier(self, build: Builder) -> Classifier:
        first = dense(build, "head.dense", has_bias=self.config["classifier_bias"])
        norm = layer_norm(_NORM.weights(build, "head.norm", build.hidden_size))
        layers = first, gelu, norm, dense(build, "classifier", 1)
        return Classifier(self.config["classifier_pooling"], layers)
