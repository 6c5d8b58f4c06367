"""The readers of the GGUF architectures that only transformers' layers run."""

from dataclasses import replace
from typing import ClassVar

import torch

from tokenmill.weights.gguf.metadata import Config, decoder_keys
from tokenmill.weights.gguf.reader import GgufReader, Readers, Source


class _StableLm(GgufReader):
    def read_config(self) -> Config:
        meta = self.meta
        meta("use_parallel_residual", False)  # The converter always sets it; the tensors decide.
        config = decoder_keys(meta, "stablelm", "layer_norm_eps")
        return config | {
            "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
            "use_qkv_bias": meta.has("blk.0.attn_q.bias"),
            "use_parallel_residual": not meta.has("blk.0.ffn_norm.weight"),
            "qk_layernorm": meta.has("blk.0.attn_q_norm.weight"),
        }


class _StarCoder2(GgufReader):
    names: ClassVar[Config] = {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}

    def read_config(self) -> Config:
        return decoder_keys(self.meta, "starcoder2", "norm_epsilon")


class _Nemotron(GgufReader):
    def read_config(self) -> Config:
        return decoder_keys(self.meta, "nemotron", "norm_eps")

    def restore(self, module: str, source: Source) -> Source:
        return source.minus_one() if source.name.endswith("norm.weight") else source


class _Bloom(GgufReader):
    body, layers = "transformer.", "h"
    names: ClassVar[Config] = {
        "token_embd": "word_embeddings",
        "token_embd_norm": "word_embeddings_layernorm",
        "output_norm": "ln_f",
        "attn_qkv": "self_attention.query_key_value",
        "attn_output": "self_attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }

    def read_config(self) -> Config:
        self.meta("attention.head_count_kv", 0)
        return {
            "model_type": "bloom",
            "hidden_size": self.meta("embedding_length"),
            "n_layer": self.meta.num_layers,
            "n_head": self.meta("attention.head_count"),
            "layer_norm_epsilon": self.meta("attention.layer_norm_epsilon"),
        }

    def restore(self, module: str, source: Source) -> Source:
        """transformers keeps each head's query, key and value together."""
        if module != "attn_qkv":
            return source
        by_head = torch.arange(len(source.rows)).view(3, self.config["n_head"], -1).transpose(0, 1)
        return source.take(by_head.flatten())


class _Mamba(GgufReader):
    body = "backbone."
    names: ClassVar[Config] = {
        "token_embd": "embeddings",
        "output_norm": "norm_f",
        "attn_norm": "norm",
        "ssm_a": "mixer.A_log",
        "ssm_d": "mixer.D",
        "ssm_conv1d": "mixer.conv1d",
        **{f"ssm_{each}": f"mixer.{each}_proj" for each in ("in", "x", "dt", "out")},
    }

    def read_config(self) -> Config:
        meta = self.meta
        meta("attention.head_count", 0)
        if meta("ssm.dt_b_c_rms", False):
            raise ValueError("it is a Falcon Mamba")
        return {
            "model_type": "mamba",
            "hidden_size": meta("embedding_length"),
            "num_hidden_layers": meta.num_layers,
            "layer_norm_epsilon": meta("attention.layer_norm_rms_epsilon"),
            "expand": meta("ssm.inner_size") // meta("embedding_length"),
            "conv_kernel": meta("ssm.conv_kernel"),
            "state_size": meta("ssm.state_size"),
            "time_step_rank": meta("ssm.time_step_rank"),
        }

    def restore(self, module: str, source: Source) -> Source:
        if module == "ssm_a":
            return replace(source, restore=lambda rates: (-rates.float()).log())
        is_convolution = source.name.endswith("ssm_conv1d.weight")
        return replace(source, restore=lambda taps: taps[:, None]) if is_convolution else source


UNTUNED: Readers = {
    "bloom": _Bloom,
    "mamba": _Mamba,
    "nemotron": _Nemotron,
    "stablelm": _StableLm,
    "starcoder2": _StarCoder2,
}
