"""Qwen 3.5 and 3.6: three layers of Gated DeltaNet to one of gated attention, with M-RoPE."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.models import qwen2
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import Attention, ends_period
from tokenmill.models.layers.gated_delta import GatedDelta
from tokenmill.models.layers.mlp import Experts, Mlp
from tokenmill.models.layers.norm import RMS_NORM_PLUS_ONE
from tokenmill.models.layers.recurrent import LINEAR
from tokenmill.models.layers.rotary import Rope, read_mrope
from tokenmill.models.llama import FeedForward, Llama, Mixer
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.metadata import decoder_keys, expert_keys, expert_size
from tokenmill.weights.gguf.reader import Source


class GatedAttention(Attention):
    """`attention(x) * sigmoid(gate(x))`. In `q_proj`, each head is followed by its gate."""

    head_norm = RMS_NORM_PLUS_ONE
    can_drop_rows = False

    def project(self, build: Builder, qkv: list[Slice]) -> None:
        width, (size, hidden_size) = self.heads.head_dim, qkv[0].shape
        rows = [2 * head * width + each for head in self.own_heads for each in range(width)]
        queries = replace(qkv[0], shape=(2 * size, hidden_size), rows=rows)
        super().project(build, [queries, *qkv[1:]])
        gates = replace(queries, rows=[row + width for row in rows])
        self._ops, self._gates = build.ops, build.linear([gates], self.has_qkv_bias)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._ops.gate(super().__call__(x, step), self._gates(x, step), "sigmoid")


class ExpertsWithShared:
    """Routed experts, and one that every token uses, behind a gate of `[rows, 1]`."""

    def __init__(self, build: Builder) -> None:
        size = build.config.size("shared_expert_intermediate_size")
        self._ops, self._shared = build.ops, Mlp(build.at("shared_expert"), size)
        self._gate = build.linear(build.rows(["shared_expert_gate"], (1, range(1))))
        self._experts = Experts(build, "gate", "moe_intermediate_size")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        shared = self._ops.gate(self._shared(x, step), self._gate(x, step), "sigmoid")
        return self._ops.add(shared, self._experts(x, step))


class Qwen35(Llama):
    name, class_name = "Qwen 3.5", "Qwen3_5ForCausalLM"
    defaults = Llama.defaults | {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "full_attention_interval": 4,
    }
    fixed: ClassVar[Config] = {
        "hidden_act": "silu",
        "attn_output_gate": True,
        "output_gate_type": "silu",
    }
    # These gates are tiny and sensitive.
    naming = Naming(never_int4=("in_proj_a", "in_proj_b", "shared_expert_gate"))
    attention, norm, other_layer_type = GatedAttention, RMS_NORM_PLUS_ONE, LINEAR

    def is_full(self, index: int) -> bool:
        return ends_period(index, self.config.size("full_attention_interval"))

    def mixer(self, build: Builder, index: int) -> Mixer:
        if self.layer_types[index] == LINEAR:
            return GatedDelta(build.at("linear_attn"))
        return super().mixer(build, index)

    def rope(self, index: int) -> Rope:
        return read_mrope(self.config, self.head_dim, usual_sections=(11, 11, 10))


class Qwen35Moe(Qwen35):
    name, class_name = "Qwen 3.5 MoE", "Qwen3_5MoeForCausalLM"
    defaults = Qwen35.defaults | {"num_key_value_heads": 2, "norm_topk_prob": True}
    fixed: ClassVar[Config] = {**Qwen35.fixed, "mlp_only_layers": [], "decoder_sparse_step": 1}

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return ExpertsWithShared(build.at("mlp"))


class Gguf(qwen2.Gguf):
    names: ClassVar[Config] = {
        **qwen2.Gguf.names,
        "ssm_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    model_types: ClassVar[Config] = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
    rows_per_query = 2

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        value_heads, period = meta("ssm.time_step_rank"), meta("full_attention_interval", 4)
        config = decoder_keys(meta, self.model_types[meta.architecture])
        if meta.architecture != "qwen35":
            config |= expert_keys(meta, "num_experts")
            config["moe_intermediate_size"] = expert_size(meta)
            config["shared_expert_intermediate_size"] = meta("expert_shared_feed_forward_length")
        fraction = config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config | {
            "partial_rotary_factor": fraction,
            "layer_types": meta.layer_types("attention.recurrent_layers", LINEAR, period),
            "linear_conv_kernel_dim": meta("ssm.conv_kernel"),
            "linear_key_head_dim": meta("ssm.state_size"),
            "linear_num_key_heads": meta("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": meta("ssm.inner_size") // value_heads,
        }

    def split(self, layer: int | None, module: str, total: int) -> dict[str, int]:
        if module == "attn_qkv" and self.meta.has(f"blk.{layer}.ssm_a"):
            return {"ssm_qkv": total}
        if module == "attn_qkv_gate":
            gate = self.meta("ssm.inner_size")
            return {"ssm_qkv": total - gate, "attn_gate": gate}
        if module == "ssm_beta_alpha":
            return {"ssm_beta": total // 2, "ssm_alpha": total - total // 2}
        return super().split(layer, module, total)

    def restore(self, module: str, source: Source) -> Source:
        if module.endswith("_norm"):
            return source if module == "ssm_norm" else source.minus_one()
        if module == "attn_gate" or module.startswith("ssm_"):
            source = self.by_key_head(module, source)
        if module == "ssm_a":
            return replace(source, restore=lambda values: (-values.float()).log())
        if module == "ssm_conv1d":
            return replace(source, restore=lambda values: values[:, None])
        return super().restore(module, source)

    def by_key_head(self, module: str, source: Source) -> Source:
        """The file has each key head's first value head, then each one's second, and so on."""
        key_heads, heads = (self.config[f"linear_num_{each}_heads"] for each in ("key", "value"))
        is_per_head = module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
        size = 1 if is_per_head else self.config["linear_value_head_dim"]
        if heads * size > source.shape[1 if module == "ssm_out" else 0] or heads % key_heads:
            raise ValueError(f"{source.name} does not have {heads} heads")
        order = torch.arange(heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()
        if module == "ssm_out":
            return source if key_heads == heads else replace(source, columns=order)
        before = len(source.rows) - len(order)  # Queries and keys.
        return source.take(torch.cat([torch.arange(before), before + order]))
