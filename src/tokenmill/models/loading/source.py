"""Finds the language model among a checkpoint's tensors."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.models.loading.expert_names import EXPERT_NAME, ExpertReader
from tokenmill.weights.int4 import int4_format, quantize_int4
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.weight import AnyWeight, Quantization, Weight, WeightFormat

WeightSource = Callable[[str, tuple[int, ...]], AnyWeight]
"""Gives the weight of a name, such as `layers.0.mlp.up_proj.weight` or `HEAD`, and a shape.

A matrix is `[out, in]`, and only a matrix may be quantized.
"""

HEAD = "lm_head.weight"

_BODY_PREFIXES = (
    "model.",
    "",
    "transformer.",
    "backbone.",
    "bert.",
    "roberta.",
    "mpnet.",
    "model.text_model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    # Some releases of transformers 5 save Qwen 3.5 like this.
    "model.language_model.language_model.language_model.",
)
_HEAD_NAMES = (HEAD, f"language_model.{HEAD}")
_NOT_WEIGHTS = re.compile(r"\.(?:inv_freq|(?:cos|sin)_cached|attn\.(?:masked_)?bias|_extra_state)$")
"""Tables, masks and notes that older releases of transformers and some trainers saved."""


@dataclass(frozen=True, slots=True)
class Naming:
    """How a family's checkpoints differ from Llama's, beyond the names that its blocks ask for."""

    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    """Or any module that is always stored, since it also shows the body's prefix."""
    respellings: Mapping[str, str] = field(default_factory=dict)
    """Parts of names, and what transformers 5 or Unsloth may save in their place."""
    is_transposed: bool = False
    """Whether the layers' floats are stored as `[in, out]`."""
    interleaves_experts: bool = False
    """Whether the rows of a stacked gate and up take turns."""
    never_int4: tuple[str, ...] = ()
    beside_body: tuple[str, ...] = ()
    """The starts of the names that are stored without the body's prefix."""


