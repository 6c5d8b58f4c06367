"""EAGLE-3 heads, as their authors and SpecForge save them, and in the `speculators` format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture, read_architecture
from tokenmill.models.config import Config, FamilyConfig, UnsupportedError, positive
from tokenmill.models.draft_heads.head import DraftHead, joined_linear
from tokenmill.models.layers.attention import FULL, Attention, read_heads
from tokenmill.models.layers.embedding import Embedding
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.layers.norm import RMS_NORM
from tokenmill.models.layers.rotary import read_rope, rope_parameters
from tokenmill.models.llama import Llama
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.sizes import Slice
from tokenmill.models.loading.source import Naming
from tokenmill.weights.safetensors import list_tensors

NAMING = Naming(respellings={"layers.0.": "midlayer."})

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_VARIANTS: Config = {
    **dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output"), False),
    "use_aux_hidden_state": True,
    "speculators_model_type": "eagle3",
}
"""Keys that make another kind of head, with their values in the usual one."""
_UNLISTED = -1e4
"""The logit of a token that the head's vocabulary lacks. The samplers take only finite ones."""


def is_eagle3(config: Config) -> bool:
    names = str(config.get("architectures")).lower()
    return "draft_vocab_size" in config or "eagle3" in names


@dataclass(frozen=True, slots=True)
class Eagle3Config:
    layer: FamilyConfig
    taps: Sequence[int]
    norm_before_residual: bool
    draft_vocab_size: int

    @classmethod
    def read(cls, config: Config, model: Architecture) -> Self:
        """Raises `SetupError` for a head that cannot draft for this model."""
        if not issubclass(model.family, Llama):
            raise SetupError(f"No EAGLE-3 head can draft for {model.family.name}.")
        try:
            return cls._read(config, model)
        except UnsupportedError as reason:
            raise SetupError(f"This EAGLE-3 head is not supported, because {reason}.") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise SetupError(f"Its config.json does not describe a head ({error}).") from error

    @classmethod
    def _read(cls, config: Config, model: Architecture) -> Self:
        nested, is_speculators = config.get("eagle_config") or {}, "speculators_config" in config
        for key, usual in _VARIANTS.items():
            if {**config, **nested}.get(key, usual) not in (usual, None):
                raise UnsupportedError(f"its config sets {key}")
        own = config.get("transformer_layer_config") or config
        head = read_architecture({**own, "auto_map": None})
        if head.family is not Llama or head.config["num_hidden_layers"] != 1:
            raise UnsupportedError("it is not one layer of Llama")
        count = model.config.size("num_hidden_layers")
        # SpecForge numbers a layer's output, and `speculators` its input.
        taps = config.get(_LAYER_IDS) or [each + 1 for each in nested.get(_LAYER_IDS) or ()]
        taps = taps or [2, count // 2, count - 3]
        widths = head.hidden_size, config.get("target_hidden_size") or head.hidden_size
        fits = set(widths) == {model.hidden_size} and head.vocab_size == model.vocab_size
        if not fits or taps != sorted(set(taps) & set(range(1, count + 1))):
            raise SetupError(
                f"This EAGLE-3 head is for another model. It has {head.vocab_size} tokens, and "
                f"reads {widths[1]} numbers after layers {taps}. The served model has "
                f"{model.vocab_size} tokens, and {count} layers of {model.hidden_size} numbers."
            )
        norm_before_residual = bool(config.get("norm_before_residual", is_speculators))
        size = positive("draft_vocab_size", config.get("draft_vocab_size") or head.vocab_size)
        return cls(head.config, taps, norm_before_residual, size)

    def token_ids(self, folder: Path) -> Tensor:
        """The model's id for each of the head's logits. `d2t` holds the differences."""
        ids, stored = torch.arange(self.draft_vocab_size), list_tensors(folder).get("d2t")
        if stored and stored.shape == ids.shape and stored.dtype in ("I32", "I64"):
            ids += stored.map()
        elif len(ids) != self.layer["vocab_size"]:
            raise SetupError(f"This EAGLE-3 head has no d2t of {len(ids)} whole numbers.")
        if ids.min() < 0 or ids.max() >= self.layer["vocab_size"]:
            raise SetupError("This EAGLE-3 head's d2t names tokens that the model lacks.")
        return ids


class _Attention(Attention):
    """Takes the embedding and the hidden state side by side."""

    def project(self, build: Builder, qkv: list[Slice]) -> None:
        self.qkv_of_both = joined_linear(build, qkv, 2, self.has_qkv_bias)


class Eagle3(DraftHead):
    """`fc` makes one hidden state of the taps. A Llama layer adds to it, seeing the token too."""

    description = "an EAGLE-3 head"

    def __init__(
        self, build: Builder, model: Llama, head: Eagle3Config, token_ids: Tensor, has_table: bool
    ) -> None:
        """Without a table of its own, the head has the model's embeddings."""
        super().__init__(build)
        config, size, layer = build.config, build.hidden_size, build.at("layers.0")
        self.taps, self._norm_before_residual = head.taps, head.norm_before_residual
        self._embed = Embedding(build, "embed_tokens") if has_table else model.embed
        self._fc = joined_linear(build, build.rows(["fc"], (size, range(size))), len(head.taps))
        self._embedding_norm = RMS_NORM(layer, "input_layernorm")
        self._hidden_norm = RMS_NORM(layer, "hidden_norm")
        rope = read_rope(config, read_heads(config).head_dim, rope_parameters(config))
        self._attention = _Attention(layer.at("self_attn"), FULL, rope)
        self._mlp_norm = RMS_NORM(layer, "post_attention_layernorm")
        self._mlp, self._norm = Mlp(layer.at("mlp")), RMS_NORM(build, "norm")
        count = len(token_ids)
        table = Slice("lm_head", (count, size), range(count), range(size))
        self._logits = build.backend.head(build.weights([table])[0])
        self._token_ids = token_ids.to(build.backend.device)
        self._vocab_size = config.size("vocab_size")

    def remember(self, tapped: Sequence[Tensor], step: Step) -> None:
        self.hidden_states.keep(self._fc(tapped, step), step)
        self._backend.fill_cache(self._attention.attend, self._project(step)[0], step)

    def forward(self, step: Step) -> Tensor:
        qkv, residual = self._project(step)
        x = self._attention.out(self._attention.attend(qkv, step), step)
        x, residual = self._mlp_norm(x, residual)
        x, hidden = self._norm(self._mlp(x, step), residual)
        self.hidden_states.keep(hidden, step)
        logits = self._logits(self._backend.logit_rows(x, step))  # [rows, draft_vocab_size]
        return self._backend.collective(self._by_token_id, logits, self._vocab_size)

    def _project(self, step: Step) -> tuple[Tensor, Tensor]:
        """The queries, keys and values, and the residual."""
        embedded, _ = self._embedding_norm(self._embed(step), None)
        hidden, residual = self._hidden_norm(self.hidden_states.previous(step), None)
        qkv = self._attention.qkv_of_both([embedded, hidden], step)
        return qkv, hidden if self._norm_before_residual else residual

    def _by_token_id(self, logits: Tensor) -> Tensor:
        spread = logits.new_full((len(logits), self._vocab_size), _UNLISTED)
        return spread.index_copy_(1, self._token_ids, logits)
