"""An adapter as the model. What no slot can hold goes into the base's weights as they are read.

All the rest stays in a slot, where rounding a quantized base cannot take its effect away.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.lora.base import EMBEDDING, HEAD, TABLES, Base
from tokenmill.lora.changes import Change, Part
from tokenmill.lora.config import MERGE, LoraError, quoted
from tokenmill.lora.fit import Fit
from tokenmill.lora.latent import JOINED, SPLIT_KEY, with_kv_b_proj
from tokenmill.lora.saved import SavedAdapter
from tokenmill.models.architecture import Architecture
from tokenmill.models.checkpoint import read_config
from tokenmill.models.loader import plan_model
from tokenmill.models.options import ModelOptions
from tokenmill.weights.int4 import SYMMETRIC_INT8, int4_format, round_to
from tokenmill.weights.protocol import FLOATS, Checkpoint, TensorInfo
from tokenmill.weights.weight import AnyWeight, Weight

_PER_LAYER_TABLE = f"{EMBEDDING}_per_layer"


class _Edit(NamedTuple):
    """How one tensor is made."""

    info: TensorInfo
    source: str
    """The base's tensor that it starts from, unless the change has a whole one."""
    kind: str
    change: Change
    is_transposed: bool


@dataclass(frozen=True, slots=True)
class AdapterOverlay:
    """Implements `Overlay`, and holds no weight."""

    folder: Path
    edits: dict[str, _Edit]
    vocab_size: int | None
    unties: bool

    @property
    def _joins(self) -> bool:
        return any(name.endswith(JOINED) for name in self.edits)

    def config(self, base: dict[str, Any]) -> dict[str, Any]:
        config = deepcopy(base)
        if self._joins and SPLIT_KEY in config:
            config[SPLIT_KEY] = False
        text = config.get("text_config") or config
        for part in (config, text):
            part |= {"tie_word_embeddings": False} if self.unties else {}
            sizes = part.keys() & {"vocab_size", "vocab_size_per_layer_input"}
            if self.vocab_size:
                part |= dict.fromkeys(
                    sizes | {"vocab_size"} if part is text else sizes, self.vocab_size
                )
        return config

    def checkpoint(self, base: Checkpoint) -> Checkpoint:
        return _Adapted(with_kv_b_proj(base) if self._joins else base, self)


@dataclass(frozen=True, slots=True)
class ServedAdapter:
    fit: Fit
    overlay: AdapterOverlay | None
    in_slot: dict[str, Change]

    @property
    def obstacle(self) -> str | None:
        """Why there is an overlay."""
        resized = self.fit.vocab_size and f"has tables of {self.fit.vocab_size} tokens"
        return resized or self.fit.obstacle


@contextmanager
def naming_the_adapter(folder: Path) -> Iterator[None]:
    try:
        yield
    except LoraError as error:
        raise SetupError(f"The adapter in {folder} {error}") from None


def plan_adapter(
    folder: Path, weights: Path, options: ModelOptions, has_values: bool = True
) -> ServedAdapter:
    """Raises `SetupError`. Of the base it reads only what the adapter may hold a copy of."""
    plan = plan_model(weights, read_config(weights), options)
    shapes = plan.sizes.adapter_shapes if isinstance(plan, Architecture) else plan.adapter_shapes()
    base = Base(shapes, weights, has_values=has_values)
    with naming_the_adapter(folder):
        fit = Fit(SavedAdapter(folder), base, options.backend.max_lora_rank)
        for part in fit.saved.parts if has_values else ():
            fit.saved.read(part)  # A bad number is found before the base is loaded.
        replaced = set(fit.replaced)
        if fit.vocab_size or (base.is_tied and not replaced.isdisjoint(TABLES)):
            replaced |= set(TABLES)
        baked, in_slot = {}, dict(fit.changes)
        for module in replaced:
            change = in_slot.pop(module, None) or Change(module)
            if module not in fit.merged and change.factors:
                in_slot[module] = Change(change.name, factors=change.factors)
                change = replace(change, factors=None)
            baked[module] = change
        if fit.vocab_size and base.info(_PER_LAYER_TABLE):
            baked.setdefault(_PER_LAYER_TABLE, Change(_PER_LAYER_TABLE))
        return ServedAdapter(fit, _overlay(fit, baked) if baked else None, in_slot)


def _overlay(fit: Fit, changes: dict[str, Change]) -> AdapterOverlay:
    base, edits = fit.base, {}
    unties = HEAD in changes and base.is_tied and not _are_alike(fit, *(changes[e] for e in TABLES))
    for module, change in changes.items():
        factors = change.factors
        is_resized = fit.vocab_size and module in (*TABLES, _PER_LAYER_TABLE)
        kinds = set(change.whole) | ({"bias"} if factors and factors.bias else set())
        if is_resized:
            kinds |= {kind for kind in ("weight", "bias") if base.info(module, kind)}
        if factors or change.token_rows or (unties and module == HEAD):
            kinds.add("weight")
        for kind in kinds:
            source, info = base.stored_name(module, kind), base.info(module, kind)
            if not source or not info:
                raise LoraError(
                    f"changes the {kind} of {quoted(change.name)}, which this model's files do "
                    f"not hold as a tensor of its own. {MERGE}"
                )
            shape = (fit.vocab_size or 0, *info.shape[1:]) if is_resized else info.shape
            shape = change.whole[kind].shape if len(shape) == 3 and kind in change.whole else shape
            is_as_it_was = not (is_resized or change.whole or change.token_rows or factors)
            name = base.own_name(module, kind) or (f"{HEAD}.weight" if unties else None)
            if name:
                own = (
                    info if is_as_it_was else _remade(info, shape, module in TABLES and not factors)
                )
                edits[name] = _Edit(own, source, kind, change, base.is_transposed(module))
    return AdapterOverlay(fit.saved.folder.absolute(), edits, fit.vocab_size, unties)


