"""Checks an adapter against its base, and finds what of it a slot cannot hold."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch

from tokenmill.lora.base import EMBEDDING, HEAD, TABLES, Base
from tokenmill.lora.changes import Change, Factors, Part
from tokenmill.lora.config import CONFIG, LoraError, quoted
from tokenmill.lora.saved import SavedAdapter
from tokenmill.lora.tables import changed_rows, new_size

_ROUTED = re.compile(r"\.experts\.\d|\.(?:gate|router|router\.proj)$")
"""Slots of experts and routers take the two factors and nothing more."""


class Fit:
    """Raises `LoraError` for an adapter that cannot be served on this base in any way."""

    def __init__(
        self,
        saved: SavedAdapter,
        base: Base,
        max_rank: int,
        check_wanted: Callable[[], None] = lambda: None,
    ) -> None:
        self.saved, self.base, self._max_rank = saved, base, max_rank
        self._check_wanted = check_wanted
        found = saved.changes(base, check_wanted)
        self.vocab_size = new_size(found, base)
        """The number of tokens in its tables, if it has resized them."""
        # For another model's adapter, shapes tell more than a missing layer does.
        in_order = sorted(found, key=lambda module: module not in base.slots)
        checked = {module: self._checked(module, found[module]) for module in in_order}
        self.changes = {m: e for m, e in checked.items() if e.whole or e.token_rows or e.factors}
        # Tables that peft saved unasked are all that is left of an adapter that was saved wrongly.
        is_trained = (e.factors or e.token_rows for e in self.changes.values())
        if not (any(is_trained) or (saved.config.modules_to_save and self.changes)):
            raise LoraError("holds no LoRA weights for the language model. Save it again.")
        self.replaced: dict[str, str] = {}
        """Why a module's whole tensors and tokens must take the place of the base's."""
        self.merged: dict[str, str] = {}
        """Why its factors must be merged into them."""
        for module, change in self.changes.items():
            if reason := self._why_merged(module, change):
                self.merged[module] = self.replaced[module] = reason
            elif reason := self._why_replaced(module, change):
                self.replaced[module] = reason

    @property
    def obstacle(self) -> str | None:
        """Why it cannot share a batch with other adapters."""
        return next(iter(self.replaced.values()), None)

    def _checked(self, module: str, change: Change) -> Change:
        """Gives the change without the parts that change nothing."""
        self._check_wanted()
        if change.token_rows:
            self._check_tokens(module, change, change.token_rows)
        factors = change.factors
        if factors and self._is_untrained(module, factors):
            factors = None
        elif factors:
            self._check_factors(module, change.name, factors)
        whole = {k: e for k, e in change.whole.items() if self._is_new(module, change.name, k, e)}
        return replace(change, whole=whole, factors=factors)

    def _is_untrained(self, module: str, factors: Factors) -> bool:
        """Targets such as q_proj match towers and unused layers too, where B stays at zero."""
        if module in self.base.slots or not self.base.has_values:
            return False
        return not all(self.saved.read(each).any() for each in (factors.b, factors.a))

    def _is_new(self, module: str, name: str, kind: str, part: Part) -> bool:
        """Checks a whole tensor. With `bias="all"` peft saves every bias, trained or not."""
        base = self.base
        if (info := base.info(module, kind)) is None:
            raise self.saved.config.stranger("holds", f"{name}.{kind}")
        shape = info.shape[::-1] if info.format and base.is_transposed(module) else info.shape
        if info.is_transposed:
            shape = (shape[0], shape[2], shape[1])
        if self.vocab_size and module in TABLES:
            shape = (self.vocab_size, *shape[1:])
        self._check_shape(f"{name}.{kind}", part, shape)
        if len(shape) != 1 or shape != info.shape or not base.has_values:
            return True
        own = self.saved.read(part)
        return not torch.equal(own, base.load(module, kind).dequantize().to(own.dtype))

    def _check_tokens(self, module: str, change: Change, rows: Part) -> None:
        if (info := self.base.info(module)) is None or len(info.shape) != 2:
            raise self.saved.config.stranger("trains tokens of", change.name)
        ids, size = change.token_ids, self.vocab_size or info.shape[0]
        self._check_shape(f"{change.name}'s tokens", rows, (len(ids), info.shape[1]))
        if max(ids) >= size or len(set(ids)) < len(ids):
            raise LoraError(
                f"has trainable_token_indices in its {CONFIG} that are not different tokens "
                f"of the {size} in {quoted(change.name)}.{self.saved.config.trained_on}"
            )

    def _check_factors(self, module: str, name: str, factors: Factors) -> None:
        if (shape := self.base.shape(module, factors.is_embedding)) is None:
            raise self.saved.config.stranger("targets", name)
        if self.vocab_size and module in TABLES:
            shape = (self.vocab_size, shape[1]) if module == HEAD else (shape[0], self.vocab_size)
        a, b = (factors.rank, shape[1]), (shape[0], factors.rank)
        if (factors.a.shape, factors.b.shape) != (a, b):
            expected = f"lora_A {list(a)} and lora_B {list(b)}"
            raise self.saved.config.misfit(name, expected, factors.described)
        for part in filter(None, (factors.magnitudes, factors.bias)):
            self._check_shape(part.key, part, shape[:1])
        if factors.rank > self._max_rank and module in self.base.slots:
            raise LoraError(
                f"has rank {factors.rank} for {quoted(name)}, and the limit is {self._max_rank} "
                "(TOKENMILL_MAX_LORA_RANK)."
            )

    def _check_shape(self, name: str, part: Part, expected: tuple[int, ...]) -> None:
        if part.shape != expected or 0 in expected:
            raise self.saved.config.misfit(name, list(expected), list(part.shape[:4]))

    def _why_merged(self, module: str, change: Change) -> str | None:
        if (factors := change.factors) is None:
            return None
        if module not in self.base.slots:
            return f"targets {quoted(change.name)}"
        if (factors.magnitudes or factors.bias) and not _takes_gains(module):
            return f"has {'DoRA' if factors.magnitudes else 'a bias'} on {quoted(change.name)}"
        return None

    def _why_replaced(self, module: str, change: Change) -> str | None:
        """If a slot can hold the rows in which a table differs, it notes them in `changes`."""
        has_slot, name = module in self.base.slots, quoted(change.name)
        for kind in change.whole:
            is_bias = kind == "bias" and has_slot and _takes_gains(module) and module != HEAD
            if not is_bias and not (kind == "weight" and module in TABLES):
                return f"replaces {quoted(f'{change.name}.{kind}')}"
        room = self._max_rank - (change.factors.rank if change.factors else 0)
        room = room if has_slot and module in TABLES else 0
        if len(change.token_ids) > room:
            return f"trains {len(change.token_ids)} tokens of {name}"
        if "weight" in change.whole:
            rows = self._other_rows(module, change, room - len(change.token_ids))
            if rows is None:
                return f"has its own table for {name}"
            self.changes[module] = replace(change, other_rows=rows)
        return None

    def _other_rows(self, module: str, change: Change, most: int) -> tuple[int, ...] | None:
        part, info = change.whole["weight"], self.base.info(module)
        is_unasked = self.vocab_size or ".base_layer." in part.key
        is_trained = self.saved.is_trained(change) or not is_unasked
        if not self.base.has_values:
            return None if is_trained else ()
        if is_trained and info and info.format:
            return None
        table, theirs = self.saved.read(part), self.base.load(module)
        return changed_rows(table, theirs, change.token_ids, most, self._check_wanted)


def _takes_gains(module: str) -> bool:
    return module != EMBEDDING and not _ROUTED.search(module)
