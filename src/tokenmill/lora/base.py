"""The model under an adapter: which of its matrices have slots, and what its files hold."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tokenmill.lora.config import LoraError
from tokenmill.lora.latent import with_kv_b_proj
from tokenmill.models.checkpoint import Overlay, open_checkpoint
from tokenmill.models.families import FAMILIES
from tokenmill.models.loading.source import Naming
from tokenmill.weights.protocol import Checkpoint, TensorInfo
from tokenmill.weights.weight import AnyWeight, Weight

Shape = tuple[int, int]

HEAD, EMBEDDING = TABLES = "lm_head", "embed_tokens"

_RESPELLINGS = [
    (r"^(?:(?:model|transformer|language_model|text_model|backbone|gpt_neox)\.)+", ""),
    (r"^(?:wte|embed_in|word_embeddings|embeddings)$", EMBEDDING),
    (r"^embed_out$", HEAD),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    (r"(?<=\d)\.(?:\w+\.)?experts\b", ".experts"),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.router\.layer$", ".router"),
    (r"(\.experts\.\d+\.)w1$", r"\1gate_proj"),
    (r"(\.experts\.\d+\.)w2$", r"\1down_proj"),
    (r"(\.experts\.\d+\.)w3$", r"\1up_proj"),
]


def common_name(module: str) -> str:
    """One name for a module, however a checkpoint, a family or transformers' class spells it."""
    for pattern, replacement in _RESPELLINGS:
        module = re.sub(pattern, replacement, module)
    return module


class Base:
    """Modules go by their `common_name`. Only an adapter that needs them opens the files."""

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        path: Path | None = None,
        overlay: Overlay | None = None,
        has_values: bool = True,
    ) -> None:
        """`shapes` are as `ModelInfo.adapter_shapes`. Without values, files hold only headers."""
        self._shapes, self._path, self._overlay = shapes, path, overlay
        self.has_values = has_values
        self._stamps = self._stamp()

    @cached_property
    def names_in_model(self) -> dict[str, str]:
        return {common_name(name): name for name in self._shapes}

    @cached_property
    def slots(self) -> dict[str, Shape]:
        return {module: self._shapes[name] for module, name in self.names_in_model.items()}

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        self._check_unchanged()
        if self._path is None:
            return None
        checkpoint = with_kv_b_proj(open_checkpoint(self._path, self._overlay))
        checkpoint.maps_floats = False
        return checkpoint

    @cached_property
    def _stored_names(self) -> dict[tuple[str, str], str]:
        names = (name.rpartition(".") for name in self._tensors)
        return {(common_name(each[0]), each[2]): "".join(each) for each in names}

    @property
    def _tensors(self) -> Mapping[str, TensorInfo]:
        return self.checkpoint.tensors if self.checkpoint else {}

    @property
    def _configs(self) -> list[dict[str, object]]:
        config = self.checkpoint.config if self.checkpoint else {}
        return [config.get("text_config") or {}, config]

    @cached_property
    def naming(self) -> Naming:
        families = (FAMILIES.get(str(each.get("model_type"))) for each in self._configs)
        return next((family.naming for family in families if family), Naming())

    @property
    def is_tied(self) -> bool:
        says_so = any(each.get("tie_word_embeddings") for each in self._configs)
        return says_so or (HEAD, "weight") not in self._stored_names

    def own_name(self, module: str, kind: str = "weight") -> str | None:
        return self._stored_names.get((module, kind))

    def stored_name(self, module: str, kind: str = "weight") -> str | None:
        """A tied head is stored under the embedding's name."""
        name = self.own_name(module, kind)
        return name or (self.own_name(EMBEDDING) if (module, kind) == (HEAD, "weight") else None)

    def info(self, module: str, kind: str = "weight") -> TensorInfo | None:
        return self._tensors.get(self.stored_name(module, kind) or "")

    def is_transposed(self, module: str) -> bool:
        """Whether transformers holds the module's matrix as `[in, out]`, as GPT-2's layers do."""
        return self.naming.is_transposed and module.startswith(f"{self.naming.layers}.")

    def shape(self, module: str, is_embedding: bool = False) -> Shape | None:
        """`(out, in)` of a matrix, with slots or without."""
        if module in self.slots:
            return self.slots[module]
        if (info := self.info(module)) is None or len(info.shape) != 2:
            return None
        rows, columns = info.shape
        is_turned = is_embedding or (self.is_transposed(module) and not info.format)
        return (columns, rows) if is_turned else (rows, columns)

    def load(self, module: str, kind: str = "weight") -> AnyWeight:
        """A matrix is `[out, in]`, and a table has a row for each token."""
        self._check_unchanged()
        if not self.checkpoint or not (name := self.stored_name(module, kind)):
            raise LoraError(f"needs the {kind} of {module}, which the model's files do not name.")
        weight = self.checkpoint.load(name)
        is_turned = kind == "weight" and self.is_transposed(module)
        return weight.transposed() if is_turned and isinstance(weight, Weight) else weight

    def bias(self, module: str) -> Tensor:
        has_one = self.info(module, "bias")
        return self.load(module, "bias").dequantize() if has_one else torch.zeros(())

    def _stamp(self) -> object:
        if (path := self._path) is None:
            return None
        files = sorted(path.glob("model*.safetensors")) if path.is_dir() else [path]
        return [
            (stat.st_size, stat.st_mtime_ns) for stat in (e.stat() for e in files if e.exists())
        ]

    def _check_unchanged(self) -> None:
        if self._stamp() != self._stamps:
            raise LoraError(
                "needs the model's own weights, whose files have changed since the server "
                "started. Restart it."
            )
