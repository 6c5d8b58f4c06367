"""Checks an adapter against its base, and finds what of it a slot cannot hold."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.lora.base import EMBEDDING, HEAD, TABLES, Base
from tokenmill.lora.config import CONFIG, MERGE, LoraError, quoted
from tokenmill.lora.saved import Change, Factors, SavedAdapter

_ROUTED = re.compile(r"\.experts\.\d|\.(?:gate|router|router\.proj)$")
"""Slots of experts and routers take the two factors and nothing more."""
_NUMBERS_AT_ONCE = 1 << 20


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
        self.vocab_size = _new_size(saved, found, base)
        """The tokens of its tables, if it has resized them."""
        # For another model's adapter, shapes tell more than a missing layer does.
        in_order = sorted(found, key=lambda module: module not in base.slots)
        checked = {module: self._checked(module, found[module]) for module in in_order}
        self.changes = {m: e for m, e in checked.items() if e.whole or e.token_rows or e.factors}
        if not any(each.factors or each.token_rows for each in self.changes.values()):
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
        """Without the parts that change nothing."""
        self._check_wanted()
        saved, base, factors = self.saved, self.base, change.factors
        # Targets such as q_proj match towers and unused layers too, where a factor stays at zero.
        is_suspect = factors and module not in base.slots and base.has_values
        if factors and is_suspect and not all(e.any() for e in saved.read_factors(factors)):
            change = replace(change, factors=None)
        elif factors:
            self._check_factors(module, change.name, factors)
        whole = {}
        for kind, key in change.whole.items():
            if (info := base.info(module, kind)) is None:
                raise self._stranger("holds", f"{change.name}.{kind}")
            shape = info.shape[::-1] if info.format and base.is_transposed(module) else info.shape
            if self.vocab_size and module in TABLES:
                shape = (self.vocab_size, *shape[1:])
            self._check_shape(f"{change.name}.{kind}", key, shape)
            # With `bias="all"` peft saves every bias, whether training reached it or not.
            is_small = len(shape) == 1 and shape == info.shape and base.has_values
            if not is_small or _differ(saved.read(key), base.load(module, kind).dequantize()).any():
                whole[kind] = key
        if change.token_rows:
            if (info := base.info(module)) is None or len(info.shape) != 2:
                raise self._stranger("trains tokens of", change.name)
            ids, size = change.token_ids, self.vocab_size or info.shape[0]
            self._check_shape(
                f"{change.name}'s tokens", change.token_rows, (len(ids), info.shape[1])
            )
            if max(ids, default=size) >= size or len(set(ids)) < len(ids):
                raise LoraError(
                    f"has trainable_token_indices in its {CONFIG} that are not different tokens "
                    f"of the {size} in {quoted(change.name)}.{saved.config.trained_on}"
                )
        return replace(change, whole=whole)

    def _check_factors(self, module: str, name: str, factors: Factors) -> None:
        if (shape := self.base.shape(module, factors.is_embedding)) is None:
            raise self._stranger("targets", name)
        if self.vocab_size and module in TABLES:
            shape = (self.vocab_size, shape[1]) if module == HEAD else (shape[0], self.vocab_size)
        expected = [[factors.rank, shape[1]], [shape[0], factors.rank]]
        a, b = (list(self.saved.shape(key)) for key in (factors.a, factors.b))
        if factors.expert is None and [a, b] != expected:
            raise LoraError(
                f"does not fit this model. For {quoted(name)}, expected lora_A {expected[0]} and "
                f"lora_B {expected[1]}, but received {a[:4]} and {b[:4]}."
                + self.saved.config.trained_on
            )
        for key in filter(None, (factors.magnitudes, factors.bias)):
            self._check_shape(key, key, shape[:1])
        if factors.rank > self._max_rank and module in self.base.slots:
            raise LoraError(
                f"has rank {factors.rank} for {quoted(name)}, and the limit is {self._max_rank} "
                "(TOKENMILL_MAX_LORA_RANK)."
            )

    def _check_shape(self, name: str, key: str, expected: tuple[int, ...]) -> None:
        if (shape := self.saved.shape(key)) != expected or 0 in shape:
            raise LoraError(
                f"does not fit this model. For {quoted(name)}, expected {list(expected)}, but "
                f"received {list(shape[:4])}.{self.saved.config.trained_on}"
            )

    def _stranger(self, verb: str, name: str) -> LoraError:
        return LoraError(
            f"{verb} {quoted(name)}, which this model does not have in that form."
            f"{self.saved.config.trained_on} If that is this model: {MERGE}"
        )

    def _why_merged(self, module: str, change: Change) -> str | None:
        if (factors := change.factors) is None:
            return None
        if module not in self.base.slots:
            return f"targets {quoted(change.name)}"
        if (factors.magnitudes or factors.bias) and not _takes_gains(module):
            return f"has {'DoRA' if factors.magnitudes else 'a bias'} on {quoted(change.name)}"
        return None

    def _why_replaced(self, module: str, change: Change) -> str | None:
        """Notes the rows in which a table differs."""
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
        """None if there are more than `most`, or if rounding hides them."""
        key, info = change.whole["weight"], self.base.info(module)
        assert info
        is_unasked = self.vocab_size or ".base_layer." in key
        is_trained = self.saved.is_trained(change) or not is_unasked
        if is_trained and (info.format or not self.base.has_values):
            return None
        if not self.base.has_values:
            return ()
        table, weight, found = self.saved.read(key), self.base.load(module), []
        size, step = min(len(table), info.shape[0]), math.ceil(_NUMBERS_AT_ONCE / info.shape[1])
        for first in range(0, size, step):
            self._check_wanted()
            span = range(first, min(first + step, size))
            own, theirs = table[first : span.stop], weight.rows(span).dequantize()
            if is_trained:
                differs = _differ(own, theirs).any(dim=1)
            else:
                # The trainer's copy of the base may be in 16 bits, and ours in fewer, whose steps
                # follow the largest number.
                bits = info.format.bits if info.format and info.format.levels != "fp8" else 9
                allowed = 3 * 2.0**-bits * theirs.abs().amax(dim=1) + 1e-5
                differs = (own - theirs).abs().amax(dim=1) > allowed
            found += (first + differs.nonzero().flatten()).tolist()
            if len(found) > most:
                return None
        return tuple(found)


def _new_size(saved: SavedAdapter, changes: dict[str, Change], base: Base) -> int | None:
    """peft saves no table if it is told so or cannot find the base's config, so all parts count."""
    tables = {module: changes[module] for module in TABLES if module in changes}
    if not tables or (info := base.info(EMBEDDING)) is None:
        return None
    own, keys = info.shape[0], (each.whole.get("weight") for each in tables.values())
    sizes = [size for key in keys if key for size in saved.shape(key)[:1]]
    sizes += (e.factors.shape[module == EMBEDDING] for module, e in tables.items() if e.factors)
    sizes.append(max([own, *(id_ + 1 for each in tables.values() for id_ in each.token_ids)]))
    return sizes[0] if sizes[0] != own and own / 2 < sizes[0] < 4 * own else None


def _takes_gains(module: str) -> bool:
    return module != EMBEDDING and not _ROUTED.search(module)


def _differ(own: Tensor, theirs: Tensor) -> Tensor:
    return torch.ne(own, theirs.to(own.dtype))
