"""A checkpoint's own layer for multi-token prediction."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tokenmill.backends.protocol import Linear, Step
from tokenmill.models.architecture import Architecture
from tokenmill.models.draft_heads.head import DraftHead, joined_linear
from tokenmill.models.layers.attention import Attention
from tokenmill.models.layers.latent_attention import LatentAttention
from tokenmill.models.llama import Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.nemotron_h import NemotronH
from tokenmill.models.qwen3_5 import Qwen35
from tokenmill.weights.protocol import Checkpoint


class Stored(NamedTuple):
    """Where a checkpoint has the layer. The modules' names follow `prefix`."""

    prefix: str
    layer: str
    embedding_norm: str
    hidden_norm: str
    fc: str
    norm: str


_AS_QWEN = Stored("mtp.", "layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_AS_NEMOTRON = Stored(
    "mtp.",
    "layers",
    "layers.0.enorm",
    "layers.0.hnorm",
    "layers.0.eh_proj",
    "layers.1.final_layernorm",
)


def find(architecture: Architecture, checkpoint: Checkpoint) -> Stored | None:
    """Qwen and Nemotron store it beside the model, and DeepSeek and GLM as one more layer."""
    config = architecture.config
    if issubclass(architecture.family, Qwen35):
        has_one = config.written.get("mtp_num_hidden_layers", 1) == 1
        return _AS_QWEN if has_one and "mtp.norm.weight" in checkpoint.tensors else None
    if issubclass(architecture.family, NemotronH):
        return _AS_NEMOTRON if f"mtp.{_AS_NEMOTRON.norm}.weight" in checkpoint.tensors else None
    if config.get("num_nextn_predict_layers") != 1:
        return None
    layer = f"layers.{config['num_hidden_layers']}"
    if f"model.{layer}.eh_proj.weight" not in checkpoint.tensors:
        return None
    inside = (f"{layer}.{each}" for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return Stored("model.", layer, *inside)


class Mtp(DraftHead):
    """`hidden = norm(layer(fc(norm(embedding), norm(hidden))))`, with the model's own tables."""

    description = "the checkpoint's MTP layer"

    def __init__(self, build: Builder, model: Llama, logits: Linear, stored: Stored) -> None:
        super().__init__(build)
        self.taps = [len(model.layers)]
        self._embed, self._model_norm, self._logits = model.embed, model.last_norm, logits
        self._embedding_norm = model.norm(build, stored.embedding_norm)
        self._hidden_norm = model.norm(build, stored.hidden_norm)
        size = build.hidden_size
        self._fc = joined_linear(build, build.rows([stored.fc], (size, range(size))), 2)
        self._layer = model.mtp_layer(build.at(stored.layer))
        self._norm = model.norm(build, stored.norm)

    def remember(self, tapped: Sequence[Tensor], step: Step) -> None:
        layer, attention = self._layer, self._layer.mixer
        assert isinstance(attention, Attention | LatentAttention)
        self.hidden_states.keep(self._model_norm(tapped[0], None)[0], step)
        x, _ = layer.mixer_norm(self._input(step), None)
        self._backend.fill_cache(attention.attend, attention.qkv(x, step), step)

    def forward(self, step: Step) -> Tensor:
        hidden, _ = self._norm(*self._layer(self._input(step), None, step))
        self.hidden_states.keep(hidden, step)
        return self._logits(self._backend.logit_rows(hidden, step))

    def _input(self, step: Step) -> Tensor:
        embedded, _ = self._embedding_norm(self._embed(step), None)
        hidden, _ = self._hidden_norm(self.hidden_states.previous(step), None)
        return self._fc([embedded, hidden], step)
