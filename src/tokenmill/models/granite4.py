"""Granite 4: Granite with Mamba-2 in most layers or in none, and an MLP beside any experts."""

from typing import Any, ClassVar

from tokenmill.models import granite, llama
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import FULL
from tokenmill.models.layers.mamba import MAMBA_DEFAULTS, Mamba2
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.recurrent import LINEAR
from tokenmill.models.layers.rotary import Rope
from tokenmill.models.loading.builder import Builder
from tokenmill.weights.gguf.mamba import mamba_keys, mamba_names, restore_mamba
from tokenmill.weights.gguf.reader import Source

_OLD_TYPES = {"mamba": LINEAR, "attention": FULL}
_MAMBA_KEYS = {
    "mamba_num_heads": "mamba_n_heads",
    "mamba_head_dim": "mamba_d_head",
    "n_groups": "mamba_n_groups",
    "ssm_state_size": "mamba_d_state",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
}
_SHARED = {"gate": "gate_proj", "up": "up_proj", "down": "output_linear"}


class Granite4(granite.GraniteMoe):
    name, class_name = "Granite 4", "GraniteMoeHybridForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        **granite.Granite.defaults,
        **MAMBA_DEFAULTS,
        "layer_types": None,
        "position_embedding_type": None,
        "mamba_expand": 2,
        # GGUF files have the two halves of `input_linear` apart.
        "shared_mlp_inputs": ["input_linear"],
    }
    spellings: ClassVar[Config] = {**granite.GraniteMoe.spellings, **_MAMBA_KEYS}
    fixed: ClassVar[Config] = {"norm_topk_prob": True, "mamba_proj_bias": False}
    other_layer_type = LINEAR

    @classmethod
    def modernize(cls, config: Config) -> Config:
        listed = config.get("layer_types") or config.get("layers_block_type") or ()
        return {**config, "layer_types": [_OLD_TYPES.get(each, each) for each in listed]}

    def mixer(self, build: Builder, index: int) -> llama.Mixer:
        if self.layer_types[index] == FULL:
            return super().mixer(build, index)
        config = self.config
        if config.written.get("mamba_d_head", "auto") == "auto":
            inner_size = config.size("mamba_expand") * build.hidden_size
            config["mamba_head_dim"] = inner_size // config.size("mamba_num_heads")
        return Mamba2(build.at("mamba"))

    def feed_forward(self, build: Builder, index: int) -> llama.FeedForward:
        size, into = self.config.size("shared_intermediate_size"), self.config["shared_mlp_inputs"]
        shared = Mlp(build.at("shared_mlp"), size, into, "output_linear")
        if not self.config["num_experts"]:
            return shared
        experts, add = super().feed_forward(build, index), self.ops.add
        return lambda x, step: add(shared(x, step), experts(x, step))

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.config["position_embedding_type"] == "rope" else None


class Gguf(granite.Gguf):
    """A Granite 4 with no Mamba layers is stored under Granite 3's architectures."""

    @property
    def names(self) -> Config:  # type: ignore[override]
        if self.config["model_type"] != "granitemoehybrid":
            return granite.Gguf.names
        suffix = "_shexp" if self.config["num_local_experts"] else ""
        shared = {f"ffn_{each}{suffix}": f"shared_mlp.{own}" for each, own in _SHARED.items()}
        return {**granite.Gguf.names, **mamba_names("mamba"), **shared}

    def read_config(self) -> dict[str, Any]:
        meta, config = self.meta, super().read_config()
        has_rope = meta("rope.scaling.finetuned", True)  # The switch for having positions.
        if not meta("ssm.state_size", 0):
            if not has_rope:
                raise ValueError("it has no rotary positions")
            return config
        kv_heads = config["num_key_value_heads"]
        return config | {
            **{_MAMBA_KEYS[key]: value for key, value in mamba_keys(meta).items()},
            "model_type": "granitemoehybrid",
            "layer_types": [FULL if count else LINEAR for count in kv_heads],
            "num_key_value_heads": max(kv_heads),
            "position_embedding_type": "rope" if has_rope else "nope",
            "num_local_experts": meta("expert_count", 0),
            "shared_intermediate_size": meta("expert_shared_feed_forward_length"),
            "shared_mlp_inputs": ["gate_proj", "up_proj"],
        }

    def restore(self, module: str, source: Source) -> Source:
        return super().restore(module, restore_mamba(module, source))
