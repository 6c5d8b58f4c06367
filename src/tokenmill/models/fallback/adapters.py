"""LoRA on transformers' linear layers, by hooks that a step without an adapter does not have."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tokenmill.backends.protocol import LoraFactors
from tokenmill.backends.step import NO_SLOT, Batch
from tokenmill.models.fallback.matrices import is_plain_linear, text_layers
from tokenmill.weights.weight import Adapter

_IN_A_LAYER = re.compile(r"\.\d+\.")
_SOME_ROWS = re.compile(r"experts\.(?:expert_)?\d")
"""An expert that is a module of its own gets only some of a step's rows."""

Prepared = dict[str, LoraFactors]
_Term = tuple[LoraFactors, Tensor | None, float]
"""An adapter's factors, its rows unless it has all, and its scale."""


def adapter_shapes(module: Any) -> dict[str, tuple[int, int]]:
    return {
        path: tuple(layer.weight.shape)[:: -1 if isinstance(layer, transformers.Conv1D) else 1]
        for path, layer in text_layers(module)
        if is_plain_linear(layer) and _IN_A_LAYER.search(path) and not _SOME_ROWS.search(path)
    }


class Adapters:
    def __init__(self, module: Any, num_slots: int, device: torch.device) -> None:
        self._layers, self._device, self._dtype = dict(module.named_modules()), device, module.dtype
        self._slots: list[Prepared] = [{} for _ in range(num_slots)]

    def prepare(self, adapter: Adapter) -> Prepared:
        factors = {name: LoraFactors.of(each) for name, each in adapter.modules.items()}
        prepared: Prepared = tree_map_only(Tensor, lambda each: each.to(self._dtype), factors)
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
                hook = partial(_add_terms, own, len(batch.token_ids))
                stack.enter_context(self._layers[name].register_forward_hook(hook))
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
