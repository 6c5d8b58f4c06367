"""Reads a config into the sizes and switches that the decoder is built from."""

from dataclasses import dataclass

import torch

from tokenmill.backends.protocol import Activation
from tokenmill.errors import SetupError
from tokenmill.models.families import VISION_WRAPPERS, Family, UnsupportedError
from tokenmill.models.family_config import Config, FamilyConfig, remote_class
from tokenmill.models.layer_config import read_layers
from tokenmill.models.layer_shapes import AttentionShape, GatedDeltaShape, LayerShape
from tokenmill.models.loading.rope_keys import settle_rope

__all__ = ["Architecture", "Config", "read_architecture", "remote_class"]


@dataclass(frozen=True, slots=True)
class Architecture:
    family: Family
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerShape, ...]
    max_positions: int
    activation: Activation
    norm_eps: float
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    attention_cap: float | None
    logit_cap: float | None
    tied: bool
    """Whether the output layer is the embedding table."""
    input_scale: float
    """Multiplies the embeddings, those that a request gives included."""
    residual_scale: float
    """Multiplies what attention and the MLP add to the residual stream."""
    logit_scale: float
    per_layer_size: int
    """The width of the embedding that each layer has of its own, or 0."""
    placeholder_id: int
    """The token whose per-layer embeddings go with an embedding that a request gives."""
    num_deepstack: int
    """How many of the first layers are followed by more of an image's embeddings."""
    kv_cache_dtype: torch.dtype = torch.float16

    @property
    def attentions(self) -> list[AttentionShape]:
        """Of the layers that are not recurrent."""
        return [e.attention for e in self.layers if isinstance(e.attention, AttentionShape)]

    @property
    def num_weights(self) -> int:
        """Without norms, biases and convolutions, which are under a thousandth of the whole."""
        table_rows = self.vocab_size * (1 if self.tied else 2)
        if self.family.tensors.positions:
            table_rows += self.max_positions
        in_tables = table_rows * self.hidden_size
        in_tables += self.vocab_size * self.per_layer_size * len(self.layers)
        return in_tables + self._in_layers(all_experts=True)

    @property
    def num_active_weights(self) -> int:
        """Those of the layers that one token is multiplied by."""
        return self._in_layers(all_experts=False)

    @property
    def cached_per_token(self) -> int:
        """Numbers in the keys and values of the layers that have no window."""
        return sum(each.num_cached for each in self.attentions if not each.window)

    @property
    def cached_per_window_token(self) -> int:
        return sum(each.num_cached for each in self.attentions if each.window)

    @property
    def state_numbers(self) -> int:
        """In the recurrent state of one sequence."""
        shapes = [layer.attention for layer in self.layers]
        return sum(each.state_numbers for each in shapes if isinstance(each, GatedDeltaShape))

    @property
    def attention_cost(self) -> int:
        """Products for each position that a token sees: a query by a key, a weight by a value."""
        return sum(2 * each.num_heads * each.head_dim for each in self.attentions)

    @property
    def short_context(self) -> int | None:
        """The length past which LongRoPE turns every position by other angles."""
        rope = self.attentions[0].rope
        if rope and rope.kind == "longrope" and rope.original_positions < self.max_positions:
            return rope.original_positions
        return None

    def context_length(self, asked: int | None) -> int:
        return min(asked or self.short_context or self.max_positions, self.max_positions)

    def _in_layers(self, all_experts: bool) -> int:
        num_vectors = 0
        for layer in self.layers:
            num_vectors += layer.attention.num_vectors + 3 * self.per_layer_size
            num_vectors += (3 if self.family.gated_mlp else 2) * layer.mlp_size
            if experts := layer.experts:
                num_vectors += 3 * experts.size * (experts.count if all_experts else experts.top_k)
                has_shared_gate = layer.mlp_size > 0 and not experts.has_own_norms
                num_vectors += experts.count + has_shared_gate
        return num_vectors * self.hidden_size


def read_architecture(config: Config) -> Architecture:
    """Raises `UnsupportedError` for a config that the decoder would not follow in full."""
    try:
        return _read(
            FamilyConfig(
                settle_rope(config, reads_outer=config.get("model_type") not in VISION_WRAPPERS)
            )
        )
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"config.json does not describe a working model ({type(error).__name__}: {error}). "
            "Correct it, or download the model again."
        ) from error


def _read(config: FamilyConfig) -> Architecture:
    family, max_positions = config.family, config.size("max_position_embeddings")
    if config["mlp_bias"]:
        raise UnsupportedError("its config sets mlp_bias")
    activation, layers = config.activation, read_layers(config)
    ropes = [e.attention.rope for e in layers if isinstance(e.attention, AttentionShape)]
    return Architecture(
        family=family,
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        layers=layers,
        max_positions=min((rope.reach for rope in ropes if rope), default=max_positions),
        activation=activation,
        norm_eps=float(config["rms_norm_eps"]),
        qkv_bias=family.all_biases or family.qkv_bias or bool(config["attention_bias"]),
        attention_out_bias=family.all_biases or bool(config["attention_bias"]),
        mlp_bias=family.all_biases,
        attention_cap=config["attn_logit_softcapping"],
        logit_cap=config["final_logit_softcapping"],
        tied=bool(config["tie_word_embeddings"]),
        input_scale=float(config.get("embedding_multiplier", 1)),
        residual_scale=float(config.get("residual_multiplier", 1)),
        logit_scale=1 / config.get("logits_scaling", 1),
        per_layer_size=_per_layer_size(config),
        placeholder_id=int(config.get("pad_token_id") or 0),
        num_deepstack=min(_num_deepstack(config.outer), len(layers)),
    )


def _per_layer_size(config: FamilyConfig) -> int:
    if not config.get("hidden_size_per_layer_input"):
        return 0
    if config["vocab_size_per_layer_input"] != config["vocab_size"]:
        raise UnsupportedError("its vocab_size_per_layer_input is not its vocab_size")
    return config.size("hidden_size_per_layer_input")


def _num_deepstack(config: Config) -> int:
    if config.get("model_type") not in ("qwen3_vl", "qwen3_vl_moe"):
        return 0
    return len((config.get("vision_config") or {}).get("deepstack_visual_indexes", (8, 16, 24)))
