"""Llama: RMS norms before grouped-query attention with rotary positions, and before a gated MLP.

Most families subclass it, and replace the methods that make the blocks in which they differ.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from tokenmill.backends.protocol import Norm, Step
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import (
    FULL,
    SLIDING,
    Attention,
    ends_period,
    read_heads,
    read_layer_types,
)
from tokenmill.models.layers.embedding import Embedding
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.norm import RMS_NORM, NormKind
from tokenmill.models.layers.rotary import Rope, read_rope, rope_parameters
from tokenmill.models.loading.builder import Builder, Projection
from tokenmill.weights.gguf.metadata import decoder_keys, expert_keys
from tokenmill.weights.gguf.reader import GgufReader, Source

FeedForward = Callable[[Tensor, Step], Tensor]

LLAMA_LIKE: dict[str, Any] = {
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}


class Mixer(Protocol):
    """A block through which tokens see each other. It appends its cache to `build.sizes.caches`."""

    out: Projection
    """Takes the block's result, and gives this rank's term of `[rows, hidden_size]`."""
    can_drop_rows: bool
    """Whether the back ends can drop rows between the block and `out`."""

    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class Tap(Protocol):
    """Reads the residual stream of every row, as a `DraftHead` does."""

    taps: Sequence[int]

    def remember(self, tapped: Sequence[Tensor], step: Step) -> None: ...


class Layer:
    """`h += scale * mixer(norm(h))`, then `h += scale * feed_forward(norm(h))`.

    The residual stream `h` is passed as two terms, `x + residual`, since a norm adds them for free.
    """

    def __init__(
        self, build: Builder, norms: tuple[Norm, Norm], mixer: Mixer, feed_forward: FeedForward
    ) -> None:
        self.ops, self.mixer, self.feed_forward, self.scale = build.ops, mixer, feed_forward, 1.0
        self.mixer_norm, self.feed_forward_norm = norms
        self.drops_rows = False
        """After the last mixer, only the rows that a head wants are of any use."""

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        x, residual = self.mix(x, residual, step)
        x, residual = self.feed_forward_norm(self.ops.scaled(x, self.scale), residual)
        x = self.ops.sum_over_ranks(self.feed_forward(x, step))
        return self.ops.scaled(x, self.scale), residual

    def mix(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, Tensor | None]:
        x, residual = self.mixer_norm(x, residual)  # [rows, hidden_size]
        x = self.mixer(x, step)  # [rows, own heads * head_dim]
        if self.drops_rows:
            x, residual = self.ops.logit_rows(x, residual, step)
        return self.ops.sum_over_ranks(self.mixer.out(x, step)), residual  # [rows, hidden_size]


class Llama(Family):
    name, class_name = "Llama", "LlamaForCausalLM"
    defaults = LLAMA_LIKE | {"attention_bias": False}
    attention: ClassVar[type[Attention]] = Attention
    norm: ClassVar[NormKind] = RMS_NORM
    other_layer_type: ClassVar[str] = SLIDING
    """The type of the layers that are not full attention, if the config has any."""

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        self.layer_types = self.read_layer_types()
        self.embed = self.embedding(build)
        self.layers = [
            self.layer(build.at(f"{self.naming.layers}.{index}"), index)
            for index in range(len(self.layer_types))
        ]
        self.layers[-1].drops_rows = self.layers[-1].mixer.can_drop_rows
        self.last_norm = self.final_norm(build)
        self._draft_head: Tap | None = None
        # Layers for multi-token prediction may be stored after the model's own.
        num_extra = self.config.get("num_nextn_predict_layers") or 0
        build.spare += [f"layers.{len(self.layers) + nth}." for nth in range(num_extra)]

    def feed(self, draft_head: Tap) -> None:
        self._draft_head = draft_head
        self.layers[-1].drops_rows &= len(self.layers) not in draft_head.taps

    def forward(self, step: Step) -> Tensor:
        x = self.embed(step)  # [rows, hidden_size]
        residual: Tensor | None = None
        head, tapped = self._draft_head, []
        for count, layer in enumerate(self.layers, 1):
            x, residual = layer(x, residual, step)
            if head and count in head.taps:
                tapped.append(self.ops.add(x, residual))
                if count == head.taps[-1]:
                    head.remember(tapped, step)
        if not self.layers[-1].drops_rows:
            x, residual = self.ops.logit_rows(x, residual, step)
        return self.last_norm(x, residual)[0]

    def embedding(self, build: Builder) -> Callable[[Step], Tensor]:
        return Embedding(build, self.naming.embedding)

    def layer(self, build: Builder, index: int) -> Layer:
        norms = self.norm(build, "input_layernorm"), self.norm(build, "post_attention_layernorm")
        return Layer(build, norms, self.mixer(build, index), self.feed_forward(build, index))

    def mtp_layer(self, build: Builder) -> Layer:
        """For multi-token prediction: one like the last that has full attention."""
        return self.layer(build, max(i for i, kind in enumerate(self.layer_types) if kind == FULL))

    def mixer(self, build: Builder, index: int) -> Mixer:
        return self.attention(build.at("self_attn"), self.layer_types[index], self.rope(index))

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return Mlp(build.at("mlp"))

    def final_norm(self, build: Builder) -> Norm:
        return self.norm(build, self.naming.final_norm)

    def rope(self, index: int) -> Rope | None:
        return read_rope(self.config, self.head_dim, rope_parameters(self.config))

    def read_layer_types(self) -> list[str]:
        return read_layer_types(self.config, self.is_full, self.other_layer_type)

    def is_full(self, index: int) -> bool:
        """Whether a layer has no window, in a model that has one and lists no `layer_types`."""
        return ends_period(index, self.config.get("sliding_window_pattern"))

    @property
    def head_dim(self) -> int:
        return read_heads(self.config).head_dim


class Gguf(GgufReader):
    """The architecture `llama`, under which Mistral's models are stored too."""

    names: ClassVar[Config] = {"ffn_gate_inp": "block_sparse_moe.gate"}

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        window = {"sliding_window": meta("attention.sliding_window", None) or None}
        meta("expert_used_count", 0)
        if meta("expert_count", 0):
            return decoder_keys(meta, "mixtral") | expert_keys(meta) | window
        if beta := meta("attention.temperature_scale", 0):
            config = decoder_keys(meta, "ministral3")
            config["rope_parameters"]["llama_4_scaling_beta"] = beta
            return config | window
        if window["sliding_window"]:
            return decoder_keys(meta, "mistral") | window
        return decoder_keys(meta, "llama")

    def restore(self, module: str, source: Source) -> Source:
        """The two numbers that a rotary position turns together are stored side by side."""
        if module not in ("attn_q", "attn_k"):
            return source
        heads = self.config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        if heads * self.config["head_dim"] != len(source.rows):
            raise ValueError(f"{source.name} does not have {heads} heads")
        pairs = torch.arange(len(source.rows)).view(heads, -1, 2)
        return source.take(pairs.transpose(1, 2).flatten())
