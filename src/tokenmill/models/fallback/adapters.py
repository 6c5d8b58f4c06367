"""LoRA on transformers' layers and experts, by hooks that a step without an adapter lacks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tokenmill.backends.specs import LoraFactors
from tokenmill.backends.step import NO_SLOT, Batch
from tokenmill.models.fallback.experts import find_stacks
from tokenmill.models.fallback.matrices import is_plain_linear, text_layers
from tokenmill.weights.weight import Adapter

_IN_A_LAYER = re.compile(r"\.\d+\.")
_SOME_ROWS = re.compile(r"experts\.(?:expert_)?\d")
"""An expert that is a module of its own gets only some of a step's rows."""
_IN_A_STACK = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}

Prepared = dict[str, Any]
"""For each layer its `LoraFactors`. A layer of experts has them by expert and part."""
_Term = tuple[Any, Tensor | None, float]
"""An adapter's factors, its rows unless it has all, and its scale."""


def adapter_shapes(module: Any) -> dict[str, tuple[int, int]]:
    shapes = {}
    for path, layer in text_layers(module):
        if is_plain_linear(layer) and _IN_A_LAYER.search(path) and not _SOME_ROWS.search(path):
            is_turned = isinstance(layer, transformers.Conv1D)
            shapes[path] = tuple(layer.weight.shape)[:: -1 if is_turned else 1]
        elif (stacks := find_stacks(layer)) and _takes_adapters(path, layer):
            for own, view in stacks.views.items():
                parent, _, name = f"{path}.{own}".rpartition(".")
                like = torch.empty(attrgetter(own)(layer).shape, device="meta")
                count, num_out, num_in = view(like).shape
                parts = _PARTS.get(name, (name,))
                for index, part in product(range(count), parts):
                    shapes[f"{parent}.{index}.{part}"] = num_out // len(parts), num_in
    return shapes


def _takes_adapters(path: str, layer: Any) -> bool:
    """Whether its forward pass calls `add_adapters`, with all of a gate's rows before the up's."""
    is_usual = path.endswith(".experts") and getattr(layer, "is_concatenated", False)
    return is_usual or type(layer).__name__ == "Llama4TextMoe"


class Adapters:
    def __init__(self, module: Any, num_slots: int, device: torch.device) -> None:
        self._layers, self._device, self._dtype = dict(module.named_modules()), device, module.dtype
        self._slots: list[Prepared] = [{} for _ in range(num_slots)]

    def prepare(self, adapter: Adapter) -> Prepared:
        prepared: Prepared = {}
        for name, each in adapter.modules.items():
            factors = tree_map_only(Tensor, lambda e: e.to(self._dtype), LoraFactors.of(each))
            if expert := _IN_A_STACK.fullmatch(name):
                prepared.setdefault(expert[1], {})[int(expert[2]), expert[3]] = factors
            else:
                prepared[name] = factors
        return prepared

    def load(self, slot: int, prepared: Prepared) -> None:
        """Only the adapters in slots take a GPU's memory."""
        self._slots[slot] = tree_map_only(Tensor, lambda each: each.to(self._device), prepared)

    @contextmanager
    def applied(self, batch: Batch, alone: int | None = None) -> Iterator[None]:
        """Surrounds a forward pass over the whole step, or over the sequence `alone`."""
        terms: defaultdict[str, list[_Term]] = defaultdict(list)
        for slot, rows, scale in self._groups(batch, alone):
            for name, factors in self._slots[slot].items():
                terms[name].append((factors, rows, scale))
        with ExitStack() as stack:
            for name, own in terms.items():
                layer, num_rows = self._layers[name], len(batch.token_ids)
                if name.endswith(".experts"):
                    layer.add_adapters = partial(_add_to_experts, own, num_rows)
                    stack.callback(delattr, layer, "add_adapters")
                else:
                    hook = partial(_add_terms, own, num_rows)
                    stack.enter_context(layer.register_forward_hook(hook))
            yield

    def _groups(
        self, batch: Batch, alone: int | None
    ) -> Iterator[tuple[int, Tensor | None, float]]:
        if batch.adapter_slots is None or batch.adapter_scales is None:
            return
        keys = [*zip(batch.adapter_slots.tolist(), batch.adapter_scales.tolist(), strict=True)]
        distinct = dict.fromkeys(keys if alone is None else [keys[alone]])
        for slot, scale in distinct:
            is_own = np.repeat([each == (slot, scale) for each in keys], np.diff(batch.row_starts))
            rows = torch.from_numpy(is_own.nonzero()[0]).to(self._device)
            if slot != NO_SLOT:
                yield slot, rows if len(distinct) > 1 else None, scale


def _add_terms(terms: list[_Term], num_rows: int, layer: Any, given: Any, out: Tensor) -> None:
    for (a, b, gains, shifts), rows, scale in terms:
        x, y = given[0], out
        if rows is not None:
            x, y = (each.reshape(num_rows, -1, each.shape[-1])[rows] for each in (x, y))
        term = x.to(a.dtype) @ a.T @ b.T
        if gains is not None and shifts is not None:
            term += gains * y + shifts
        if rows is None:
            out.add_(term, alpha=scale)
        else:
            out.view(num_rows, -1, len(b)).index_add_(0, rows, term.to(out.dtype), alpha=scale)


def _add_to_experts(
    terms: list[_Term], num_rows: int, name: str, x: Tensor, ids: Tensor, out: Tensor
) -> None:
    """`out` has a row for each choice in `ids`, and `x` for each choice or for each token."""
    parts = _PARTS.get(name, (name,))
    for experts, rows, scale in terms:
        choices = torch.arange(len(out), device=out.device)
        choices = choices if rows is None else choices.view(num_rows, -1)[rows].flatten()
        chosen = ids.flatten()[choices]
        for index in chosen.unique().tolist():
            own = choices[chosen == index]
            inputs = x[own // (len(out) // len(x))]
            for part, y in zip(parts, out.chunk(len(parts), dim=1), strict=True):
                if factors := experts.get((index, part)):
                    term = inputs.to(factors.a.dtype) @ factors.a.T @ factors.b.T
                    y.index_add_(0, own, term.to(out.dtype), alpha=scale)
