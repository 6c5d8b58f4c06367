"""Qwen3-Next: Qwen 3.5 MoE with plain rotary positions, and DeltaNet's projections in two."""

from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar

from tokenmill.models import qwen3_5
from tokenmill.models.config import Config
from tokenmill.models.layers.gated_delta import GatedDelta
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.recurrent import LINEAR
from tokenmill.models.layers.rotary import Rope, read_rope, rope_parameters
from tokenmill.models.llama import FeedForward, Mixer
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice
from tokenmill.models.loading.source import Naming
from tokenmill.models.qwen3 import has_experts
from tokenmill.weights.gguf.reader import Source


class FusedGatedDelta(GatedDelta):
    """Each key head's q, k, v and z lie together in one projection, and its b and a in another."""

    def projections(self, build: Builder, *parts: tuple[int, range]) -> list[Slice]:
        ba = _by_key_head(build, "in_proj_ba", *parts[4:])
        if build.config["splits_qkvz"]:
            return super().projections(build, *parts)[:4] + ba
        return _by_key_head(build, "in_proj_qkvz", *parts[:4]) + ba


def _by_key_head(build: Builder, module: str, *parts: tuple[int, range]) -> list[Slice]:
    widths = [size // build.config.size("linear_num_key_heads") for size, _ in parts]
    *starts, stride = 0, *accumulate(widths)
    return [
        replace(stacked, rows=[row // width * stride + start + row % width for row in own])
        for stacked, (_, own), width, start in zip(
            build.rows([module], *parts), parts, widths, starts, strict=True
        )
    ]


class Qwen3Next(qwen3_5.Qwen35Moe):
    name, class_name = "Qwen3-Next", "Qwen3NextForCausalLM"
    defaults = qwen3_5.Qwen35Moe.defaults | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "splits_qkvz": False,  # Only a GGUF file does.
    }
    fixed = qwen3_5.Qwen35.fixed
    naming = Naming(never_int4=("in_proj_ba", "shared_expert_gate"))

    def mixer(self, build: Builder, index: int) -> Mixer:
        if self.layer_types[index] == LINEAR:
            return FusedGatedDelta(build.at("linear_attn"))
        return super().mixer(build, index)

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        if has_experts(self.config, index):
            return super().feed_forward(build, index)
        return Mlp(build.at("mlp"))

    def rope(self, index: int) -> Rope:
        return read_rope(self.config, self.head_dim, rope_parameters(self.config))


class Gguf(qwen3_5.Gguf):
    """Early files have `ssm_in`, as transformers does. Value heads keep their order in all."""

    names: ClassVar[Config] = {
        **qwen3_5.Gguf.names,
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
    }
    model_types: ClassVar[Config] = {"qwen3next": "qwen3_next"}

    def read_config(self) -> dict[str, Any]:
        is_fused = any(".ssm_in." in name for name in self.meta.header.tensors)
        return super().read_config() | {"splits_qkvz": not is_fused}

    def by_key_head(self, module: str, source: Source) -> Source:
        return source
