"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP and experts."""

from typing import Any, ClassVar

from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.models import llama
from tokenmill.models.config import Config, UnsupportedError
from tokenmill.models.layers.attention import FULL, Attention
from tokenmill.models.layers.mamba import MAMBA_DEFAULTS, Mamba2
from tokenmill.models.layers.mlp import ROUTING_KEYS, Experts, PlainMlp
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.layers.recurrent import LINEAR
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming
from tokenmill.weights.gguf.mamba import mamba_keys, mamba_names, restore_mamba
from tokenmill.weights.gguf.metadata import decoder_keys, require_sigmoid_routing, routing_keys
from tokenmill.weights.gguf.reader import Source

_TYPES = {"M": LINEAR, "mamba": LINEAR, "*": FULL, "attention": FULL, "-": "mlp", "E": "moe"}
_OLD_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


class Layer(llama.Layer):
    """`h += mixer(norm(h))`, and no more."""

    def __init__(self, build: Builder, mixer: llama.Mixer) -> None:
        self.ops, self.mixer, self.mixer_norm = build.ops, mixer, RMS_NORM(build, "norm")
        self.drops_rows = False

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        x, residual = self.mix(x, residual, step)
        assert residual is not None
        return x, residual


class Unmixed:
    """A feed-forward block in a mixer's place. All of it can follow the dropping of rows."""

    can_drop_rows = True

    def __init__(self, feed_forward: llama.FeedForward) -> None:
        self.out = feed_forward

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return x


def experts_with_shared(build: Builder) -> llama.FeedForward:
    """With a latent size the experts work on narrower rows, which every rank makes in full."""
    config, add = build.config, build.ops.add
    size = config.size("moe_shared_expert_intermediate_size")
    shared = PlainMlp(build.at("shared_experts"), "up_proj", "down_proj", size, has_bias=False)
    width = config.size("moe_latent_size") if config["moe_latent_size"] else 0
    experts = Experts(
        build,
        "gate",
        "moe_intermediate_size",
        scoring="sigmoid",
        selection_bias="gate.e_score_correction_bias",
        is_gated=False,
        width=width,
    )
    if not width:
        return lambda x, step: add(shared(x, step), experts(x, step))
    narrow = build.linear(build.rows(["fc1_latent_proj"], (width, range(width))))
    widen = build.linear(build.columns("fc2_latent_proj", width, range(width)))
    return lambda x, step: add(shared(x, step), widen(experts(narrow(x, step), step, x), step))


class NemotronH(llama.Llama):
    name, class_name = "Nemotron-H", "NemotronHForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        **MAMBA_DEFAULTS,
        **ROUTING_KEYS,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "moe_latent_size": None,
    }
    spellings: ClassVar[Config] = {
        "hidden_act": "mlp_hidden_act",
        "rms_norm_eps": "layer_norm_epsilon",
        "num_experts": "n_routed_experts",
    }
    fixed: ClassVar[Config] = {
        "mamba_hidden_act": "silu",
        "use_bias": False,
        "mamba_proj_bias": False,
        "n_shared_experts": 1,
        "block_configs": None,
    }
    naming = Naming(embedding="embeddings", final_norm="norm_f")

    @classmethod
    def modernize(cls, config: Config) -> Config:
        listed = config.get("layers_block_type") or config.get("layer_types")
        types = [_TYPES.get(e, e) for e in listed or config.get("hybrid_override_pattern", "ME*-")]
        return {
            "head_dim": config.get("attention_head_dim") or 128,
            **config,
            **{new: config[old] for old, new in _OLD_KEYS.items() if old in config},
            "layers_block_type": types,
            "num_hidden_layers": len(types),
        }

    def read_layer_types(self) -> list[str]:
        types: list[str] = self.config["layers_block_type"]
        if FULL not in types or set(types) - set(_TYPES.values()):
            raise UnsupportedError(f"its layers_block_type holds {', '.join(sorted(set(types)))}")
        return types

    def layer(self, build: Builder, index: int) -> Layer:
        return Layer(build, self.mixer(build.at("mixer"), index))

    def mtp_layer(self, build: Builder) -> llama.Layer:
        """It is stored as two, of attention and of experts."""
        norms = RMS_NORM(build, "0.norm"), RMS_NORM(build, "1.norm")
        attention = Attention(build.at("0.mixer"), FULL, rope=None)
        return llama.Layer(build, norms, attention, experts_with_shared(build.at("1.mixer")))

    def mixer(self, build: Builder, index: int) -> llama.Mixer:
        if (kind := self.layer_types[index]) == LINEAR:
            return Mamba2(build)
        if kind == FULL:
            return Attention(build, FULL, rope=None)
        if kind == "mlp":
            return Unmixed(PlainMlp(build, "up_proj", "down_proj", has_bias=False))
        return Unmixed(experts_with_shared(build))


class Gguf(llama.Gguf):
    names: ClassVar[Config] = {
        **mamba_names("mixer"),
        "token_embd": "embeddings",
        "output_norm": "norm_f",
        "attn_norm": "norm",
        **{f"attn_{each}": f"mixer.{each[0]}_proj" for each in ("q", "k", "v", "output")},
        **{f"ffn_{each}": f"mixer.{each}_proj" for each in ("up", "down")},
        **{f"ffn_{each}_exps": f"mixer.experts.{each}_proj" for each in ("up", "down")},
        **{f"ffn_{each}_shexp": f"mixer.shared_experts.{each}_proj" for each in ("up", "down")},
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    }

    def read_config(self) -> dict[str, Any]:
        meta = self.meta
        meta("attention.layer_norm_rms_epsilon", 0)
        config = decoder_keys(meta, "nemotron_h", "layer_norm_epsilon") | mamba_keys(meta)
        signs = {"ssm_in": LINEAR, "attn_output": FULL, "ffn_gate_inp": "moe"}
        types = [
            next((kind for e, kind in signs.items() if meta.has(f"blk.{index}.{e}.weight")), "mlp")
            for index in range(meta.num_layers)
        ]
        config["layers_block_type"] = types
        config["num_key_value_heads"] = max(config["num_key_value_heads"])
        config["intermediate_size"] = max(config["intermediate_size"])
        if not meta("expert_count", 0):
            return config
        require_sigmoid_routing(meta)
        return config | {
            **routing_keys(meta),
            "moe_shared_expert_intermediate_size": meta("expert_shared_feed_forward_length"),
            "moe_latent_size": meta("moe_latent_size", None),
        }

    def restore(self, module: str, source: Source) -> Source:
        return super().restore(module, restore_mamba(module, source))
