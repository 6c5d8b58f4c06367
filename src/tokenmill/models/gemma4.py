"""Gemma 4.

Five layers with a window alternate with a full one, and the last is full. A full layer has wider
heads, turns only their quickest pairs, and may use its keys as its values. The small models give
each layer an embedding of its own, and their last layers read earlier layers' keys and values. The
26B model runs routed experts beside the MLP.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.specs import AttentionSpec, NormWeights
from tokenmill.backends.step import Batch
from tokenmill.errors import SetupError
from tokenmill.models import gemma3
from tokenmill.models.config import Config, FamilyConfig, UnsupportedError
from tokenmill.models.family import Family
from tokenmill.models.gemma2 import GEMMA_LIKE
from tokenmill.models.layers.attention import (
    FULL,
    SLIDING,
    Attention,
    Heads,
    ends_period,
    read_heads,
    read_layer_types,
)
from tokenmill.models.layers.embedding import Embedding
from tokenmill.models.layers.mlp import Experts, Mlp
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.layers.rotary import by_layer_type, read_rope, rope_parameters
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice
from tokenmill.weights.gguf.metadata import expert_size
from tokenmill.weights.gguf.reader import Source

_DEFAULTS = GEMMA_LIKE | {
    "sliding_window_pattern": 6,
    "per_layer_config": None,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 0,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.25},
}


class Gemma4Attention(Attention):
    """Queries, keys and values all have a norm. Scores have no scale, as the norms learn one."""

    head_norm = RMS_NORM

    def __init__(
        self, build: Builder, layer_type: str, heads: Heads, shared: Attention | None
    ) -> None:
        config = build.config
        parameters = by_layer_type(rope_parameters(config, _ROPES))[layer_type]
        rope = read_rope(config, heads.head_dim, parameters)
        super().__init__(build, layer_type, rope, scale=1.0, heads=heads, shared=shared)
        if shared:  # Checkpoints still store this layer's own projections.
            build.spare += [f"{build.prefix}k_", f"{build.prefix}v_"]

    def project(self, build: Builder, qkv: list[Slice]) -> None:
        queries, keys, values = qkv
        keys_are_values = build.config["attention_k_eq_v"] and not self.window
        super().project(build, [queries, keys, keys if keys_are_values else values])

    def spec(self, build: Builder) -> AttentionSpec:
        config = build.config
        if (setting := config["use_bidirectional_attention"]) and setting != "vision":
            raise UnsupportedError("its config sets use_bidirectional_attention")
        has_images = config.outer is not config.written
        unscaled = NormWeights(torch.ones(self.heads.head_dim), float(config["rms_norm_eps"]))
        return replace(
            super().spec(build),
            value_norm=unscaled if self.has_keys else None,
            # An image's tokens see each other only in the layers with a window.
            is_bidirectional=bool(setting and has_images and self.window),
        )


class ExpertsBranch:
    """`norm(mlp) + norm(experts(norm(h)))`. The router has a norm of its own on `h`."""

    def __init__(self, build: Builder) -> None:
        self._ops, size = build.ops, build.hidden_size
        self._experts = Experts(
            build, "router.proj", "moe_intermediate_size", scales="router.per_expert_scale"
        )
        scale = build.floats("router.scale", size).float() * size**-0.5
        self._before_router = build.backend.norm(NormWeights(scale, build.config["rms_norm_eps"]))
        self._before_experts = RMS_NORM(build, "pre_feedforward_layernorm_2")
        self._after_mlp = RMS_NORM(build, "post_feedforward_layernorm_1")
        self._after_experts = RMS_NORM(build, "post_feedforward_layernorm_2")

    def __call__(self, mlp: Tensor, h: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Gives `h` back too, since a norm may overwrite it."""
        dense, _ = self._after_mlp(mlp, None)
        routed, h = self._before_router(h, None)
        x, h = self._before_experts(h, None)
        x = self._ops.sum_over_ranks(self._experts(x, step, routed))
        return self._ops.add(dense, self._after_experts(x, None)[0]), h


