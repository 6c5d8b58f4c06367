"""The layers of SigLIP's vision tower, which are nearly all of its work, on our own kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tokenmill.backends.protocol import Backend, Pause, Step
from tokenmill.backends.step import packed_batch
from tokenmill.models.config import Config, FamilyConfig
from tokenmill.models.family import Family
from tokenmill.models.layers.attention import FULL, EncoderAttention
from tokenmill.models.layers.mlp import PlainMlp
from tokenmill.models.layers.norm import LAYER_NORM
from tokenmill.models.llama import Layer
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import Shard
from tokenmill.weights.weight import Weight


class SiglipAttention(EncoderAttention):
    out_name = "out_proj"
    always_qkv_bias = always_out_bias = True


class Siglip(Family):
    """GPT-2's layers with no mask. Every row is given: a patch's embedding, with its position's."""

    name, class_name = "SigLIP", "SiglipEncoder"
    defaults: ClassVar[dict[str, Any]] = {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
    spellings: ClassVar[Config] = {"rms_norm_eps": "layer_norm_eps"}

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        self.embed = build.backend.embedding(Weight(torch.zeros(1, build.hidden_size)))
        indices = range(self.config.size("num_hidden_layers"))
        self.layers = [self.layer(build.at(f"layers.{index}")) for index in indices]

    def forward(self, step: Step) -> Tensor:
        x = self.embed(step)  # [patches, hidden_size]
        residual: Tensor | None = None
        for layer in self.layers:
            x, residual = layer(x, residual, step)
        return self.ops.logit_rows(self.ops.add(x, residual), None, step)[0]

    def layer(self, build: Builder) -> Layer:
        norms = LAYER_NORM(build, "layer_norm1"), LAYER_NORM(build, "layer_norm2")
        attention = SiglipAttention(build.at("self_attn"), FULL, rope=None)
        return Layer(build, norms, attention, PlainMlp(build.at("mlp"), "fc1", "fc2"))


class SiglipLayers(nn.Module):
    """Takes the place of the `encoder` in one of transformers' towers."""

    def __init__(
        self,
        config: Any,
        read: Callable[[str, tuple[int, ...]], Tensor],
        backend: Backend,
        pause: Pause,
    ) -> None:
        """Raises `UnsupportedError` for a config that `Siglip` would not follow."""
        super().__init__()
        num_patches = (config.image_size // config.patch_size) ** 2
        written = config.to_dict() | {"max_position_embeddings": num_patches}
        keys = FamilyConfig(written, written, Siglip.defaults, Siglip.spellings, Siglip.fixed)

        def read_weight(name: str, shape: tuple[int, ...]) -> Weight:
            values = read(name, shape)
            return Weight(values, "bf16" if values.dtype == torch.bfloat16 else "float")

        build = Builder(keys, Shard(), read_weight, backend)
        build.keeps_cache = False
        self._encode = backend.compile_encoder(Siglip(build).forward, num_patches)
        self._pause = pause
        self.layouts = " and ".join(sorted({backend.layout(each).name for each in build.formats}))

    def forward(self, inputs_embeds: Tensor, **unused: object) -> Any:
        """Takes `[tiles, patches, hidden_size]`. No tile is padded, so the mask hides nothing."""
        from transformers.modeling_outputs import BaseModelOutput

        rows = [np.arange(inputs_embeds.shape[1], dtype=np.int32)]
        batches = (
            replace(packed_batch(rows, rows, rows), embeddings=[(0, e)]) for e in inputs_embeds
        )
        hidden: Any = torch.from_numpy(np.stack([self._encode(e, self._pause) for e in batches]))
        return BaseModelOutput(last_hidden_state=hidden.to(inputs_embeds.dtype))
