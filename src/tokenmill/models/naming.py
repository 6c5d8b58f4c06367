"""Finds the language model among a checkpoint's tensors."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import dropwhile

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.models.architecture import Architecture
from tokenmill.models.expert_names import EXPERT_NAME, ExpertReader
from tokenmill.models.layer_shapes import AttentionShape
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.weight import AnyWeight, Quantization, Weight, WeightFormat

WeightSource = Callable[[str, tuple[int, ...]], AnyWeight]
"""Gives the weight of a name, such as `layers.0.mlp.up_proj.weight` or `HEAD`, and a shape.

Only a matrix may be quantized. It is then `[out, in]`, even if it was asked for as `[in, out]`.
"""

HEAD = "lm_head.weight"

_BODY_PREFIXES = (
    "model.",
    "",
    "transformer.",
    "model.text_model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    # Some releases of transformers 5 save Qwen 3.5 like this.
    "model.language_model.language_model.language_model.",
)
_HEAD_NAMES = (HEAD, f"language_model.{HEAD}")
_NEVER_INT4 = ("in_proj_a.weight", "in_proj_b.weight", "shared_expert_gate.weight")
"""Gates, which are tiny and sensitive."""
_NOT_WEIGHTS = re.compile(r"\.(?:inv_freq|(?:cos|sin)_cached|attn\.(?:masked_)?bias|_extra_state)$")
"""Tables, masks and notes that older releases of transformers and some trainers saved."""


def read_floats(read: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
    """For what is used in floats, such as a router, so that `QUANTIZE` leaves it alone."""
    if isinstance(read, LanguageModel):
        return read.floats(name, shape)
    weight = read(name, shape)
    return weight.values if isinstance(weight, Weight) else weight.dequantize()


def find_language_model(
    checkpoint: Checkpoint,
    architecture: Architecture,
    quantize: Quantization | None,
    kv_cache_dtype: str = "auto",
) -> tuple[Architecture, "LanguageModel"]:
    """Unties the architecture if the checkpoint has its own output layer, as transformers does."""
    source = LanguageModel(checkpoint, architecture, quantize)
    dtype = torch.bfloat16 if source.is_all_bf16 else torch.float16
    return replace(
        architecture,
        tied=architecture.tied and source.has_one_table(),
        kv_cache_dtype=torch.int8 if kv_cache_dtype == "int8" else dtype,
    ), source


def refuse_unread(names: list[str]) -> None:
    """Layers' weights that are left out, as by a wrong config, would change the answers."""
    if names:
        raise SetupError(
            f"config.json has no place for {len(names)} of the checkpoint's tensors, such as "
            f"{names[0]}. Use the config.json that was saved with these weights, merge any "
            "adapter first, or delete tensors that are meant to be left out."
        )


def format_at_load(quantize: Quantization | None, is_table: bool) -> WeightFormat:
    """Of a matrix that is stored in floats."""
    if quantize == "int4":
        from tokenmill.weights.int4 import int4_format

        return int4_format(is_table)
    return quantize or "float"


