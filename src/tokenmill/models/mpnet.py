"""MPNet: RoBERTa with no types of tokens, and a learned bias on scores for each distance."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from tokenmill.backends.specs import AttentionSpec
from tokenmill.models.bert import BertAttention, Layer, Roberta
from tokenmill.models.config import Config
from tokenmill.models.layers.attention import FULL
from tokenmill.models.loading.builder import Builder

_NUM_BUCKETS = 32
_FARTHEST = 128
"""All distances from this one on share a bucket."""


class MpnetAttention(BertAttention):
    qkv_names, out_name = ("q", "k", "v"), "o"

    def __init__(self, build: Builder, distance_bias: Tensor) -> None:
        self._distance_bias = distance_bias
        super().__init__(build, FULL, rope=None)

    def spec(self, build: Builder) -> AttentionSpec:
        return replace(super().spec(build), distance_bias=self._distance_bias)


class Mpnet(Roberta):
    name, class_name = "MPNet", "MPNetModel"
    fixed: ClassVar[Config] = {"relative_attention_num_buckets": _NUM_BUCKETS, "pad_token_id": 1}

    def __init__(self, build: Builder) -> None:
        config = build.config
        shape = _NUM_BUCKETS, config.size("num_attention_heads")
        by_bucket = build.floats("encoder.relative_attention_bias.weight", *shape)
        reach = config.size("max_position_embeddings")
        self.distance_bias = by_bucket[_buckets(torch.arange(-reach, reach + 1))].T
        super().__init__(build)

    def layer(self, build: Builder) -> Layer:
        attention = MpnetAttention(build.at("attention.attn"), self.distance_bias)
        return Layer(build, attention, "attention.LayerNorm")

    def learned_table(self, build: Builder) -> Tensor:
        return build.float_matrix("position_embeddings", self.num_positions, is_looked_up=True)


def _buckets(distances: Tensor) -> Tensor:
    """Each direction has half. Near distances have one each, and far ones share by logarithm."""
    half, near, sizes = _NUM_BUCKETS // 2, _NUM_BUCKETS // 4, distances.abs()
    far = near + ((sizes / near).log() / math.log(_FARTHEST / near) * (half - near)).long()
    return torch.where(sizes < near, sizes, far.clamp(max=half - 1)) + half * (distances < 0)