def read_floats(read: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
    """Reads what is used in floats, such as a router, so that `QUANTIZE` leaves it alone."""
    if isinstance(read, LanguageModel):
        return read.floats(name, shape)
    weight = read(name, shape)
    return weight.values if isinstance(weight, Weight) else weight.dequantize()


def refuse_unread(names: list[str], checkpoint: Checkpoint) -> None:
    """Layers' weights that are left out, as by a wrong config, would change the answers."""
    # AutoGPTQ stores a bias of zeros for each projection that has none.
    biases = (name for name in checkpoint.tensors.keys() & set(names) if name.endswith(".bias"))
    zeros = {name for name in biases if not checkpoint.load(name).dequantize().any()}
    if names := sorted(set(names) - zeros):
        raise SetupError(
            f"config.json has no place for {len(names)} of the checkpoint's tensors, such as "
            f"{names[0]}. Use the config.json that was saved with these weights, merge any "
            "adapter first, or delete tensors that are meant to be left out."
        )


def format_at_load(quantize: Quantization | None, is_table: bool) -> WeightFormat:
    """Gives the format that `QUANTIZE` makes of a matrix that is stored in floats."""
    return int4_format(is_table) if quantize == "int4" else quantize or "float"


class LanguageModel:
    """The `WeightSource` of a checkpoint."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        naming: Naming,
        tied: bool,
        quantize: Quantization | None,
        prefix: str = "",
    ) -> None:
        """`prefix` is for layers that are stored beside the language model."""
        self._checkpoint, self._naming, self._quantize = checkpoint, naming, quantize
        self._experts = ExpertReader(checkpoint, naming.interleaves_experts)
        self._expert_formats: dict[tuple[str, ...], WeightFormat] = {}
        self._read_names: set[str] = set()
        landmark, stored = f"{naming.final_norm}.weight", checkpoint.tensors
        found = (each for each in _BODY_PREFIXES if each + landmark in stored)
        self._prefix = prefix or next(found, "model.")
        self._tables = self._prefix + naming.embedding
        self._table = f"{self._tables}.weight"
        self._layers = f"{self._prefix}{naming.layers}."
        own_head = next((name for name in _HEAD_NAMES if name in stored), None)
        self._head = own_head or (self._table if tied else HEAD)

    def __call__(self, name: str, shape: tuple[int, ...]) -> AnyWeight:
        if expert := EXPERT_NAME.fullmatch(name):
            stored_name, weight = self._experts.read(self._prefix + name, shape)
            self._check_like_first(expert.group(1, 3, 4), name, weight.format)
        else:
            weight = self._read(stored_name := self._stored_name(name), shape)
        self._read_names.add(stored_name)
        if not isinstance(weight, Weight) or len(shape) != 2:
            return weight
        if self._quantize == "int4" and name.split(".")[-2] not in self._naming.never_int4:
            return self.to_int4(weight.values, self._is_table(stored_name))
        if self._quantize == "int8":
            return Weight(weight.values, "int8")
        return Weight(weight.values, "bf16" if weight.values.dtype == torch.bfloat16 else "float")

    def to_int4(self, values: Tensor, is_table: bool) -> AnyWeight:
        return quantize_int4(values, is_table)

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if EXPERT_NAME.fullmatch(name):
            stored_name, weight = self._experts.read(self._prefix + name, shape)
            values = weight.dequantize()
        else:
            stored_name = self._stored_name(name)
            values = self._checkpoint.read(stored_name, shape)
        self._read_names.add(stored_name)
        return values

    def unread(self, spare: Iterable[str]) -> list[str]:
        """The layers' stored tensors that nothing asked for, but those that start as `spare` do."""
        starts = tuple(self._prefix + each for each in spare)
        left = self._checkpoint.tensors.keys() - self._read_names
        in_layers = (e for e in left if e.startswith(self._layers) and not e.startswith(starts))
        return [e for e in in_layers if not _NOT_WEIGHTS.search(e)]

    def is_all_bf16(self, names: Iterable[str]) -> bool:
        """Whether these matrices are in bf16, and no other is quantized."""
        stored = self._checkpoint.tensors
        dtypes = {stored[e].dtype for e in map(self._stored_name, names) if e in stored}
        return dtypes <= {"BF16"} and not any(info.format for info in stored.values())

    def has_one_table(self, shape: tuple[int, int]) -> bool:
        stored = self._checkpoint.tensors
        if self._head == self._table or self._table not in stored:
            return True
        if stored[self._head].format or stored[self._table].format:
            return False
        return torch.equal(*(self._checkpoint.read(n, shape) for n in (self._head, self._table)))

    def count_formats(self) -> Counter[WeightFormat]:
        """How many of the stored matrices' weights a back end gets in each. Reads none."""
        counts: Counter[WeightFormat] = Counter()
        for name, info in self._checkpoint.tensors.items():
            if len(info.shape) > 1 and (name.startswith(self._layers) or self._is_table(name)):
                format = info.format or format_at_load(self._quantize, self._is_table(name))
                counts[format] += math.prod(info.shape)
        return counts or Counter({format_at_load(self._quantize, False): 1})

    def _read(self, name: str, shape: tuple[int, ...]) -> AnyWeight:
        info = self._checkpoint.tensors.get(name)
        is_floats = info is not None and info.format is None
        if self._naming.is_transposed and is_floats and name.startswith(self._layers):
            return Weight(self._checkpoint.read(name, shape[::-1]).t())
        return self._checkpoint.read_weight(name, shape)

    def _is_table(self, stored_name: str) -> bool:
        return stored_name == self._head or stored_name.startswith(self._tables)

    def _stored_name(self, name: str) -> str:
        if name == HEAD:
            return self._head
        if not name.startswith(self._naming.beside_body):
            name = self._prefix + name
        names = (name, *(name.replace(*each) for each in self._naming.respellings.items()))
        return next((each for each in names if each in self._checkpoint.tensors), name)

    def _check_like_first(self, key: tuple[str, ...], name: str, format: WeightFormat) -> None:
        if self._expert_formats.setdefault(key, format) != format:
            raise SetupError(
                f"{name} is not in the format of the other experts of its layer, and Tokenmill "
                "keeps them as one stack. Use a checkpoint that quantizes all of them alike."
            )
