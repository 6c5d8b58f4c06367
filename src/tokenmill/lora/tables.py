"""Compares an adapter's tables of tokens with the base's."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill.lora.base import EMBEDDING, TABLES, Base
from tokenmill.lora.changes import Change
from tokenmill.weights.quantized import QuantizedFormat
from tokenmill.weights.weight import AnyWeight

_NUMBERS_AT_ONCE = 1 << 20
_IN_16_BITS = 1.2 * 2**-8
"""How far apart a number's copies in bfloat16 and float16 may be, as a share of it."""
_MAX_DRIFT = 0.06
"""The mean of the rows' rounding errors, as a share of one row's. For llama.cpp's types on real
tables it is under 0.04."""


def new_size(changes: dict[str, Change], base: Base) -> int | None:
    """The number of tokens in the tables, if the adapter has resized them.

    peft saves no table if it is told so or cannot find the base's config, so all parts count.
    """
    tables = {module: changes[module] for module in TABLES if module in changes}
    if not tables or (info := base.info(EMBEDDING)) is None:
        return None
    own, saved = info.shape[0], (each.whole.get("weight") for each in tables.values())
    sizes = [size for part in saved if part for size in part.shape[:1]]
    sizes += (e.factors.shape[module == EMBEDDING] for module, e in tables.items() if e.factors)
    sizes.append(max([own, *(id_ + 1 for each in tables.values() for id_ in each.token_ids)]))
    return sizes[0] if sizes[0] != own and own / 2 < sizes[0] < 4 * own else None


def changed_rows(
    table: Tensor,
    base: AnyWeight,
    skipped: tuple[int, ...],
    most: int,
    check_wanted: Callable[[], None],
) -> tuple[int, ...] | None:
    """The rows that differ by more than rounding does, but for the `skipped` tokens.

    None if there are more than `most`, or if a quantized base may hide others.
    """
    size, width = min(len(table), base.shape[0]), base.shape[1]
    stated = base.format
    bits = stated.bits if isinstance(stated, QuantizedFormat) and stated.levels != "fp8" else 0
    found, drift, squares = list[int](), torch.zeros(width), 0.0
    is_compared = torch.ones(len(table), dtype=torch.bool)
    is_compared[list(skipped)] = False
    for first in range(0, size, step := math.ceil(_NUMBERS_AT_ONCE / width)):
        check_wanted()
        span = range(first, min(first + step, size))
        theirs = base.rows(span).dequantize()
        errors = (table[first : span.stop] - theirs) * is_compared[first : span.stop, None]
        if bits:  # Its steps follow the largest number.
            allowed = theirs.abs().amax(dim=1, keepdim=True) * 3 * 2.0**-bits + 1e-5
        else:
            allowed = theirs.abs() * _IN_16_BITS + 1e-7
        differs = (errors.abs() > allowed).any(dim=1)
        found += (first + differs.nonzero().flatten()).tolist()
        if len(found) > most:
            return None
        drift += errors[~differs].sum(dim=0)
        squares += float(errors[~differs].square().sum())
    # Rounding errors cancel over many rows, while training moves most of a head's rows one way.
    has_drifted = drift.norm() > (_MAX_DRIFT * size**0.5 + 2) * squares**0.5
    # Only the last rows are set by hand, for new tokens. Beside any other, some moved less.
    is_scattered = found and found[0] < size - len(found) - len(skipped)
    return None if bits and (has_drifted or is_scattered) else tuple(found)