class PerLayerEmbeddings:
    """An input of `[rows, size]` for each layer. Every rank has the whole of the projections."""

    def __init__(self, build: Builder, count: int) -> None:
        config, backend, hidden_size = build.config, build.backend, build.hidden_size
        if config["vocab_size_per_layer_input"] != config["vocab_size"]:
            raise UnsupportedError("its vocab_size_per_layer_input is not its vocab_size")
        self._ops, self._activation = build.ops, config.activation
        self._size = size = config.size("hidden_size_per_layer_input")
        self.placeholder_id = int(config["pad_token_id"] or 0)
        """The token that is looked up for a row whose embedding a request gives."""
        first = build.shard.span(config["vocab_size"])
        if build.shard.num_ranks > 1 and build.shard.is_first and self.placeholder_id not in first:
            raise SetupError(
                f"TOKENMILL_TENSOR_PARALLEL={build.shard.num_ranks} cannot split this model: its "
                f"pad_token_id must be below {first.stop}. Set it to 0 in config.json, as Gemma 4 "
                "has it."
            )
        spans = [range(index * size, (index + 1) * size) for index in range(count)]
        tables = (build.table("embed_tokens_per_layer", count * size, own) for own in spans)
        self._tables = [backend.embedding(table, size**0.5, given_part=None) for table in tables]
        self._projections = [
            build.linear(build.rows(["per_layer_model_projection"], (count * size, own)))
            for own in spans
        ]
        # The projection is divided by the root of the hidden size, which a norm only feels in eps.
        norm = RMS_NORM.weights(build, "per_layer_projection_norm", size)
        self._norm = backend.norm(replace(norm, eps=norm.eps * hidden_size))
        self._gates, self._outs, self._out_norms = [], [], []
        for layer in (build.at(f"layers.{index}") for index in range(count)):
            whole = size, range(size)
            self._gates.append(layer.linear(layer.rows(["per_layer_input_gate"], whole)))
            self._outs.append(layer.linear(layer.columns("per_layer_projection", *whole)))
            self._out_norms.append(RMS_NORM(layer, "post_per_layer_input_norm"))

    def __call__(self, index: int, embedded: Tensor, h: Tensor, step: Step) -> Tensor:
        """What layer `index` adds to `h`. `embedded` is the model's input."""
        looked_up = self._ops.sum_over_ranks(self._tables[index](step), self._size)
        projected, _ = self._norm(self._projections[index](embedded, step), None)
        x = self._ops.add(looked_up, projected, 0.5**0.5)  # [rows, size]
        x = self._ops.gate(x, self._gates[index](h, step), self._activation)
        return self._out_norms[index](self._outs[index](x, step), None)[0]  # [rows, hidden_size]


class Gemma4Layer:
    """`h += norm(attention(norm(h)))`, then `h += norm(mlp(norm(h)))`, for `h = x + residual`."""

    def __init__(self, build: Builder, attention: Attention) -> None:
        config, self.ops, self.attention = build.config, build.ops, attention
        is_wide = config["use_double_wide_mlp"] and not attention.has_keys
        self.mlp = Mlp(build.at("mlp"), config.size("intermediate_size") * (2 if is_wide else 1))
        self.experts = ExpertsBranch(build) if config["enable_moe_block"] else None
        self.before_attention = RMS_NORM(build, "input_layernorm")
        self.after_attention = RMS_NORM(build, "post_attention_layernorm")
        self.before_mlp = RMS_NORM(build, "pre_feedforward_layernorm")
        self.after_mlp = RMS_NORM(build, "post_feedforward_layernorm")
        self.scalar = float(build.floats("layer_scalar", 1))

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, drops_rows: bool
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.before_attention(x, residual)  # [rows, hidden_size]
        x = self.attention(x, step)  # [rows, own heads * head_dim]
        if drops_rows:
            x, residual = self.ops.logit_rows(x, residual, step)
        x = self.ops.sum_over_ranks(self.attention.out(x, step))  # [rows, hidden_size]
        x, residual = self.before_mlp(self.after_attention(x, None)[0], residual)
        x = self.ops.sum_over_ranks(self.mlp(x, step))
        if self.experts:
            x, residual = self.experts(x, residual, step)
        return self.after_mlp(x, None)[0], residual