def _are_alike(fit: Fit, head: Change, embedding: Change) -> bool:
    def are_equal(first: Part | None, second: Part | None) -> bool:
        if first == second or not (first and second):
            return first == second
        if not fit.base.has_values:
            return not (fit.saved.is_trained(head) and fit.saved.is_trained(embedding))
        return torch.equal(fit.saved.read(first), fit.saved.read(second))

    return (
        not (head.factors or embedding.factors)
        and head.token_ids == embedding.token_ids
        and are_equal(head.token_rows, embedding.token_rows)
        and are_equal(head.whole.get("weight"), embedding.whole.get("weight"))
    )


def _remade(info: TensorInfo, shape: tuple[int, ...], is_plain_table: bool) -> TensorInfo:
    """What was quantized stays so, in steps that are fine enough to keep a small change."""
    if info.format is None:
        return replace(info, shape=shape)
    if len(shape) == 3:  # A whole stack of experts is served as the adapter has it.
        return TensorInfo(shape, "BF16", 2 * math.prod(shape))
    format = int4_format(True) if is_plain_table and info.format.bits <= 6 else SYMMETRIC_INT8
    num_bytes = round(math.prod(shape) * format.bits_per_weight / 8)
    return TensorInfo(shape, format.name, num_bytes, format)


class _Adapted(Checkpoint):
    def __init__(self, base: Checkpoint, overlay: AdapterOverlay) -> None:
        self._base, self._overlay = base, overlay
        self.config, self.notes = overlay.config(base.config), base.notes
        self.tensors = {**base.tensors, **{name: e.info for name, e in overlay.edits.items()}}
        with naming_the_adapter(overlay.folder):
            self._saved = SavedAdapter(overlay.folder)

    def load(self, name: str, expert: int | None = None) -> AnyWeight:
        self._base.maps_floats = self.maps_floats
        if (edit := self._overlay.edits.get(name)) is None:
            return self._base.load(name, expert)
        change, stored = edit.change, self._base.tensors[edit.source]
        if edit.info == stored and change == Change(change.name):
            return self._base.load(edit.source)
        with naming_the_adapter(self._overlay.folder):
            values = self._values(edit, stored)
        if edit.info.format:
            return round_to(values.T if edit.is_transposed else values, edit.info.format)
        if ".experts." in name and not stored.format:  # Those of a layer have one type.
            values = values.to(FLOATS[stored.dtype])
        return Weight(values if expert is None else values[expert])

    def main_dtype(self) -> torch.dtype:
        return self._base.main_dtype()

    def check_all_read(self) -> None:
        for edit in self._overlay.edits.values():
            # GGUF counts what was asked of it. It has no stack that an adapter could replace.
            if edit.kind in edit.change.whole and len(edit.info.shape) < 3:
                self._base.load(edit.source)
        self._base.check_all_read()

    def _values(self, edit: _Edit, stored: TensorInfo) -> Tensor:
        """The tensor as transformers lays it out, and in its stored type if nothing is added."""
        saved, change, factors = self._saved, edit.change, edit.change.factors
        if edit.kind in change.whole:
            values = saved.read(change.whole[edit.kind])
        else:
            values = self._base.read(edit.source, stored.shape)
            values = values.T if edit.is_transposed and stored.format else values
            if (size := edit.info.shape[0]) != stored.shape[0]:
                # New tokens start near the mean in transformers, and these were never trained.
                mean = values.mean(dim=0, keepdim=True)
                more = mean.expand(max(0, size - len(values)), *values.shape[1:])
                values = torch.cat([values[:size], more])
        if edit.kind == "bias" and factors and factors.bias:
            return values.float() + factors.scale * saved.read(factors.bias)
        if edit.kind != "weight":
            return values
        if change.token_rows:
            ids, rows = torch.tensor(change.token_ids), saved.read(change.token_rows)
            values = values.index_copy(0, ids, rows.to(values.dtype))
        if not factors:
            return values
        is_turned = edit.is_transposed or factors.is_embedding
        a, b = saved.read(factors.a).float(), saved.read(factors.b).float()
        matrix = (values.T if is_turned else values).float().addmm(b, a, alpha=factors.scale)
        if factors.magnitudes:
            lengths = matrix.norm(dim=1).clamp(min=1e-30)
            matrix *= (saved.read(factors.magnitudes) / lengths)[:, None]
        return matrix.T.contiguous() if is_turned else matrix
