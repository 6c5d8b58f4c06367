"""The layer for multi-token prediction that Qwen 3.5 and Qwen3-Next store under `mtp.`."""

from collections.abc import Sequence

from torch import Tensor

from tokenmill.backends.protocol import Linear, Step
from tokenmill.models.draft_heads.head import DraftHead, joined_linear
from tokenmill.models.layers.attention import FULL, Attention
from tokenmill.models.loading.builder import Builder
from tokenmill.models.qwen3_5 import Qwen35

PREFIX = "mtp."


class Mtp(DraftHead):
    """`hidden = norm(layer(fc(norm(embedding), norm(hidden))))`, with the model's own tables."""

    description = "the checkpoint's MTP layer"

    def __init__(self, build: Builder, model: Qwen35, logits: Linear) -> None:
        super().__init__(build)
        self.taps = [len(model.layers)]
        self._embed, self._model_norm, self._logits = model.embed, model.last_norm, logits
        self._embedding_norm = model.norm(build, "pre_fc_norm_embedding")
        self._hidden_norm = model.norm(build, "pre_fc_norm_hidden")
        size = build.hidden_size
        self._fc = joined_linear(build, build.rows(["fc"], (size, range(size))), 2)
        self._layer = model.layer(build.at("layers.0"), model.layer_types.index(FULL))
        self._norm = model.norm(build, "norm")

    def remember(self, tapped: Sequence[Tensor], step: Step) -> None:
        layer, attention = self._layer, self._layer.mixer
        assert isinstance(attention, Attention)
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