class Gemma4(Family):
    name, class_name = "Gemma 4", "Gemma4ForCausalLM"
    defaults = _DEFAULTS | {
        "sliding_window": 512,
        "use_bidirectional_attention": None,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "pad_token_id": 0,
    }
    spellings: ClassVar[Config] = {
        "hidden_act": "hidden_activation",
        "num_experts_per_tok": "top_k_experts",
    }

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        config = self.config
        types = read_layer_types(config, lambda i: ends_period(i, config["sliding_window_pattern"]))
        types = [*types[:-1], FULL]
        num_own = max(len(types) - (config["num_kv_shared_layers"] or 0), 0)
        last_own = {layer_type: index for index, layer_type in enumerate(types[:num_own])}
        if last_own.keys() != set(types):
            raise UnsupportedError("some of its layers share keys and values that no layer makes")

        self.embed = Embedding(build, "embed_tokens", scale=build.hidden_size**0.5)
        has_inputs = config["hidden_size_per_layer_input"]
        self.per_layer = PerLayerEmbeddings(build, len(types)) if has_inputs else None
        self.layers: list[Gemma4Layer] = []
        for index, layer_type in enumerate(types):
            at, heads = build.at(f"layers.{index}"), _heads(config, index, layer_type)
            shared = self.layers[last_own[layer_type]].attention if index >= num_own else None
            if shared and shared.heads != heads:
                raise ValueError(f"layer {index} shares keys with one that has other heads")
            attention = Gemma4Attention(at.at("self_attn"), layer_type, heads, shared)
            self.layers.append(Gemma4Layer(at, attention))
        self.final_norm = RMS_NORM(build, "norm")

    def forward(self, step: Step) -> Tensor:
        ops, last = self.ops, len(self.layers) - 1
        x = self.embed(step)  # [rows, hidden_size]
        embedded = ops.add(x, None) if self.per_layer else x  # A copy, as norms overwrite.
        residual: Tensor | None = None
        for index, layer in enumerate(self.layers):
            x, residual = layer(x, residual, step, drops_rows=index == last and not self.per_layer)
            if self.per_layer:
                residual = ops.add(x, residual)
                x = self.per_layer(index, embedded, residual, step)
            if layer.scalar != 1:  # It multiplies the whole residual stream.
                x, residual = ops.add(x, residual, layer.scalar), None
        if self.per_layer:
            x, residual = ops.logit_rows(x, residual, step)
        return self.final_norm(x, residual)[0]

    def place_embeddings(self, batch: Batch) -> Batch:
        if self.per_layer:
            batch = replace(batch, token_ids=batch.token_ids.copy())
            for row, given in batch.embeddings:
                batch.token_ids[row : row + len(given)] = self.per_layer.placeholder_id
        return batch


class Gemma4Unified(Gemma4):
    class_name = "Gemma4UnifiedForCausalLM"
    defaults = _DEFAULTS | {"sliding_window": 1024, "use_bidirectional_attention": "vision"}
    fixed: ClassVar[Config] = {"enable_moe_block": False, "hidden_size_per_layer_input": 0}


def _heads(config: FamilyConfig, index: int, layer_type: str) -> Heads:
    """Newer transformers saves the full layers' sizes layer by layer."""
    own: dict[str, int] = {}
    if "per_layer_config" in config.written:
        by_layer = config["per_layer_config"] or {}
        own = next((sizes for key, sizes in by_layer.items() if int(key) == index), {})
    elif layer_type == FULL:
        own["head_dim"] = config.size("global_head_dim")
        if config["attention_k_eq_v"] and config["num_global_key_value_heads"] is not None:
            own["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return read_heads(config, own)


class Gguf(gemma3.Gguf):
    names: ClassVar[Config] = {
        **gemma3.Gguf.names,
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }

    def read_config(self) -> dict[str, Any]:
        self.meta.freqs_are_scaling = False
        meta, config = self.meta, self.with_two_ropes("gemma4_text")
        first_full = config["layer_types"].index(FULL)
        # The pairs that do not turn have a huge divisor.
        factors = meta.floats("rope_freqs.weight")
        fraction = sum(factor < 1e9 for factor in factors) / len(factors)
        full_rope = {"rope_type": "proportional", "partial_rotary_factor": fraction}
        config["rope_parameters"][FULL] |= full_rope
        # Each is a list if it differs by layer.
        kv_heads, widths = (
            np.broadcast_to(config[key], meta.num_layers).tolist()
            for key in ("num_key_value_heads", "intermediate_size")
        )
        config |= {
            "global_head_dim": config["head_dim"],
            "head_dim": meta("attention.key_length_swa"),
            "num_key_value_heads": kv_heads[config["layer_types"].index(SLIDING)],
            "num_global_key_value_heads": kv_heads[first_full],
            "attention_k_eq_v": meta.has(f"blk.{first_full}.attn_k.weight")
            and not meta.has(f"blk.{first_full}.attn_v.weight"),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": meta("attention.shared_kv_layers", 0),
            "hidden_size_per_layer_input": meta("embedding_length_per_layer_input", 0),
        }
        if config["hidden_size_per_layer_input"]:
            config["vocab_size_per_layer_input"] = meta.shape("per_layer_token_embd.weight")[0]
        if count := meta("expert_count", 0):
            config |= {"enable_moe_block": True, "num_experts": count}
            config |= {"top_k_experts": meta("expert_used_count")}
            config |= {"moe_intermediate_size": expert_size(meta)}
        return config

    def is_spare(self, layer: int, module: str) -> bool:
        count = self.meta.num_layers
        is_shared = count - self.config["num_kv_shared_layers"] <= layer < count
        is_kept = is_shared and module in ("attn_k", "attn_v", "attn_k_norm")
        return is_kept or super().is_spare(layer, module)

    def restore(self, module: str, source: Source) -> Source:
        return source  # Unlike Gemma 3's, its norms have no offset.