class LanguageModel:
    """The `WeightSource` of a checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, architecture: Architecture, quantize: Quantization | None
    ) -> None:
        self._checkpoint, self._architecture, self._quantize = checkpoint, architecture, quantize
        self._experts = ExpertReader(checkpoint)
        self._expert_formats: dict[tuple[str, ...], WeightFormat] = {}
        self._read_names: set[str] = set()
        names, stored = architecture.family.tensors, checkpoint.tensors
        landmark = f"{names.final_norm}.weight"
        self._prefix = next(
            (e for e in _BODY_PREFIXES if e + landmark in stored), _BODY_PREFIXES[0]
        )
        self._table = f"{self._prefix}{names.embedding}.weight"
        own_head = next((name for name in _HEAD_NAMES if name in stored), None)
        self._head = own_head or (self._table if architecture.tied else HEAD)

        def is_bf16(matmul: list[str]) -> bool:
            parts = [stored[name] for name in matmul if name in stored]
            return all(part.dtype == "BF16" for part in parts if part.format is None)

        # The bytes that a seed gives depend on this rule, so it must not change.
        matmuls = [list(map(self._stored_name, each)) for each in _matmuls(architecture)]
        self._not_in_bf16 = {name for matmul in dropwhile(is_bf16, matmuls) for name in matmul}
        self.is_all_bf16 = not self._not_in_bf16 and not any(e.format for e in stored.values())

    def __call__(self, name: str, shape: tuple[int, ...]) -> AnyWeight:
        is_in_layer = name.startswith(f"{self._architecture.family.tensors.layers}.")
        is_transposed = is_in_layer and self._architecture.family.transposed
        if expert := EXPERT_NAME.fullmatch(name):
            stored_name, weight = self._experts.read(self._prefix + name, shape)
            self._check_like_first(expert.group(1, 3, 4), name, weight.format)
        else:
            stored_name = self._stored_name(name)
            info = self._checkpoint.tensors.get(stored_name)
            stored_shape = shape[::-1] if is_transposed and info and info.format else shape
            weight = self._checkpoint.read_weight(stored_name, stored_shape)
        self._read_names.add(stored_name)
        if not isinstance(weight, Weight) or len(shape) != 2:
            return weight
        if self._quantize == "int4" and not name.endswith(_NEVER_INT4):
            from tokenmill.weights.int4 import quantize_int4

            values = weight.values.T if is_transposed else weight.values
            return quantize_int4(values, self._is_table(stored_name))
        is_bf16 = weight.values.dtype == torch.bfloat16 and stored_name not in self._not_in_bf16
        if self._quantize == "int8":
            return Weight(weight.values, "int8")
        return Weight(weight.values, "bf16" if is_bf16 else "float")

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if EXPERT_NAME.fullmatch(name):
            stored_name, weight = self._experts.read(self._prefix + name, shape)
            values = weight.dequantize()
        else:
            stored_name = self._stored_name(name)
            values = self._checkpoint.read(stored_name, shape)
        self._read_names.add(stored_name)
        return values

    def unread(self) -> list[str]:
        """The stored tensors of the layers that nothing has asked for."""
        layers = f"{self._prefix}{self._architecture.family.tensors.layers}."
        # Gemma 4 stores projections for the layers that use another's keys and values.
        spare = tuple(
            f"{layers}{index}.self_attn.{letter}_"
            for index, layer in enumerate(self._architecture.layers)
            if isinstance(layer.attention, AttentionShape)
            and layer.attention.shared_layer is not None
            for letter in "kv"
        )
        return sorted(
            name
            for name in self._checkpoint.tensors.keys() - self._read_names
            if name.startswith(layers) and not (name.startswith(spare) or _NOT_WEIGHTS.search(name))
        )

    def has_one_table(self) -> bool:
        stored, model = self._checkpoint.tensors, self._architecture
        if self._head == self._table or self._table not in stored:
            return True
        if stored[self._head].format or stored[self._table].format:
            return False
        shape = (model.vocab_size, model.hidden_size)
        return torch.equal(*(self._checkpoint.read(n, shape) for n in (self._head, self._table)))

    def count_formats(self) -> Counter[WeightFormat]:
        """How many of the stored matrices' weights a back end gets in each. Reads none."""
        names = self._architecture.family.tensors
        starts = (f"{self._prefix}{names.layers}.", f"{self._prefix}{names.embedding}")
        counts: Counter[WeightFormat] = Counter()
        for name, info in self._checkpoint.tensors.items():
            if len(info.shape) > 1 and (name.startswith(starts) or name == self._head):
                format = info.format or format_at_load(self._quantize, self._is_table(name))
                counts[format] += math.prod(info.shape)
        return counts or Counter({format_at_load(self._quantize, False): 1})

    def _is_table(self, stored_name: str) -> bool:
        return stored_name == self._head or stored_name.startswith(
            self._table.removesuffix(".weight")
        )

    def _stored_name(self, name: str) -> str:
        if name == HEAD:
            return self._head
        # transformers may save Mixtral's and Granite's routers under its own names for them.
        name = self._prefix + name
        names = (
            name,
            name.replace(".block_sparse_moe.", ".mlp."),
            name.replace("router.layer", "router"),
        )
        return next((each for each in names if each in self._checkpoint.tensors), name)

    def _check_like_first(self, key: tuple[str, ...], name: str, format: WeightFormat) -> None:
        if self._expert_formats.setdefault(key, format) != format:
            raise SetupError(
                f"{name} is not in the format of the other experts of its layer, and Tokenmill "
                "keeps them as one stack. Use a checkpoint that quantizes all of them alike."
            )


def _matmuls(architecture: Architecture) -> list[list[str]]:
    """The names of each one's parts, in the order of loading."""
    names = architecture.family.tensors
    block = (names.qkv, [names.attention_out], names.mlp_in, [names.mlp_out])
    tables = [[HEAD]] if architecture.tied else [[HEAD], [f"{names.embedding}.weight"]]
    return tables + [
        [f"{names.layers}.{index}.{module}.weight" for module in modules]
        for index in range(len(architecture.layers))
        for modules in block
    ]
