"""Qwen3-VL's language model: Qwen3 with three position axes (M-RoPE) and DeepStack.

DeepStack adds features from the vision tower's inner layers after each of the first layers.
"""

from dataclasses import replace
from typing import Any

import torch

from tokenmill.backends.step import Batch
from tokenmill.models.config import Config
from tokenmill.models.layers.rotary import Rope, read_mrope
from tokenmill.models.llama import FeedForward, Layer, Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.qwen3 import Qwen3Attention, experts_or_mlp
from tokenmill.weights.weight import Weight


class Qwen3VL(Llama):
    name, class_name = "Qwen3-VL", "Qwen3VLTextModel"
    defaults = Llama.defaults | {"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5}
    attention = Qwen3Attention

    def __init__(self, build: Builder) -> None:
        outer, self._num_deepstack = build.config.outer, 0
        if outer.get("model_type") in ("qwen3_vl", "qwen3_vl_moe"):
            taps = (outer.get("vision_config") or {}).get("deepstack_visual_indexes", (8, 16, 24))
            self._num_deepstack = min(len(taps), build.config.size("num_hidden_layers"))
        super().__init__(build)
        if self._num_deepstack == len(self.layers):
            self.layers[-1].drops_rows = False  # The features come for all rows.

    def rope(self, index: int) -> Rope:
        return read_mrope(self.config, self.head_dim, usual_sections=(24, 20, 20))

    def layer(self, build: Builder, index: int) -> Layer:
        layer = super().layer(build, index)
        if index < self._num_deepstack:
            # Zeros, but for an image's rows. Only the first rank gets those, so they count once.
            table = Weight(torch.ones(1, build.hidden_size))
            features = build.backend.embedding(table, scale=0.0, given_part=index + 1)
            add, inner = self.ops.add, layer.feed_forward
            layer.feed_forward = lambda x, step: add(inner(x, step), features(step))
        return layer

    def place_embeddings(self, batch: Batch) -> Batch:
        """Each given row becomes `[(1 + DeepStack layers) * hidden_size]`."""
        if not (count := self._num_deepstack):
            return batch
        deepstack, joined = dict(batch.deepstack), []
        for row, given in batch.embeddings:
            zeros = given.new_zeros(len(given), count, self.config["hidden_size"])
            features = deepstack.get(row, zeros)[:, :count].flatten(1)
            joined.append((row, torch.cat([given, features], dim=1)))
        return replace(batch, embeddings=joined, deepstack=())


class Qwen3VLMoe(Qwen3VL):
    name, class_name = "Qwen3-VL MoE", "Qwen3VLMoeTextModel"
    defaults = Qwen3VL.defaults | {
        "num_key_value_heads": 16,
        "head_dim": None,
        "tie_word_embeddings": True,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }

    def feed_forward(self, build: Builder, index: int) -> FeedForward:
        return experts_or_mlp(build, index)

    @classmethod
    def text_config(cls, wrapper: Config) -> dict[str, Any]:
        """A wrapper that says it is untied wins over the text's default."""
        untied = {"tie_word_embeddings": False} if "tie_word_embeddings" in wrapper else {}
        return untied | super().text_config(wrapper)
